"""An API server for one Node, its pods and their Events, which can be made to fail as the real one does."""

import copy
import json
import queue
import re
import threading
import time
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from typing import NamedTuple
from urllib.parse import parse_qsl, urlsplit

from nvdp.kube.published import ANNOTATION

NODE = "node-1"
DOWN = 0  # as a Trouble's status: the connection is closed with no answer


class Trouble(NamedTuple):
    status: int | None = None
    only: str = ""  # such as "list pods"; every request if empty
    retry_after: int | None = None
    is_slow: bool = False  # no answer comes until the trouble is over


class Request(NamedTuple):
    right: str  # such as "patch nodes/status"
    body: object
    query: dict
    at: float


def container(name="main", restart=None, **limits):
    resources = {"limits": {"cpu": "500m"} | {f"nvidia.com/{key}": str(n) for key, n in limits.items()}}
    return {"name": name, "resources": resources} | ({"restartPolicy": restart} if restart else {})


def pod(name, *containers, init=(), node=NODE, metadata=(), **status):
    return {
        "metadata": {"namespace": "default", "name": name, "uid": f"uid-{name}", **dict(metadata)},
        "spec": {"nodeName": node, "containers": containers} | ({"initContainers": init} if init else {}),
        "status": {"phase": "Pending"} | status,
    }


def controlled_by(kind):
    """A pod's metadata."""
    return {"ownerReferences": [{"kind": kind, "name": "owner", "controller": True}]}


class NodeApi(ThreadingHTTPServer):
    def __init__(self, folder):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.lock = threading.RLock()
        self.node = {
            "metadata": {"name": NODE, "resourceVersion": "1"},
            "status": {
                "capacity": {"cpu": "8"},
                "allocatable": {"cpu": "7910m"},
                "conditions": [{"type": "Ready", "status": "True"}],
            },
        }
        self.pods = []
        self.budgeted = set()  # the names of the pods that a disruption budget protects
        self.events = {}
        self.ending_namespaces = set()
        self.requests = []
        self.watches = []
        self.pod_watches = []
        self.is_watch_silent = False
        self.trouble = Trouble()
        self.token_file = folder / "token"
        self.rotate_token("first")
        self.kubeconfig = folder / "node-api-kubeconfig"
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}],
            "users": [{"name": "u", "user": {"tokenFile": str(self.token_file)}}],
        }
        self.kubeconfig.write_text(json.dumps(config))
        threading.Thread(target=self.serve_forever, args=(0.02,), daemon=True).start()

    def __exit__(self, *_):
        self.fail(DOWN)
        self.shutdown()
        self.server_close()

    def handle_error(self, *_):
        """A client that gives up on a slow answer is no error."""

    def rotate_token(self, token):
        self.token_file.write_text(token)
        self.token = token

    def change_pod(self, kind, changed):
        with self.lock:
            self.pods = [pod for pod in self.pods if pod["metadata"]["uid"] != changed["metadata"]["uid"]]
            self.pods += [] if kind == "DELETED" else [changed]
            for watch in self.pod_watches:
                watch.put({"type": kind, "object": changed})

    def fail(self, status=None, **details):
        self.trouble = Trouble(status, **details)
        if not self.trouble.only:
            for watch in (*self.watches, *self.pod_watches):
                watch.put(None)

    def recover(self):
        self.trouble = Trouble()

    def send_to_watches(self, change):
        """None ends them."""
        for watch in list(self.watches):
            watch.put(change)

    def patch_node(self, patch):
        with self.lock:
            before = copy.deepcopy(self.node)
            _merge(self.node, patch)
            if self.node != before:
                self.node["metadata"]["resourceVersion"] = str(int(before["metadata"]["resourceVersion"]) + 1)
            after = copy.deepcopy(self.node)
            if after != before and not self.is_watch_silent:
                self.send_to_watches({"type": "MODIFIED", "object": after})
            return after

    def counts(self, field="allocatable"):
        with self.lock:
            written = self.node["status"][field]
            return {name.partition("/")[2]: count for name, count in written.items() if "/" in name}

    def annotation(self):
        return json.loads(self.node["metadata"].get("annotations", {}).get(ANNOTATION, "{}"))

    def annotations(self):
        with self.lock:
            return dict(self.node["metadata"].get("annotations", {}))

    def pod_names(self):
        return sorted(pod["metadata"]["name"] for pod in self.pods)

    def condition(self, kind):
        with self.lock:
            return next((dict(c) for c in self.node["status"]["conditions"] if c["type"] == kind), {})

    def events_on(self, name):
        with self.lock:
            return [dict(event) for event in self.events.values() if event["involvedObject"]["name"] == name]

    def made(self, right):
        return [request for request in self.requests if request.right == right]

    def writes(self):
        return [request for request in self.requests if request.body is not None]


def _merge(target, patch):
    for key, value in patch.items():
        if key == "conditions":
            by_type = {entry["type"]: entry for entry in (*target[key], *value)}
            target[key] = [entry for entry in by_type.values() if entry.get("$patch") != "delete"]
        elif key in ("capacity", "allocatable"):
            counts = target[key] | {
                name: count and re.sub("000$", "k", count) for name, count in value.items()
            }
            target[key] = {name: count for name, count in counts.items() if count is not None}
        elif isinstance(value, dict):
            _merge(target.setdefault(key, {}), value)
        elif value is None:
            target.pop(key, None)
        else:
            target[key] = value


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def answer(self):
        url = urlsplit(self.path)
        self.query = dict(parse_qsl(url.query))
        self.parts = url.path.split("/")[3:]
        length = int(self.headers.get("Content-Length", 0))
        self.body = json.loads(self.rfile.read(length)) if length else None
        right = self.right()
        self.server.requests.append(Request(right, self.body, self.query, time.monotonic()))
        trouble = self.server.trouble if self.server.trouble.only in ("", right) else Trouble()
        while trouble.is_slow and self.server.trouble is trouble:
            time.sleep(0.02)
        if trouble.status == DOWN:
            self.close_connection = True
        elif trouble.status == HTTPStatus.TOO_MANY_REQUESTS:
            self.reply(trouble.status, "Too many requests, please try again later.", trouble.retry_after)
        elif trouble.status:
            self.refuse(trouble.status)
        elif self.headers["Authorization"] != f"Bearer {self.server.token}":
            self.refuse(HTTPStatus.UNAUTHORIZED)
        else:
            getattr(self, re.sub("[ /]", "_", right))()

    do_GET = do_PATCH = do_POST = do_DELETE = answer

    def right(self):
        if "events" in self.parts:
            return "create events" if self.command == "POST" else "patch events"
        if self.command == "PATCH":
            return "/".join(["patch nodes", *self.parts[2:]])
        if self.parts[0] == "namespaces":
            return "delete pods" if self.command == "DELETE" else "create pods/eviction"
        if self.parts == ["pods"]:
            return "watch pods" if "watch" in self.query else "list pods"
        if self.parts == ["nodes"]:
            return "watch nodes" if "watch" in self.query else "list nodes"
        return "get nodes"

    def list_nodes(self):
        self.reply(200, {"items": [self.server.patch_node({})], "metadata": {}})

    def get_nodes(self):
        if self.parts[1] != NODE:
            self.refuse(HTTPStatus.NOT_FOUND)
        else:
            self.reply(200, self.server.patch_node({}))

    def patch_nodes_status(self):
        metadata = self.body.get("metadata", {})
        with self.server.lock:
            annotations = self.server.annotations() | metadata.get("annotations", {})
            if self.headers["Content-Type"] != "application/strategic-merge-patch+json":
                self.refuse(HTTPStatus.UNSUPPORTED_MEDIA_TYPE)
            elif metadata.get("resourceVersion") not in (
                None,
                self.server.node["metadata"]["resourceVersion"],
            ):
                self.refuse(HTTPStatus.CONFLICT)
            elif sum(len(key + text) for key, text in annotations.items() if text) > 256 << 10:
                self.refuse(HTTPStatus.UNPROCESSABLE_ENTITY, reason="Invalid")
            else:
                self.reply(200, self.server.patch_node(self.body))

    patch_nodes = patch_nodes_status

    def create_pods_eviction(self):
        if self.parts[3] in self.server.budgeted:
            cause = {
                "reason": "DisruptionBudget",
                "message": "The disruption budget web needs 1 healthy pods",
            }
            status = {
                "kind": "Status",
                "code": 429,
                "reason": "TooManyRequests",
                "details": {"causes": [cause]},
            }
            self.reply(429, status, retry_after=10)
        elif self.remove_pod(self.body["deleteOptions"]):
            self.reply(201, {"kind": "Status", "status": "Success", "code": 201})

    def delete_pods(self):
        if removed := self.remove_pod(self.body):
            self.reply(200, removed)

    def remove_pod(self, options):
        found = next((pod for pod in self.server.pods if pod["metadata"]["name"] == self.parts[3]), None)
        if found and found["metadata"]["uid"] == options["preconditions"]["uid"]:
            self.server.change_pod("DELETED", found)
            return found
        self.refuse(HTTPStatus.CONFLICT if found else HTTPStatus.NOT_FOUND)
        return None

    def list_pods(self):
        node = self.query.get("fieldSelector", "").removeprefix("spec.nodeName=")
        pods = [pod for pod in self.server.pods if node in ("", pod["spec"]["nodeName"])]
        self.reply(200, {"items": pods, "metadata": {"resourceVersion": "7"}})

    def watch_nodes(self):
        with self.server.lock:
            changes = queue.SimpleQueue()
            changes.put({"type": "ADDED", "object": copy.deepcopy(self.server.node)})
            self.server.watches.append(changes)
        self.stream(changes)
        self.server.watches.remove(changes)

    def watch_pods(self):
        changes = queue.SimpleQueue()
        self.server.pod_watches.append(changes)
        self.stream(changes)
        self.server.pod_watches.remove(changes)

    def stream(self, changes):
        self.close_connection = True
        self.send_response(200)
        self.end_headers()
        with suppress(ConnectionError):
            while change := changes.get():
                self.wfile.write(json.dumps(change).encode() + b"\n")
                if change["type"] == "ERROR":
                    break

    def create_events(self):
        namespace = self.parts[1]
        key = (namespace, self.body["metadata"]["name"])
        with self.server.lock:
            if namespace in self.server.ending_namespaces:
                self.refuse(HTTPStatus.FORBIDDEN, details={"causes": [{"reason": "NamespaceTerminating"}]})
            elif key in self.server.events:
                self.refuse(HTTPStatus.CONFLICT, reason="AlreadyExists")
            else:
                self.reply(201, self.server.events.setdefault(key, self.body))

    def patch_events(self):
        with self.server.lock:
            if event := self.server.events.get((self.parts[1], self.parts[3])):
                event.update(self.body)
                self.reply(200, event)
            else:
                self.refuse(HTTPStatus.NOT_FOUND)

    def refuse(self, code, **fields):
        phrase = HTTPStatus(code).phrase
        status = {
            "kind": "Status",
            "code": code,
            "reason": phrase.replace(" ", ""),
            "message": phrase.lower(),
        }
        self.reply(code, status | fields)

    def reply(self, code, body, retry_after=None):
        content = (body if isinstance(body, str) else json.dumps(body)).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(content)))
        if retry_after:
            self.send_header("Retry-After", str(retry_after))
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *_):
        pass
