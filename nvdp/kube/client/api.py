"""This is nvdp's one client of the API server: typed objects of any kind, and failures that say what to do.

Every request goes through `Api._request`, which alone obeys Retry-After and reports how a request has ended.
A list is read in pages and decoded item by item, since nvdp reads few fields and a fleet has many objects.
"""

import logging
import random
import socket
import sys
import time
from collections.abc import Callable, Collection, Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import lru_cache
from http import HTTPStatus
from typing import Any, Generic, NamedTuple, TypeVar
from urllib.parse import quote

import httpx2
import msgspec
from lightkube.utils.quantity import parse_quantity

from nvdp.kube import objects
from nvdp.kube.client import credentials
from nvdp.kube.client.credentials import Endpoint
from nvdp.kube.client.failures import ApiFailure as ApiFailure
from nvdp.kube.client.failures import Call, Status, refusal
from nvdp.kube.client.failures import Forbidden as Forbidden
from nvdp.kube.client.failures import NotFound as NotFound
from nvdp.kube.objects import Quantity
from nvdp.support.errors import NvdpError, one_line
from nvdp.support.workers import Clock

log = logging.getLogger(__name__)

T = TypeVar("T")
ApiObject = dict[str, Any]
EXPIRED = ("Expired", "Gone")  # the reasons of a 410
_PAGE = 500
_PAGE_SECONDS = 60.0
_COMMAND_RETRIES = 10  # as for kubectl
_LONGEST_PAUSE_SECONDS = 60
_BUDGET = "DisruptionBudget"  # tells a budget's 429 from that of a busy server
_GONE = ("NotFound", "Conflict")  # the latter: another object has its name now
_METHODS = {"create": "POST", "update": "PUT", "patch": "PATCH", "delete": "DELETE"}
# A peer that has died is found in 30 s. These are as for client-go's health check, but in the kernel.
_KEEPALIVE = {socket.TCP_KEEPINTVL: 5, socket.TCP_KEEPCNT: 3} | (
    {socket.TCP_KEEPIDLE: 15} if sys.platform == "linux" else {}
)


class Kind(NamedTuple, Generic[T]):
    name: str
    plural: str
    decoded_as: type[T]
    group: str = ""
    namespaced: bool = True

    @property
    def api_version(self) -> str:
        return f"{self.group}/v1".removeprefix("/")

    def path(self, namespace: str | None, *parts: str) -> str:
        scope = ("namespaces", namespace) if namespace and self.namespaced else ()
        steps = (quote(step, safe="") for step in (*scope, self.plural, *parts) if step)
        return "/".join(("/apis" if self.group else "/api", self.api_version, *steps))


NODES = Kind("Node", "nodes", objects.ApiNode, namespaced=False)
NAMESPACES = Kind("Namespace", "namespaces", objects.Namespace, namespaced=False)
PODS = Kind("Pod", "pods", objects.Pod)
QUOTAS = Kind("ResourceQuota", "resourcequotas", objects.ResourceQuota)
POLICIES = Kind(
    "ValidatingAdmissionPolicy",
    "validatingadmissionpolicies",
    objects.Object,
    group="admissionregistration.k8s.io",
    namespaced=False,
)
CONTROLLERS = {
    name: Kind(name, f"{name.lower()}s", objects.Controller, group)
    for name, group in objects.CONTROLLER_GROUPS.items()
}


class _PageMetadata(msgspec.Struct, frozen=True, rename="camel"):
    resource_version: str = ""
    next_page: str = msgspec.field(name="continue", default="")


class Page(msgspec.Struct):
    items: list[msgspec.Raw] | None = None
    metadata: _PageMetadata = _PageMetadata()


@dataclass(frozen=True)
class Api:
    """Every method blocks, and raises ApiFailure.

    `expect` names the reasons, such as "Conflict", of the failures that the caller has an answer to. They
    are raised like any other, but are not reported as trouble with the API server.
    """

    endpoint: Callable[[], Endpoint]
    report: Callable[[Call, ApiFailure | None], None] = lambda *_: None
    progress: Callable[[str], None] = lambda _: None
    retries: int = 0  # how often it sleeps out a 429; a job does not, since its loop backs off
    clock: Clock = time.monotonic
    paused_until: dict[str, float] = field(default_factory=dict)  # by resource, as Retry-After has asked

    @property
    def namespace(self) -> str | None:
        return self.endpoint().namespace

    def get(self, kind: Kind[T], namespace: str | None, name: str, *, expect: Collection[str] = ()) -> T:
        return self._object("get", kind, namespace, name, expect=expect)

    def create(
        self, kind: Kind[T], namespace: str | None, body: ApiObject, *, expect: Collection[str] = ()
    ) -> T:
        return self._object("create", kind, namespace, "", body=_typed(kind, body), expect=expect)

    def update(
        self, kind: Kind[T], namespace: str | None, body: ApiObject, *, expect: Collection[str] = ()
    ) -> T:
        name = body["metadata"]["name"]
        return self._object("update", kind, namespace, name, body=_typed(kind, body), expect=expect)

    def patch(
        self,
        kind: Kind[T],
        name: str,
        patch: ApiObject,
        *,
        namespace: str | None = None,
        status: bool = False,
        expect: Collection[str] = (),
    ) -> T:
        """A strategic merge patch. Gives the object after it."""
        return self._object("patch", kind, namespace, name, "status" if status else "", patch, expect)

    def delete(self, kind: Kind[Any], metadata: objects.Metadata, *, if_unchanged: bool = False) -> bool:
        """Never a later object of the same name. Says False if this one has gone, or has changed."""
        preconditions = {"uid": metadata.uid}
        if if_unchanged:
            preconditions["resourceVersion"] = metadata.resource_version
        call = Call("delete", kind.plural, metadata.namespace)
        path = kind.path(metadata.namespace, metadata.name)
        try:
            self._request(call, path, _GONE, json={"preconditions": preconditions})
        except ApiFailure as failure:
            if failure.answer.reason not in _GONE:
                raise
            return False
        return True

    def evict(self, pod: objects.Object) -> str | None:
        """Gives the refusal of a disruption budget. A pod that has gone already counts as evicted."""
        metadata = pod.metadata
        eviction = {
            "apiVersion": "policy/v1",
            "kind": "Eviction",
            "metadata": {"name": metadata.name, "namespace": metadata.namespace},
            "deleteOptions": {"preconditions": {"uid": metadata.uid}},
        }
        call = Call("create", "pods/eviction", metadata.namespace)
        path = PODS.path(metadata.namespace, metadata.name, "eviction")
        try:
            self._request(call, path, (*_GONE, _BUDGET), json=eviction)
        except ApiFailure as failure:
            if _BUDGET in failure.answer.reasons:
                return one_line("; ".join(cause.message for cause in failure.answer.details.causes))
            if failure.answer.reason not in _GONE:
                raise
        return None

    def pod_page(self, namespace: str, name: str, port: int, path: str, seconds: float) -> bytes:
        """What the pod itself answers, through the API server. It is asked once, and waits for nothing."""
        once = replace(self, retries=0, paused_until={})
        url = f"{PODS.path(namespace, name)}:{port}/proxy/{path.removeprefix('/')}"
        return once._request(Call("get", "pods/proxy", namespace), url, timeout=seconds).content

    def pages(self, kind: Kind[Any], namespace: str | None, query: Mapping[str, str]) -> Iterator[Page]:
        """With the resourceVersion 0 in the query, the server's cache answers, and in one page."""
        call = Call("list", kind.plural, namespace)
        # A job must not wait for long on what a cache answers, but a page from etcd can be slow.
        patience: dict[str, Any] = {} if "resourceVersion" in query else {"timeout": _PAGE_SECONDS}
        params = {**query, "limit": str(_PAGE)}
        while True:
            response = self._request(call, kind.path(namespace), params=params, **patience)
            yield (page := self._decoded(call, response, Page))
            if not page.metadata.next_page:
                return
            params.pop("resourceVersion", None)
            params["continue"] = page.metadata.next_page

    def list(
        self,
        kind: Kind[T],
        namespace: str | None = None,
        selector: str | None = None,
        node: str | None = None,
        *,
        cached: bool = False,
    ) -> Iterator[T]:
        """Across the cluster unless a namespace is given. `node` chooses among pods."""
        query = selection(selector, node and f"spec.nodeName={node}", cached=cached)
        count = 0
        for page in self.pages(kind, namespace, query):
            yield from readable(page.items or (), kind)
            count += len(page.items or ())
            if page.metadata.next_page:
                self.progress(f"reading {kind.plural}: {count:,}")
        self.progress("")

    @contextmanager
    def watch(
        self, kind: Kind[Any], namespace: str | None, query: Mapping[str, str], silent_seconds: float
    ) -> Iterator[Iterator[bytes]]:
        """Gives the lines of one watch, until it ends, is cut, or has been silent for that long."""
        call = Call("watch", kind.plural, namespace)
        params = {**query, "watch": "true", "allowWatchBookmarks": "true"}
        timeout = httpx2.Timeout(min(silent_seconds, 10), read=silent_seconds)
        response = self._request(call, kind.path(namespace), EXPIRED, params=params, timeout=timeout)
        with closing(response):
            if stream := response.extensions.get("network_stream"):
                _keep_alive(stream.get_extra_info("socket"))
            yield _lines(response)

    def _object(
        self,
        verb: str,
        kind: Kind[T],
        namespace: str | None,
        name: str,
        part: str = "",
        body: ApiObject | None = None,
        expect: Collection[str] = (),
    ) -> T:
        call = Call(verb, f"{kind.plural}/{part}".removesuffix("/"), namespace)
        response = self._request(call, kind.path(namespace, name, part), expect, json=body)
        return self._decoded(call, response, kind.decoded_as)

    def _decoded(self, call: Call, response: httpx2.Response, kind: type[T]) -> T:
        try:
            return decode(response.content, kind)
        except ValueError as error:
            failure = ApiFailure(f"the API server's answer cannot be read ({one_line(str(error))})")
            self.report(call, failure)
            raise failure from error

    def _request(
        self, call: Call, path: str, expect: Collection[str] = (), **options: Any
    ) -> httpx2.Response:
        if self.clock() < self.paused_until.get(call.resource, 0.0):
            pause = Status(code=HTTPStatus.TOO_MANY_REQUESTS, message="the API server has asked for a pause")
            raise ApiFailure(pause.message, pause)
        retries = self.retries
        while True:
            try:
                response = self._send(call, path, options)
            except ApiFailure as failure:
                self.report(call, failure)
                raise
            if response.is_success:
                self.report(call, None)
                return response
            endpoint = self.endpoint()
            refused = refusal(call, _status_of(response), endpoint.server, endpoint.remedy)
            if refused.answer.reasons.intersection(expect):
                self.report(call, None)
                raise refused
            asked = response.headers.get("Retry-After", "")
            seconds = min(int(asked), _LONGEST_PAUSE_SECONDS) if asked.isdecimal() else 0
            if refused.status != HTTPStatus.TOO_MANY_REQUESTS or not retries:
                self.paused_until[call.resource] = self.clock() + seconds * random.uniform(1.0, 1.25)
                self.report(call, refused)
                raise refused
            retries -= 1
            time.sleep(seconds or 1)

    def _send(self, call: Call, path: str, options: dict[str, Any]) -> httpx2.Response:
        try:
            http, server, _, remedy = self.endpoint()
        except NvdpError as error:
            raise ApiFailure(f"there are no credentials for the API server ({error})") from error
        headers = {"Content-Type": "application/strategic-merge-patch+json"} if call.verb == "patch" else {}
        try:
            request = http.build_request(_METHODS.get(call.verb, "GET"), path, headers=headers, **options)
            response = http.send(request, stream=call.verb == "watch")
            if not response.is_success:
                response.read()
        except Exception as error:  # the network, TLS, a token's file and a login plugin each have their own
            cause = one_line(str(error) or repr(error))
            silence = Status(message=f"the API server does not answer ({cause})")
            raise ApiFailure(
                f"cannot reach the API server at {server} ({cause}); {remedy}", silence
            ) from error
        return response


@contextmanager
def connect(
    kubeconfig: str | None,
    context: str | None,
    progress: Callable[[str], None] = lambda _: None,
    *,
    writes: bool = False,
) -> Iterator[Api]:
    """For a command."""
    with credentials.for_command(kubeconfig, context, writes=writes) as endpoint:
        try:
            yield Api(lambda: endpoint, progress=progress, retries=_COMMAND_RETRIES)
        finally:
            progress("")


def selection(labels: str | None, fields: str | None, *, cached: bool = False) -> dict[str, str]:
    """Unless it is `cached`, a list may read every object of its kind from etcd, however few it selects."""
    query = {"labelSelector": labels, "fieldSelector": fields, "resourceVersion": "0" if cached else None}
    return {key: value for key, value in query.items() if value}


def readable(items: Collection[msgspec.Raw], kind: Kind[T]) -> Iterator[T]:
    """Anyone may create a pod, so an object that cannot be read must cost only itself."""
    for item in items:
        try:
            decoded = _decode(item, kind)
        except (ValueError, RecursionError) as error:
            log.warning("skipping a %s that nvdp cannot read: %s", kind.name, one_line(str(error)))
        else:
            yield decoded


def decode(content: bytes | msgspec.Raw, kind: type[T]) -> T:
    return msgspec.json.decode(content, type=kind, dec_hook=lambda _, text: parse_amount(str(text)))


def _decode(content: bytes | msgspec.Raw, kind: Kind[T]) -> T:
    return decode(content, kind.decoded_as)


@lru_cache(maxsize=1024)
def parse_amount(text: str) -> Quantity:
    try:
        return Quantity(parse_quantity(text) or 0)
    except ValueError:  # the API server has checked its form, so it is too large for the parser
        return Quantity(sys.maxsize)


def _typed(kind: Kind[Any], body: ApiObject) -> ApiObject:
    return {"apiVersion": kind.api_version, "kind": kind.name} | body


def _status_of(response: httpx2.Response) -> Status:
    try:
        status = decode(response.content, Status)
    except ValueError:
        status = Status(message=response.text)
    return msgspec.structs.replace(status, code=response.status_code)


def _keep_alive(connection: socket.socket) -> None:
    with suppress(OSError):  # kubectl's proxy has a Unix socket
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for option, value in _KEEPALIVE.items():
            connection.setsockopt(socket.IPPROTO_TCP, option, value)


def _lines(response: httpx2.Response) -> Iterator[bytes]:
    """Not `iter_lines`, which also splits at the U+0085 in a pod's annotation."""
    rest = b""
    with suppress(httpx2.TransportError, httpx2.DecodingError):  # a load balancer cuts a quiet watch
        for chunk in response.iter_bytes():
            *lines, rest = (rest + chunk).split(b"\n")
            yield from lines
