"""The tests' one API server. It keeps objects of any kind, and can be made to fail as the real one does.

`FakeApi` answers in memory, for tests in virtual time. `ApiServer` is the same on a socket.
"""

import copy
import json
import queue
import re
import sys
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, unquote, urlsplit

import httpx2
import msgspec

from nvdp.kube.client.api import readable
from nvdp.kube.client.credentials import Endpoint
from nvdp.kube.client.program import Client

DOWN = 0  # as a Trouble's status: the connection is closed with no answer
CUT = "cut"  # for a watch: it ends as a load balancer ends it, in the middle of the answer
_PATH = re.compile(
    r"/(api|apis/[^/]+)/v1(/namespaces/(?P<namespace>[^/]+))?/(?P<plural>[^/]+)"
    r"(/(?P<name>[^/]+)(/(?P<part>[^/]+)(?P<rest>.*))?)?"
)
_VERBS = {"POST": "create", "PUT": "update", "PATCH": "patch", "DELETE": "delete"}


def node(name, labels=None, sick=0, **capacity):
    def counts(less):
        return {f"nvidia.com/{model}": str(count - less) for model, count in capacity.items()} | {"cpu": "8"}

    status = {"capacity": counts(0), "allocatable": counts(sick)}
    return {"metadata": {"name": name, "labels": labels or {}, "resourceVersion": "1"}, "status": status}


def asking(restart=None, **limits):
    resources = {"limits": {f"nvidia.com/{model}": str(count) for model, count in limits.items()}}
    return {"resources": resources, "restartPolicy": restart}


def pod(namespace, on, *containers, init=(), phase="Running", name="job", **spec):
    spec |= {"nodeName": on, "containers": containers, "initContainers": init}
    return {"metadata": {"namespace": namespace, "name": name}, "spec": spec, "status": {"phase": phase}}


def quota(namespace, **hard):
    limits = {f"requests.nvidia.com/{model}": str(count) for model, count in hard.items()}
    return {"metadata": {"namespace": namespace, "name": "gpus"}, "spec": {"hard": limits}}


class Trouble(NamedTuple):
    status: int | None = None
    retry_after: int | None = None
    is_slow: bool = False  # no answer comes until the trouble is over


class Request(NamedTuple):
    verb: str
    plural: str
    part: str | None  # such as "status"
    namespace: str | None
    name: str | None
    body: object
    query: dict
    at: float

    @property
    def right(self):
        return f"{self.verb} {self.plural}" + (f"/{self.part}" if self.part else "")


class Answer(NamedTuple):
    code: int
    body: object = None
    retry_after: int | None = None


class Watcher(NamedTuple):
    request: Request
    put: object  # takes a change, None to end the watch, or CUT


class _Objects(defaultdict):
    """Lists by plural. Watches hear of a list that is assigned, but not of one that is changed in place."""

    announce = None

    def __setitem__(self, plural, items):
        before = {_identity(item): item for item in self.get(plural, ())}
        super().__setitem__(plural, items)
        for item in items:
            if (old := before.pop(_identity(item), None)) != item:
                self.announce(plural, "MODIFIED" if old else "ADDED", item)
        for item in before.values():
            self.announce(plural, "DELETED", item)


class FakeApi:
    def __init__(self, clock=time.monotonic, **objects):
        self.lock = threading.RLock()
        self.objects = _Objects(list, objects)
        self.objects.announce = self._announce
        self.requests = []
        self.watchers = []
        self.troubles = {}  # by right, such as "list pods"; under "" for every request
        self.forbidden = set()  # the plurals that may not be read across the cluster
        self.forbidden_everywhere = set()
        self.budgeted = set()  # the names of the pods that a disruption budget protects
        self.ending_namespaces = set()
        self.silent = set()  # the plurals whose watches hear of nothing
        self.pages = {}  # what a pod answers through the proxy, by "namespace/name:port"
        self._clock = clock
        self._version = 1
        self._oldest_version = 0
        self._history = []

    def fail(self, status=None, only="", **details):
        self.troubles = {only: Trouble(status, **details)}
        if not only:
            self.send_to_watches(None)

    def recover(self):
        self.troubles = {}

    def watching(self, plural=None):
        return [watcher for watcher in self.watchers if plural in (None, watcher.request.plural)]

    def send_to_watches(self, change, plural=None):
        for watcher in self.watching(plural):
            watcher.put(change)

    def compact(self):
        """Other objects have changed so often that no watch can resume."""
        self._oldest_version = self._version = self._version + 1

    def find(self, plural, name, namespace=None):
        with self.lock:
            return next((item for item in self.objects[plural] if _is_named(item, namespace, name)), None)

    def store(self, plural, item):
        """Creates or replaces it, and gives it with its new version."""
        with self.lock:
            items, metadata = self.objects[plural], item["metadata"]
            old = self.find(plural, metadata["name"], metadata.get("namespace"))
            if old == item:
                return old
            item = _with_version(item, self._version + 1)
            items[:] = [item if other is old else other for other in items] if old else [*items, item]
            self._announce(plural, "MODIFIED" if old else "ADDED", item)
            return item

    def remove(self, plural, item):
        with self.lock:
            self.objects[plural][:] = [
                other for other in self.objects[plural] if _identity(other) != _identity(item)
            ]
            self._announce(plural, "DELETED", item)

    def merge(self, plural, name, patch, namespace=None):
        with self.lock:
            return self.store(plural, _merged(self.find(plural, name, namespace), patch))

    def made(self, right):
        return [request for request in self.requests if request.right == right]

    def writes(self):
        return [request for request in self.requests if request.body is not None]

    def pod_names(self):
        return sorted(pod["metadata"]["name"] for pod in self.objects["pods"])

    def events_on(self, name):
        return [event for event in self.objects["events"] if event["involvedObject"]["name"] == name]

    def client(self, workers):
        """A program's real client, with no socket behind it. Its watches need `attach`."""
        client = Client(workers)
        http = httpx2.Client(base_url="http://fake", transport=httpx2.MockTransport(self._in_memory))
        client.connect = lambda: Endpoint(http, "http://fake", None)
        return client

    def attach(self, watch):
        """Stands in for a Watch's job, which blocks. Its callbacks get each change as it is made."""
        fields = f"metadata.name={watch.name}" if watch.name else watch.fields
        query = {"fieldSelector": fields or "", "labelSelector": watch.labels or ""}
        request = Request("watch", watch.kind.plural, None, watch.namespace, None, None, query, 0)

        def decoded(items):
            return readable(list(map(_encoded, items)), watch.kind)

        def put(change):
            if isinstance(change, dict):
                watch.on_change(change["type"], *decoded([change["object"]]))
            else:
                self.watchers.remove(watcher)
                watch.on_live(False)

        self.watchers.append(watcher := Watcher(request, put))
        watch.on_list(decoded(self._selected(request)))
        watch.on_live(True)

    def answer(self, method, url, content, content_type, is_known=True):
        """For a watch that may go ahead, the answer's body is the request."""
        url = urlsplit(url)
        query, path = dict(parse_qsl(url.query)), _PATH.fullmatch(url.path)
        verb = _VERBS.get(method) or ("get" if path["name"] else "watch" if "watch" in query else "list")
        name, body = path["name"] and unquote(path["name"]), json.loads(content) if content else None
        request = Request(
            verb, path["plural"], path["part"], path["namespace"], name, body, query, self._clock()
        )
        self.requests.append(request)
        troubles = self.troubles
        trouble = troubles.get(request.right) or troubles.get("") or Trouble()
        while trouble.is_slow and self.troubles is troubles:
            time.sleep(0.02)
        if trouble.status == HTTPStatus.TOO_MANY_REQUESTS:
            return Answer(trouble.status, b"Too many requests, please try again later.", trouble.retry_after)
        if trouble.status is not None:
            return refusal(trouble.status) if trouble.status else Answer(DOWN)
        if not is_known:
            return refusal(401)
        if request.plural in self.forbidden_everywhere | (set() if request.namespace else self.forbidden):
            return refusal(403)
        if verb == "patch" and content_type != "application/strategic-merge-patch+json":
            return refusal(415)
        with self.lock:
            found = name and self.find(request.plural, name.partition(":")[0], request.namespace)
            if name and not found:
                return refusal(404)
            return getattr(self, f"_{verb}")(request, found)

    def watch(self, request, put):
        with self.lock:
            since = int(request.query.get("resourceVersion") or 0)
            if not since:
                for item in self._selected(request):
                    put({"type": "ADDED", "object": copy.deepcopy(item)})
            elif since < self._oldest_version:
                put({"type": "ERROR", "object": refusal(410, reason="Expired").body})
            else:
                for version, plural, change in self._history:
                    if version > since and plural == request.plural and _matches(change["object"], request):
                        put(change)
            self.watchers.append(watcher := Watcher(request, put))
            return watcher

    def _in_memory(self, request):
        code, body, retry_after = self.answer(
            request.method, str(request.url), request.content, request.headers.get("Content-Type")
        )
        if code == DOWN:
            raise httpx2.RemoteProtocolError("Server disconnected without sending a response.")
        headers = {"Retry-After": str(retry_after)} if retry_after else {}
        return httpx2.Response(code, content=_encoded(body), headers=headers)

    def _announce(self, plural, kind, item):
        with self.lock:
            self._version += 1
            change = {"type": kind, "object": _with_version(item, self._version)}
            self._history.append((self._version, plural, change))
            for watcher in () if plural in self.silent else self.watching(plural):
                if _matches(item, watcher.request):
                    watcher.put(change)

    def _selected(self, request):
        items = self.objects[request.plural]
        selects = (
            request.namespace or request.query.get("labelSelector") or request.query.get("fieldSelector")
        )
        return [item for item in items if _matches(item, request)] if selects else items

    def _watch(self, request, _):
        return Answer(200, request)

    def _get(self, request, found):
        if request.part == "proxy":
            page = self.pages.get(f"{request.namespace}/{request.name}")
            return refusal(503) if page is None else Answer(200, page)
        return Answer(200, found)

    def _list(self, request, _):
        items, query = self._selected(request), request.query
        first = int(query.get("continue", 0))
        end = len(items) if query.get("resourceVersion") == "0" else first + int(query["limit"])
        more = {"continue": str(end)} if end < len(items) else {}
        metadata = {"resourceVersion": str(self._version)} | more
        return Answer(200, {"items": items[first:end], "metadata": metadata})

    def _create(self, request, found):
        if request.part == "eviction":
            return self._evict(request, found)
        if request.namespace in self.ending_namespaces:
            return refusal(403, details={"causes": [{"reason": "NamespaceTerminating"}]})
        if self.find(request.plural, request.body["metadata"]["name"], request.namespace):
            return refusal(409, reason="AlreadyExists")
        metadata = {"uid": f"uid-{self._version}", "namespace": request.namespace or ""}
        return Answer(201, self.store(request.plural, _merged(request.body, {"metadata": metadata})))

    def _update(self, request, found):
        uid = {"uid": found["metadata"].get("uid", ""), "namespace": request.namespace or ""}
        return self._write(request, found, _merged(request.body, {"metadata": uid}))

    def _patch(self, request, found):
        return self._write(request, found, _merged(found, request.body))

    def _write(self, request, found, item):
        version = request.body.get("metadata", {}).get("resourceVersion")
        if version and version != found["metadata"].get("resourceVersion"):
            return refusal(409)
        if sum(len(key + text) for key, text in item["metadata"].get("annotations", {}).items()) > 256 << 10:
            return refusal(422, reason="Invalid")
        return Answer(200, self.store(request.plural, item))

    def _evict(self, request, found):
        if request.name in self.budgeted:
            cause = {
                "reason": "DisruptionBudget",
                "message": "The disruption budget web needs 1 healthy pods",
            }
            return refusal(429, details={"causes": [cause]})._replace(retry_after=10)
        answer = self._delete(request._replace(body=request.body["deleteOptions"]), found)
        return Answer(201, {"kind": "Status", "code": 201}) if answer.code == 200 else answer

    def _delete(self, request, found):
        if not request.body["preconditions"].items() <= found["metadata"].items():
            return refusal(409)
        self.remove(request.plural, found)
        return Answer(200, found)


class ApiServer(FakeApi):
    def __init__(self, kubeconfig, tls=None, **objects):
        super().__init__(**objects)
        self.kubeconfig = kubeconfig
        self._listener = _Listener(("127.0.0.1", 0), _Handler)
        self._listener.api = self
        if tls:
            self._listener.socket = tls.wrap_socket(self._listener.socket, server_side=True)
        self.server_port = self._listener.server_port
        self.issue_token("first")
        threading.Thread(target=self._listener.serve_forever, args=(0.02,), daemon=True).start()

    def issue_token(self, token):
        self.token = token
        self.write_kubeconfig(user={"token": token})

    def write_kubeconfig(self, cluster=(), user=None):
        cluster = {"server": f"http://127.0.0.1:{self.server_port}"} | dict(cluster)
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": cluster}],
            "users": [{"name": "u", "user": user or {"token": self.token}}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def shutdown(self):
        self.fail(DOWN)
        self._listener.shutdown()
        self._listener.server_close()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.shutdown()


class _Listener(ThreadingHTTPServer):
    request_queue_size = 128

    def handle_error(self, _request, _address):
        """A client that gives up on a slow answer is no error."""
        if not isinstance(sys.exception(), OSError):
            raise


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        api = self.server.api
        content = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        is_known = self.headers["Authorization"] == f"Bearer {api.token}"
        code, body, retry_after = api.answer(
            self.command, self.path, content, self.headers["Content-Type"], is_known
        )
        if code == DOWN:
            self.close_connection = True
        elif isinstance(body, Request):
            self.stream(api, body)
        else:
            content = _encoded(body)
            self.send_response(code)
            self.send_header("Content-Length", str(len(content)))
            if retry_after:
                self.send_header("Retry-After", str(retry_after))
            self.end_headers()
            self.wfile.write(content)

    do_GET = do_PATCH = do_POST = do_PUT = do_DELETE = answer

    def stream(self, api, request):
        self.close_connection = True
        self.send_response(200)
        self.send_header("Transfer-Encoding", "chunked")
        self.send_header("Connection", "close")
        self.end_headers()
        changes = queue.SimpleQueue()
        watcher = api.watch(request, changes.put)
        with suppress(ConnectionError):
            while isinstance(change := changes.get(), dict):
                line = _encoded(change) + b"\n"
                self.wfile.write(b"%x\r\n%s\r\n" % (len(line), line))
                if change["type"] == "ERROR":
                    break
            self.wfile.write(b'7\r\n{"type"\r\n' if change == CUT else b"0\r\n\r\n")
        api.watchers.remove(watcher)

    def log_message(self, *_):
        pass


def _encoded(body):
    return body if isinstance(body, bytes) else msgspec.json.encode(body, enc_hook=str)


def refusal(code, **fields):
    phrase = HTTPStatus(code).phrase
    status = {"kind": "Status", "code": code, "reason": phrase.replace(" ", ""), "message": "no"}
    return Answer(code, status | fields)


def _identity(item):
    return tuple(map(item["metadata"].get, ("namespace", "name", "uid")))


def _is_named(item, namespace, name):
    metadata = item["metadata"]
    return metadata["name"] == name and (not namespace or metadata.get("namespace") == namespace)


def _with_version(item, version):
    return item | {"metadata": item["metadata"] | {"resourceVersion": str(version)}}


def _matches(item, request):
    """A selector's terms may only be KEY=VALUE and KEY!=VALUE."""

    def holds(selector, value_of):
        terms = re.findall(r"([^,!=]+)(!?)=([^,]*)", request.query.get(selector, ""))
        return all(((value_of(key) or "") == value) != bool(negated) for key, negated, value in terms)

    def field(path):
        part, key = path.split(".")
        return item.get(part, {}).get(key)

    metadata = item["metadata"]
    return (
        request.namespace in (None, metadata.get("namespace"))
        and holds("labelSelector", metadata.get("labels", {}).get)
        and holds("fieldSelector", field)
    )


def _merged(target, patch):
    """A strategic merge. Of the lists that are merged by a key, it knows conditions and webhooks."""
    merged = dict(target)
    for key, value in patch.items():
        if merge_key := {"conditions": "type", "webhooks": "name"}.get(key):
            entries = {entry[merge_key]: entry for entry in target.get(key, ())}
            entries |= {entry[merge_key]: entries.get(entry[merge_key], {}) | entry for entry in value}
            merged[key] = [entry for entry in entries.values() if entry.get("$patch") != "delete"]
        elif isinstance(value, dict):
            if key in ("capacity", "allocatable"):
                value = {name: count and re.sub("000$", "k", count) for name, count in value.items()}
            merged[key] = _merged(target.get(key, {}), value)
        elif value is None:
            merged.pop(key, None)
        else:
            merged[key] = value
    return merged
