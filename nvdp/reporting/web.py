"""/metrics, /healthz and /readyz."""

import re
import socket
from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from socketserver import ThreadingTCPServer

from nvdp.reporting.calls import Calls
from nvdp.reporting.view import View
from nvdp.support.errors import InputError, MachineError, quoted


def listen(
    address: str, view: Callable[[], View], calls: Calls, why_not_alive: Callable[[], str | None]
) -> ThreadingTCPServer:
    class Handler(BaseHTTPRequestHandler):
        timeout = 10

        def do_GET(self) -> None:
            path = self.path.partition("?")[0]
            if path == "/metrics":
                from nvdp.reporting import metrics  # slow to load, and the kubelet is waiting at start

                self._reply(200, metrics.render(view(), calls), metrics.CONTENT_TYPE)
            elif path in ("/healthz", "/readyz"):
                problem = why_not_alive() or (view().why_not_ready() if path == "/readyz" else None)
                self._reply(503 if problem else 200, f"{problem or 'ok'}\n".encode())
            else:
                self._reply(404, b"try /metrics, /healthz or /readyz\n")

        def _reply(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
            self.send_response(status)
            self.send_header("Content-Type", content_type)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def handle(self) -> None:
            with suppress(ConnectionError):
                super().handle()

        def log_message(self, *_: object) -> None:
            """A scrape is not an event."""

    found = re.fullmatch(r"(?:\[?([\w.:%-]*?)\]?:)?([0-9]{1,5})", address)
    if not found or int(found[2]) > 65535:
        raise InputError(
            f"--metrics-address: {quoted(address)} is not HOST:PORT; try :9835 or 127.0.0.1:9835"
        )
    host, port = found[1] or "", int(found[2])

    class Server(ThreadingTCPServer):
        allow_reuse_address = daemon_threads = True
        both = not host and socket.has_dualstack_ipv6()
        address_family = socket.AF_INET6 if both or ":" in host else socket.AF_INET

        def server_bind(self) -> None:
            if self.both:
                self.socket.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, 0)
            super().server_bind()

    try:
        return Server((host, port), Handler)
    except (OSError, TypeError) as error:
        raise MachineError(f"cannot listen on {address}: {error}; choose another --metrics-address") from None


def close(server: ThreadingTCPServer) -> None:
    server.socket.shutdown(socket.SHUT_RDWR)  # wakes its loop, which therefore need not poll
    server.shutdown()
    server.server_close()
