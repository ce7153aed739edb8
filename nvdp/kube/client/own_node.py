"""This is the daemon's one client of the API server. It reaches this Node, its pods and their Events.

Every call blocks, so only side jobs make them. A failure is counted, logged once and kept for `nvdp status`
here, and then raised as ApiFailure, which makes the job back off.
"""

import logging
import os
import random
import threading
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager
from http import HTTPStatus
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

import msgspec
from lightkube import KubeConfig
from lightkube.config import client_adapter

from nvdp import __version__
from nvdp.kube.client.api import parse_amount
from nvdp.kube.client.eviction_request import BUDGET_CAUSE, OWN_LABELS, POD_IS_GONE, eviction_of
from nvdp.kube.client.lightkube_clients import LenientParams
from nvdp.kube.objects import ApiNode, Metadata, Pod
from nvdp.support.errors import one_line
from nvdp.support.reasons import Reason, ReasonType
from nvdp.support.workers import TryAgain, Workers

log = logging.getLogger(__name__)

API_FORBIDDEN = ReasonType(
    "ApiForbidden",
    "cannot {job}: nvdp may not {verb} {resource}; set the chart value {value}, which grants that ({answer})",
    "nvdp's account lacks a right, or an admission policy refused the write. The GPUs stay on offer. Set the "
    "chart value in place of the flag or variable; without the chart, grant the right that is named.",
)
API_UNAVAILABLE = ReasonType(
    "ApiUnavailable",
    "cannot {job}: {error}",
    "The API server is down, slow or busy, or does not know nvdp's account or Node. The GPUs stay on offer "
    "and nvdp retries. Until then a planned change can fail pods, and the published status is out of date.",
)

_LONGEST_RETRY_AFTER_SECONDS = 600
_PROBLEM_SHOWN_SECONDS = 600.0  # a request that is never made again must not leave its warning for ever
_MOST_ANSWER_CHARACTERS = 300
_READS = ("get", "list")
_STRATEGIC_MERGE = {"Content-Type": "application/strategic-merge-patch+json"}

ApiObject = dict[str, Any]
T = TypeVar("T")


class Feature(NamedTuple):
    """On whose behalf a request is made, which is what its failure must tell the operator."""

    job: str  # completes "cannot ..."
    chart_value: str  # grants the rights


class Timeouts(NamedTuple):
    request: float = 5.0
    watch: int = 240  # and up to half as long again, so that a fleet's watches do not end together


class ApiFailure(TryAgain):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None: there was no answer

    @property
    def is_busy(self) -> bool:
        return self.status in (HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)


class WatchForbidden(ApiFailure):
    """nvdp may list pods but not watch them. That is no failure, since lists can stand in."""


class _BoundMetadata(Metadata, frozen=True):
    finalizers: tuple[str, ...] = ()


class BoundPod(Pod, frozen=True):
    """A pod of this node."""

    metadata: _BoundMetadata = _BoundMetadata()


class PodList(NamedTuple):
    pods: tuple[BoundPod, ...]
    version: str


class PodOutcome(NamedTuple):
    """Of an eviction or a deletion. With neither field set, the pod had gone already."""

    is_done: bool
    refusal: str | None = None


class _Call(NamedTuple):
    feature: Feature
    verb: str
    resource: str


class _Problem(NamedTuple):
    reason: Reason
    seen_at: float

    @property
    def is_forbidden(self) -> bool:
        return self.reason.code == API_FORBIDDEN.code


class OwnNode:
    def __init__(self, node_name: str, workers: Workers, timeouts: Timeouts | None = None) -> None:
        self.name = node_name
        self._path = f"/api/v1/nodes/{quote(node_name, safe='')}"
        self._workers = workers
        self._timeouts = timeouts or Timeouts()
        self._lock = threading.Lock()
        self._client: Any = None
        self._retry_at: dict[str, float] = {}  # by resource, as Retry-After has asked
        self._problems: dict[_Call, _Problem] = {}
        self._error_counts: Counter[str] = Counter()

    def problems(self) -> tuple[Reason, ...]:
        """What fails at present: each missing right, and one failure for each feature. All are logged."""
        with self._lock:
            return tuple(self._shown_problems().values())

    def error_counts(self) -> dict[str, int]:
        """By HTTP status, or "unreachable"."""
        with self._lock:
            return dict(self._error_counts)

    def get(self, feature: Feature) -> ApiNode:
        return self._request(_Call(feature, "get", "nodes"), "GET", self._path, ApiNode)

    def patch_status(self, feature: Feature, patch: ApiObject) -> ApiNode:
        """Returns the Node as it is after the patch."""
        call = _Call(feature, "patch", "nodes/status")
        path = f"{self._path}/status"
        return self._request(call, "PATCH", path, ApiNode, json=patch, headers=_STRATEGIC_MERGE)

    def annotate(self, feature: Feature, annotations: Mapping[str, str | None], version: str = "") -> bool:
        """None removes a key. With a resourceVersion, it says False if the Node has changed since."""
        call = _Call(feature, "patch", "nodes/status")
        patch = {"metadata": {"annotations": annotations} | ({"resourceVersion": version} if version else {})}
        expected = ("Conflict",) if version else ()
        answer = self._request(
            call, "PATCH", f"{self._path}/status", _Status, expected, json=patch, headers=_STRATEGIC_MERGE
        )
        return answer.code != HTTPStatus.CONFLICT

    def evict_pod(self, feature: Feature, pod: Pod) -> PodOutcome:
        call = _Call(feature, "create", "pods/eviction")
        path = f"{_pod_path(pod)}/eviction"
        body = eviction_of(pod, OWN_LABELS)
        return _outcome(self._request(call, "POST", path, _Status, (*POD_IS_GONE, BUDGET_CAUSE), json=body))

    def delete_pod(self, feature: Feature, pod: Pod) -> PodOutcome:
        call = _Call(feature, "delete", "pods")
        options = {"preconditions": {"uid": pod.metadata.uid}}
        return _outcome(self._request(call, "DELETE", _pod_path(pod), _Status, POD_IS_GONE, json=options))

    def list_pods(self, feature: Feature) -> PodList:
        # With no resourceVersion, the API server may read every pod of the cluster from etcd.
        query = {"fieldSelector": f"spec.nodeName={self.name}", "resourceVersion": "0"}
        listed = self._request(_Call(feature, "list", "pods"), "GET", "/api/v1/pods", _List, params=query)
        pods = filter(None, map(_pod, listed.items or ()))
        return PodList(tuple(pods), listed.metadata.resource_version)

    def watch_node(self, feature: Feature) -> Iterator[tuple[str, ApiNode]]:
        """Each change with its kind, such as ADDED, until the server ends the watch."""
        query = {"fieldSelector": f"metadata.name={self.name}"}
        for change in self._watch(_Call(feature, "watch", "nodes"), query, on_open=lambda: None):
            yield change.type, _decode(change.object, ApiNode)

    def watch_pods(
        self, feature: Feature, version: str, on_open: Callable[[], None]
    ) -> Iterator[tuple[str, BoundPod]]:
        """The changes since the list of that version."""
        query = {"fieldSelector": f"spec.nodeName={self.name}", "resourceVersion": version}
        for change in self._watch(_Call(feature, "watch", "pods"), query, on_open):
            if pod := _pod(change.object):
                yield change.type, pod

    def create_event(self, feature: Feature, namespace: str, event: ApiObject) -> ApiObject:
        """Returns a Status, with its `code`, if the Event exists or its namespace is gone or going."""
        call = _Call(feature, "create", "events")
        path = f"/api/v1/namespaces/{namespace}/events"
        return self._request(call, "POST", path, ApiObject, ("AlreadyExists", "NotFound"), json=event)

    def patch_event(self, feature: Feature, namespace: str, name: str, patch: ApiObject) -> ApiObject:
        """Returns a Status, with its `code`, if the Event has expired."""
        call = _Call(feature, "patch", "events")
        path = f"/api/v1/namespaces/{namespace}/events/{name}"
        return self._request(
            call, "PATCH", path, ApiObject, ("NotFound",), json=patch, headers=_STRATEGIC_MERGE
        )

    def _watch(self, call: _Call, query: dict[str, str], on_open: Callable[[], None]) -> "Iterator[_Change]":
        """410 is routine: it only says that the watch must start again."""
        request_seconds, shortest = self._timeouts
        seconds = random.randint(shortest, shortest * 3 // 2)
        params = query | {"watch": "true", "timeoutSeconds": str(seconds)}
        timeout = (request_seconds, seconds + request_seconds)  # to connect, and to read
        with (
            self._reported(call) as client,
            client.stream("GET", f"/api/v1/{call.resource}", params=params, timeout=timeout) as response,
        ):
            if response.status_code == HTTPStatus.GONE:
                return
            if response.status_code == HTTPStatus.FORBIDDEN and call.resource == "pods":
                raise WatchForbidden("nvdp may not watch pods", response.status_code)
            self._checked(call.resource, response)
            self._record_success(call)
            on_open()
            for line in response.iter_lines():
                change = _decode(line, _Change)
                if self._workers.is_stopped:
                    return
                if change.type == "ERROR":
                    status = _decode(change.object, _Status)
                    if status.code == HTTPStatus.GONE:
                        return
                    raise ApiFailure(status.message, status.code)
                yield change

    def _request(
        self,
        call: _Call,
        method: str,
        path: str,
        kind: type[T],
        expected: Collection[str] = (),
        **options: Any,
    ) -> T:
        with self._reported(call) as client:
            response = self._checked(call.resource, client.request(method, path, **options), expected)
            return _decode(response.content, kind)

    def _checked(self, resource: str, response: Any, expected: Collection[str] = ()) -> Any:
        """Raises ApiFailure for an error, unless its reason or a cause is one of `expected`."""
        if response.is_success:
            return response
        try:
            status = msgspec.json.decode(response.read(), type=_Status)
        except msgspec.DecodeError:
            status = _Status(message=response.text.strip())  # from a proxy, or the server's rate limiter
        reasons = {status.reason, *(cause.reason for cause in status.details.causes)}
        if reasons & {*expected, "NamespaceTerminating"}:
            return response
        retry_after = response.headers.get("Retry-After", "")
        if retry_after.isdecimal():
            seconds = min(int(retry_after), _LONGEST_RETRY_AFTER_SECONDS)
            self._retry_at[resource] = self._workers.clock() + seconds * random.uniform(1.0, 1.25)
        raise ApiFailure(status.message, response.status_code)

    @contextmanager
    def _reported(self, call: _Call) -> Iterator[Any]:
        """Gives the HTTP client if Retry-After allows, and records how its use ends."""
        if self._workers.clock() < self._retry_at.get(call.resource, 0.0):
            raise ApiFailure("the API server has asked for a pause", HTTPStatus.TOO_MANY_REQUESTS)
        try:
            yield self._connected()
        except WatchForbidden:
            raise
        except ApiFailure as failure:
            self._record_failure(call, failure)
            raise
        except Exception as error:  # the network, TLS, the token's file and a bad answer each have their own
            unanswered = ApiFailure(f"the API server does not answer ({type(error).__name__}: {error})")
            self._record_failure(call, unanswered)
            raise unanswered from error
        self._record_success(call)

    def _connected(self) -> Any:
        with self._lock:
            if self._client is None:
                self._client = _new_client(self._timeouts.request)
            return self._client

    def _shown_problems(self) -> dict[_Call | Feature, Reason]:
        oldest = self._workers.clock() - _PROBLEM_SHOWN_SECONDS
        shown: dict[_Call | Feature, Reason] = {}
        for call, problem in self._problems.items():
            if problem.seen_at > oldest:
                shown.setdefault(call if problem.is_forbidden else call.feature, problem.reason)
        return shown

    def _record_success(self, call: _Call) -> None:
        with self._lock:
            before = self._shown_problems()
            # A write or a watch is repeated until it works, but a read may never be made again.
            self._problems = {
                other: problem
                for other, problem in self._problems.items()
                if other != call
                and (other.feature != call.feature or problem.is_forbidden or other.verb not in _READS)
            }
            is_solved = before.keys() != self._shown_problems().keys()
        if is_solved:
            log.info("the API server lets nvdp %s %s again", call.verb, call.resource)
            self._workers.wake("the API server")

    def _record_failure(self, call: _Call, failure: ApiFailure) -> None:
        if self._workers.is_stopped:
            return
        reason = _reason_of(call, failure)
        with self._lock:
            self._error_counts[str(failure.status or "unreachable")] += 1
            before = self._shown_problems()
            known = self._problems.get(call)
            first_reason = known.reason if known and known.reason.code == reason.code else reason
            self._problems[call] = _Problem(first_reason, self._workers.clock())
            is_new = not self._shown_problems().keys() <= before.keys()
            if failure.status == HTTPStatus.UNAUTHORIZED:
                self._client = None  # the kubeconfig may have new credentials by now
        log.log(logging.WARNING if is_new else logging.DEBUG, "%s", reason)
        self._workers.wake("the API server")


def _new_client(timeout: float) -> Any:
    """lightkube's authenticated HTTP client, which reads a rotated token again.

    Its higher-level Client is no use here: that watches with no read timeout, so a dead connection would
    hang for ever.
    """
    path = os.environ.get("KUBECONFIG")
    try:
        config: Any = (KubeConfig.from_file(path) if path else KubeConfig.from_env()).get()
        client = client_adapter.Client(config, LenientParams())
    except Exception as error:  # lightkube lets through whatever a malformed file causes
        fix = "mount the pod's service account, or set KUBECONFIG to one file"
        raise ApiFailure(f"there are no credentials for the API server ({error}); {fix}") from error
    client.timeout = timeout
    client.headers["User-Agent"] = f"nvdp/{__version__}"
    return client


def _reason_of(call: _Call, failure: ApiFailure) -> Reason:
    answer = one_line(str(failure)[:_MOST_ANSWER_CHARACTERS])
    job = call.feature.job
    if failure.status == HTTPStatus.FORBIDDEN:
        value = call.feature.chart_value
        return API_FORBIDDEN(job=job, verb=call.verb, resource=call.resource, value=value, answer=answer)
    if failure.status == HTTPStatus.NOT_FOUND:
        return API_UNAVAILABLE(job=job, error=f"{answer}; give --node-name the name of this Node")
    if failure.status:
        return API_UNAVAILABLE(job=job, error=f"the API server answers {failure.status} ({answer})")
    return API_UNAVAILABLE(job=job, error=answer)


class _Cause(msgspec.Struct, frozen=True):
    reason: str = ""
    message: str = ""


class _Details(msgspec.Struct, frozen=True):
    causes: tuple[_Cause, ...] = ()


class _Status(msgspec.Struct):
    code: int | None = None
    reason: str = ""
    message: str = ""
    details: _Details = _Details()


class _List(msgspec.Struct):
    metadata: Metadata = Metadata()
    items: list[msgspec.Raw] | None = None


class _Change(msgspec.Struct):
    type: str
    object: msgspec.Raw


def _decode(content: bytes | str | msgspec.Raw, kind: type[T]) -> T:
    return msgspec.json.decode(content, type=kind, dec_hook=lambda _, text: parse_amount(str(text)))


def _pod_path(pod: Pod) -> str:
    return f"/api/v1/namespaces/{pod.metadata.namespace}/pods/{pod.metadata.name}"


def _outcome(answer: _Status) -> PodOutcome:
    """A success may be answered with the pod itself, which has no code."""
    if answer.code == HTTPStatus.TOO_MANY_REQUESTS:
        return PodOutcome(False, "; ".join(cause.message for cause in answer.details.causes))
    return PodOutcome((answer.code or HTTPStatus.OK) < HTTPStatus.BAD_REQUEST)


def _pod(content: msgspec.Raw) -> BoundPod | None:
    """Anyone may put a pod on the node, so one that cannot be read must cost only itself."""
    try:
        return _decode(content, BoundPod)
    except ValueError as error:
        log.warning("skipping a pod of this node that nvdp cannot read: %s", one_line(str(error)))
        return None
