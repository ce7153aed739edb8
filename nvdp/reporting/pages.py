"""This module answers /metrics, /healthz and /readyz. It stands apart from the listener to load later."""

import io
import socket
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any

from nvdp.reporting import metrics
from nvdp.reporting.calls import Calls
from nvdp.reporting.view import View

_MOST_REQUEST_BYTES = 64 << 10  # room for a bearer token and a proxy's cookies


class Pages(BaseHTTPRequestHandler):
    """Making one answers its connection."""

    def __init__(
        self,
        connection: socket.socket,
        view: Callable[[], View],
        calls: Calls,
        why_not_alive: Callable[[], str | None],
    ) -> None:
        self._view = view
        self._calls = calls
        self._why_not_alive = why_not_alive
        no_server: Any = None
        super().__init__(connection, ("", 0), no_server)

    def handle(self) -> None:
        # http.server's own limits allow 6 MB of headers for each connection.
        request = b""
        while line := self.rfile.readline(_MOST_REQUEST_BYTES - len(request)):
            request += line
            if not line.strip():
                self.rfile.close()
                self.rfile = io.BytesIO(request)
                super().handle()
                return

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._reply(200, metrics.render(self._view(), self._calls), metrics.CONTENT_TYPE)
        elif path in ("/healthz", "/readyz"):
            problem = self._why_not_alive() or (self._view().why_not_ready() if path == "/readyz" else None)
            self._reply(503 if problem else 200, f"{problem or 'ok'}\n".encode())
        else:
            self._reply(404, b"try /metrics, /healthz or /readyz\n")

    def _reply(self, status: int, body: bytes, content_type: str = "text/plain; charset=utf-8") -> None:
        self.send_response(status)
        self.send_header("Content-Type", content_type)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_: object) -> None:
        """A scrape is not an event."""
