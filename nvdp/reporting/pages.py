"""/metrics, /healthz and /readyz."""

from collections.abc import Callable
from contextlib import suppress
from http.server import BaseHTTPRequestHandler
from typing import Any

from nvdp.reporting import metrics
from nvdp.reporting.calls import Calls
from nvdp.reporting.view import View


class Page(BaseHTTPRequestHandler):
    """Making one answers its connection."""

    timeout = 10

    def __init__(
        self, view: Callable[[], View], calls: Calls, why_not_alive: Callable[[], str | None], *request: Any
    ) -> None:
        self._view, self._calls, self._why_not_alive = view, calls, why_not_alive
        with suppress(ConnectionError):
            super().__init__(*request)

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
