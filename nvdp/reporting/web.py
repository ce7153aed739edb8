"""This module serves /metrics, /healthz and /readyz on --metrics-address, and /use for `nvdp top`."""

import io
import re
import socket
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler
from typing import Any, NamedTuple

import msgspec

from nvdp.fleet.top import node_use
from nvdp.reporting import metrics
from nvdp.reporting.calls import Calls
from nvdp.reporting.view import View
from nvdp.support.errors import InputError, MachineError, quoted
from nvdp.support.sockets import BoundedServer

_CLIENT_SECONDS = 30.0
_MOST_REQUEST_BYTES = 64 << 10  # room for a bearer token and a proxy's cookies


class Sources(NamedTuple):
    view: Callable[[], View]
    calls: Calls
    why_not_alive: Callable[[], str | None]


def host_and_port(address: str) -> tuple[str, int]:
    """The host is empty for every interface."""
    match = re.fullmatch(r"(?:\[?([\w.:%-]*?)\]?:)?([0-9]{1,5})", address)
    if not match or int(match[2]) > 65535:
        raise InputError(
            f"--metrics-address: {quoted(address)} is not HOST:PORT; try :9835 or 127.0.0.1:9835"
        )
    return match[1] or "", int(match[2])


class WebServer:
    def __init__(self, address: str, sources: Sources) -> None:
        self._address = address
        self._host, self._port = host_and_port(address)
        self._sources = sources
        self._server: BoundedServer | None = None
        self._closing = False

    def serve(self) -> None:
        both = not self._host and socket.has_dualstack_ipv6()
        family = socket.AF_INET6 if both or ":" in self._host else socket.AF_INET
        try:
            listener = socket.create_server((self._host, self._port), family=family, dualstack_ipv6=both)
        except (OSError, TypeError) as error:
            raise MachineError(
                f"cannot listen on {self._address}: {error}; choose another --metrics-address"
            ) from None
        self._server = BoundedServer(listener, self._answer, _CLIENT_SECONDS)
        if self._closing:
            self._server.close()
        self._server.serve()

    def close(self) -> None:
        self._closing = True
        if self._server:
            self._server.close()

    def _answer(self, connection: socket.socket) -> None:
        _Pages(connection, self._sources)


class _Pages(BaseHTTPRequestHandler):
    """Making one answers its connection."""

    def __init__(self, connection: socket.socket, sources: Sources) -> None:
        self._sources = sources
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
        view, calls, why_not_alive = self._sources
        path = self.path.partition("?")[0]
        if path == "/metrics":
            self._reply(200, metrics.render(view(), calls), metrics.CONTENT_TYPE)
        elif path == node_use.WEB_PATH:
            self._reply(200, msgspec.json.encode(view().use.measured), "application/json")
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

    def log_message(self, *_: object) -> None:
        """A scrape is not an event."""
