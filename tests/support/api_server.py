"""Enough of an API server to list in pages, watch one node, and go down."""

import json
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qsl, urlsplit


def node(name, labels=None, sick=0, **capacity):
    def counts(less):
        return {f"nvidia.com/{model}": str(count - less) for model, count in capacity.items()} | {"cpu": "8"}

    status = {"capacity": counts(0), "allocatable": counts(sick)}
    return {"metadata": {"name": name, "labels": labels or {}, "resourceVersion": "1"}, "status": status}


def asking(restart=None, **limits):
    resources = {"limits": {f"nvidia.com/{model}": str(count) for model, count in limits.items()}}
    return {"resources": resources, "restartPolicy": restart}


def pod(namespace, on, *containers, init=(), phase="Running"):
    spec = {"nodeName": on, "containers": containers, "initContainers": init}
    return {"metadata": {"namespace": namespace}, "spec": spec, "status": {"phase": phase}}


def quota(namespace, **hard):
    limits = {f"requests.nvidia.com/{model}": str(count) for model, count in hard.items()}
    return {"metadata": {"namespace": namespace}, "spec": {"hard": limits}}


class ApiServer(ThreadingHTTPServer):
    def __init__(self, kubeconfig, **objects):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.objects = {"nodes": [], "pods": [], "resourcequotas": []} | objects
        self.kubeconfig, self.down, self.requests = kubeconfig, False, []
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
        url, server = urlsplit(self.path), self.server
        query, last = dict(parse_qsl(url.query)), url.path.rpartition("/")[2]
        server.requests.append(last)
        if server.down or not self.is_known():
            code = 503 if server.down else 401
            self.reply(code, {"kind": "Status", "code": code, "message": "no"})
        elif "watch" in query:
            self.watch()
        elif last in server.objects:
            first = int(query.get("continue", 0))
            end = first + int(query["limit"])
            more = {"continue": str(end)} if end < len(server.objects[last]) else {}
            self.reply(200, {"items": server.objects[last][first:end], "metadata": more})
        else:
            self.reply(200, server.objects["nodes"][0])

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
        self.wfile.write(json.dumps(body).encode() + b"\n")

    def log_message(self, *_):
        pass
