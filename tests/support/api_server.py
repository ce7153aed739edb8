"""Enough of an API server to list in pages, select by label, refuse a right, watch one node, and go down."""

import json
import re
import threading
import time
from collections import defaultdict
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit

import msgspec

_PATH = re.compile(
    r"/(api|apis/[^/]+)/v1(/namespaces/(?P<namespace>[^/]+))?/(?P<plural>[^/]+)(/(?P<name>.+))?"
)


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


class ApiServer(ThreadingHTTPServer):
    def __init__(self, kubeconfig, tls=None, **objects):
        super().__init__(("127.0.0.1", 0), _Handler)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_side=True)
        self.objects = defaultdict(list, objects)  # by plural
        self.kubeconfig = kubeconfig
        self.down = False
        self.requests = []
        self.forbidden = set()  # the plurals that may not be read across the cluster
        self.forbidden_everywhere = set()
        self.issue_token("first")
        threading.Thread(target=self.serve_forever, args=(0.05,), daemon=True).start()

    def issue_token(self, token):
        self.token = token
        config = {
            "current-context": "test",
            "contexts": [{"name": "test", "context": {"cluster": "c", "user": "u"}}],
            "clusters": [{"name": "c", "cluster": {"server": f"http://127.0.0.1:{self.server_port}"}}],
            "users": [{"name": "u", "user": {"token": token}}],
        }
        self.kubeconfig.write_text(json.dumps(config))

    def __exit__(self, *_):
        self.down = True
        self.shutdown()
        self.server_close()


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        server = self.server
        url = urlsplit(self.path)
        query = dict(parse_qsl(url.query))
        path = _PATH.fullmatch(url.path)
        server.requests.append(path["name"] or path["plural"])
        items = server.objects[path["plural"]]
        if path["namespace"]:
            items = [item for item in items if item["metadata"]["namespace"] == path["namespace"]]
        if server.down or not self.is_known():
            self.refuse(503 if server.down else 401)
        elif path["plural"] in server.forbidden_everywhere | (
            set() if path["namespace"] else server.forbidden
        ):
            self.refuse(403)
        elif "watch" in query:
            self.watch()
        elif not path["name"]:
            self.list(items, query)
        elif named := [item for item in items if item["metadata"]["name"] == path["name"]]:
            self.reply(200, named[0])
        else:
            self.refuse(404)

    def list(self, items, query):
        """A selector may only be KEY=VALUE pairs."""
        if selector := query.get("labelSelector"):
            wanted = {tuple(term.split("=")) for term in selector.split(",")}
            items = [item for item in items if wanted <= item["metadata"].get("labels", {}).items()]
        first = int(query.get("continue", 0))
        end = first + int(query.get("limit", len(items)))
        more = {"continue": str(end)} if end < len(items) else {}
        self.reply(200, {"items": items[first:end], "metadata": more})

    def refuse(self, code):
        self.reply(code, {"kind": "Status", "code": code, "message": "no"})

    def is_known(self):
        return self.headers["Authorization"] == f"Bearer {self.server.token}"

    def watch(self):
        self.reply(200, sent := {"type": "ADDED", "object": self.server.objects["nodes"][0]})
        with suppress(ConnectionError):
            while not self.server.down and self.is_known():
                if sent["object"] != self.server.objects["nodes"][0]:
                    sent = {"type": "MODIFIED", "object": self.server.objects["nodes"][0]}
                    self.wfile.write(json.dumps(sent).encode() + b"\n")
                time.sleep(0.02)

    def reply(self, code, body):
        self.send_response(code)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(msgspec.json.encode(body, enc_hook=str) + b"\n")

    def log_message(self, *_):
        pass
