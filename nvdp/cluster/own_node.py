"""The daemon's one client of the API server is here. It reaches this Node, its pods and their Events.

The node label, the fence and the published status share its connections and its one watch. Every call
blocks, so only side jobs make them. A failure is counted, logged once and kept for `nvdp status` here, and
then raised as ApiFailure for the caller to retry.
"""

import logging
import os
import random
import threading
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import contextmanager, suppress
from http import HTTPStatus
from typing import Any, NamedTuple
from urllib.parse import quote

import msgspec

from nvdp import __version__
from nvdp.planning.fence import BoundPod, ContainerRequest
from nvdp.support.errors import MachineError, one_line
from nvdp.support.pacing import Backoff
from nvdp.support.reasons import Reason, ReasonType
from nvdp.support.workers import Workers

try:
    from lightkube import KubeConfig
    from lightkube.config import client_adapter
    from lightkube.utils.quantity import parse_quantity
except ImportError:
    raise MachineError(
        "the API server needs nvdp's `cluster` extra; in its checkout, run pip install '.[cluster]'"
    ) from None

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

_REQUEST_SECONDS = 5.0
_WATCH_SECONDS = 240  # and up to half as long again, so that a fleet's watches do not end together
_LONGEST_RETRY_AFTER_SECONDS = 600
_PROBLEM_SHOWN_SECONDS = 600.0  # a request that is never made again must not leave its warning for ever
_MOST_ANSWER_CHARACTERS = 300
_STRATEGIC_MERGE = {"Content-Type": "application/strategic-merge-patch+json"}

ApiObject = dict[str, Any]


class Feature(NamedTuple):
    """On whose behalf a request is made, which is what its failure must tell the operator."""

    job: str  # completes "cannot ..."
    chart_value: str  # grants the rights


class ApiFailure(Exception):
    def __init__(self, message: str, status: int | None = None) -> None:
        super().__init__(message)
        self.status = status  # None: there was no answer


class _Call(NamedTuple):
    feature: Feature
    verb: str
    resource: str


class _Problem(NamedTuple):
    reason: Reason
    seen_at: float


class OwnNode:
    def __init__(self, node_name: str, workers: Workers) -> None:
        self.name = node_name
        self._path = f"/api/v1/nodes/{quote(node_name, safe='')}"
        self._workers = workers
        self._stopped = threading.Event()
        self._lock = threading.Lock()
        self._client: Any = None
        self._retry_at: dict[str, float] = {}  # by resource, as Retry-After has asked
        self._problems: dict[_Call | Feature, _Problem] = {}
        self._error_counts: Counter[str] = Counter()
        self._subscribers: list[Callable[[ApiObject], None]] = []
        self._on_stop: list[Callable[[], None]] = []
        self._watched_node: ApiObject | None = None

    def problems(self) -> tuple[Reason, ...]:
        """What fails at present. Each has been logged already."""
        oldest = time.monotonic() - _PROBLEM_SHOWN_SECONDS
        with self._lock:
            return tuple(problem.reason for problem in self._problems.values() if problem.seen_at > oldest)

    def error_counts(self) -> dict[str, int]:
        """By HTTP status, or "unreachable"."""
        with self._lock:
            return dict(self._error_counts)

    def stop(self) -> None:
        """Ends every job that uses this client. It waits for none of them."""
        self._stopped.set()
        for callback in self._on_stop:
            callback()

    def on_stop(self, callback: Callable[[], None]) -> None:
        self._on_stop.append(callback)

    @property
    def is_stopped(self) -> bool:
        return self._stopped.is_set()

    def get(self, feature: Feature) -> ApiObject:
        return self._request(_Call(feature, "get", "nodes"), "GET", self._path)

    def patch_status(self, feature: Feature, patch: ApiObject) -> ApiObject:
        """Returns the Node as it is after the patch."""
        call = _Call(feature, "patch", "nodes/status")
        return self._request(call, "PATCH", f"{self._path}/status", json=patch, headers=_STRATEGIC_MERGE)

    def pods(self, feature: Feature) -> list[BoundPod]:
        # No resourceVersion is given, so that a stale cache cannot hide a pod that was just bound.
        query = {"fieldSelector": f"spec.nodeName={self.name}"}
        with self._reported(_Call(feature, "list", "pods")) as client:
            response = self._checked("pods", client.get("/api/v1/pods", params=query))
            # One pod at a time is decoded, because a full node's take tens of megabytes as dictionaries.
            items = msgspec.json.decode(response.content, type=_PodList).items
            return [_bound_pod(msgspec.json.decode(item)) for item in items or ()]

    def create_event(self, feature: Feature, namespace: str, event: ApiObject) -> ApiObject:
        """Returns a Status, with its `code`, if the Event exists or its namespace is gone or going."""
        call = _Call(feature, "create", "events")
        path = f"/api/v1/namespaces/{namespace}/events"
        return self._request(call, "POST", path, ("AlreadyExists", "NotFound"), json=event)

    def patch_event(self, feature: Feature, namespace: str, name: str, patch: ApiObject) -> ApiObject:
        """Returns a Status, with its `code`, if the Event has expired."""
        call = _Call(feature, "patch", "events")
        path = f"/api/v1/namespaces/{namespace}/events/{name}"
        return self._request(call, "PATCH", path, ("NotFound",), json=patch, headers=_STRATEGIC_MERGE)

    def subscribe(self, feature: Feature, on_node: Callable[[ApiObject], None]) -> None:
        """Have `on_node` called with the Node now and after each change. It must not block."""
        with self._lock:
            self._subscribers.append(on_node)
            if self._watched_node is not None:
                on_node(self._watched_node)
            if len(self._subscribers) == 1:
                self._workers.start_side_job("node-watch", lambda: self._follow(feature))

    def _follow(self, feature: Feature) -> None:
        backoff = Backoff(first_seconds=1.0, longest_seconds=10.0)
        while not self.is_stopped:
            started_at = time.monotonic()
            with suppress(ApiFailure):
                self._notify(self.get(feature))  # a watch is silent about a Node that does not exist
                self._watch(feature)
            if time.monotonic() - started_at > 2 * _REQUEST_SECONDS:
                backoff.reset()
            self._stopped.wait(backoff.next_delay())

    def _watch(self, feature: Feature) -> None:
        """Each watch starts from the present: an idle Node's resourceVersion is soon too old to resume."""
        call = _Call(feature, "watch", "nodes")
        seconds = random.randint(_WATCH_SECONDS, _WATCH_SECONDS * 3 // 2)
        query = {"watch": "true", "fieldSelector": f"metadata.name={self.name}", "timeoutSeconds": seconds}
        timeout = (_REQUEST_SECONDS, seconds + _REQUEST_SECONDS)  # to connect, and to read
        with (
            self._reported(call) as client,
            client.stream("GET", "/api/v1/nodes", params=query, timeout=timeout) as response,
        ):
            if response.status_code == HTTPStatus.GONE:
                return
            self._checked(call.resource, response)
            self._record_success(call)
            for line in response.iter_lines():
                change = msgspec.json.decode(line)
                subject = change["object"]
                if self.is_stopped or subject.get("code") == HTTPStatus.GONE:
                    return
                if change["type"] == "ERROR":
                    raise ApiFailure(str(subject.get("message")), subject.get("code"))
                if change["type"] in ("ADDED", "MODIFIED"):
                    self._notify(subject)

    def _notify(self, node: ApiObject) -> None:
        with self._lock:
            self._watched_node = node
            for on_node in self._subscribers:
                on_node(node)

    def _request(
        self, call: _Call, method: str, path: str, expected: Collection[str] = (), **options: Any
    ) -> ApiObject:
        with self._reported(call) as client:
            response = self._checked(call.resource, client.request(method, path, **options), expected)
            return msgspec.json.decode(response.content, type=ApiObject)

    def _checked(self, resource: str, response: Any, expected: Collection[str] = ()) -> Any:
        """Raises ApiFailure for an error, unless its reason is one of `expected`."""
        if response.is_success:
            return response
        retry_after = response.headers.get("Retry-After", "")
        if retry_after.isdecimal():
            seconds = min(int(retry_after), _LONGEST_RETRY_AFTER_SECONDS)
            self._retry_at[resource] = time.monotonic() + seconds * random.uniform(1.0, 1.25)
        try:
            status = msgspec.json.decode(response.read(), type=_Status)
        except msgspec.DecodeError:
            status = _Status(message=response.text.strip())  # from a proxy, or the server's rate limiter
        is_namespace_ending = any(cause.reason == "NamespaceTerminating" for cause in status.details.causes)
        if status.reason in expected or is_namespace_ending:
            return response
        raise ApiFailure(status.message, response.status_code)

    @contextmanager
    def _reported(self, call: _Call) -> Iterator[Any]:
        """Gives the HTTP client once Retry-After allows, and records how its use ends."""
        if self._stopped.wait(max(self._retry_at.get(call.resource, 0.0) - time.monotonic(), 0.0)):
            raise ApiFailure("nvdp is stopping")
        try:
            yield self._connected()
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
                self._client = _new_client()
            return self._client

    def _record_success(self, call: _Call) -> None:
        with self._lock:
            solved = [self._problems.pop(key) for key in (call, call.feature) if key in self._problems]
        if solved:
            log.info("the API server lets nvdp %s %s again", call.verb, call.resource)
            self._workers.wake("the API server")

    def _record_failure(self, call: _Call, failure: ApiFailure) -> None:
        if self.is_stopped:
            return
        reason = _reason_of(call, failure)
        key = call if failure.status == HTTPStatus.FORBIDDEN else call.feature
        with self._lock:
            self._error_counts[str(failure.status or "unreachable")] += 1
            is_new = key not in self._problems
            first_reason = reason if is_new else self._problems[key].reason
            self._problems[key] = _Problem(first_reason, time.monotonic())
            if failure.status == HTTPStatus.UNAUTHORIZED:
                self._client = None  # the kubeconfig may have new credentials by now
        log.log(logging.WARNING if is_new else logging.DEBUG, "%s", reason)
        self._workers.wake("the API server")


def count_of(counts: Mapping[str, str] | None, name: str) -> int:
    """The API server writes a count as a quantity: 8000 comes back as "8k"."""
    return int(parse_quantity((counts or {}).get(name, "0")) or 0)


def _new_client() -> Any:
    """lightkube's authenticated HTTP client, which reads a rotated token again.

    Its higher-level Client is no use here: that watches with no read timeout, so a dead connection would
    hang for ever.
    """
    path = os.environ.get("KUBECONFIG")
    try:
        config: Any = (KubeConfig.from_file(path) if path else KubeConfig.from_env()).get()
        client = client_adapter.Client(config, client_adapter.ConnectionParams())
    except Exception as error:  # lightkube lets through whatever a malformed file causes
        fix = "mount the pod's service account, or set KUBECONFIG to one file"
        raise ApiFailure(f"there are no credentials for the API server ({error}); {fix}") from error
    client.timeout = _REQUEST_SECONDS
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


class _Details(msgspec.Struct, frozen=True):
    causes: tuple[_Cause, ...] = ()


class _Status(msgspec.Struct):
    reason: str = ""
    message: str = ""
    details: _Details = _Details()


class _PodList(msgspec.Struct):
    items: list[msgspec.Raw] | None = None


def _bound_pod(pod: ApiObject) -> BoundPod:
    metadata = pod["metadata"]
    status = pod.get("status", {})
    containers = [_request_of(container, is_plain_init=False) for container in pod["spec"]["containers"]]
    for container in pod["spec"].get("initContainers", ()):
        containers.append(_request_of(container, is_plain_init=container.get("restartPolicy") != "Always"))
    return BoundPod(
        namespace=metadata["namespace"],
        name=metadata["name"],
        uid=metadata["uid"],
        containers=tuple(containers),
        is_finished=status.get("phase") in ("Succeeded", "Failed"),
        is_being_deleted="deletionTimestamp" in metadata,
        is_acknowledged="startTime" in status,
    )


def _request_of(container: ApiObject, *, is_plain_init: bool) -> ContainerRequest:
    limits = container.get("resources", {}).get("limits", {})
    counts = {name: count_of(limits, name) for name in limits if "/" in name}
    return ContainerRequest(container["name"], counts, is_plain_init)
