"""Prometheus and the kubelet's probes reach the daemon over HTTP, on --metrics-address."""

import re
import socket
from collections.abc import Callable
from typing import NamedTuple

from nvdp.reporting.calls import Calls
from nvdp.reporting.view import View
from nvdp.support.errors import InputError, MachineError, quoted
from nvdp.support.sockets import BoundedServer

_CLIENT_SECONDS = 30.0


class Sources(NamedTuple):
    view: Callable[[], View]
    calls: Calls
    why_not_alive: Callable[[], str | None]


class WebServer:
    def __init__(self, address: str, sources: Sources) -> None:
        match = re.fullmatch(r"(?:\[?([\w.:%-]*?)\]?:)?([0-9]{1,5})", address)
        if not match or int(match[2]) > 65535:
            raise InputError(
                f"--metrics-address: {quoted(address)} is not HOST:PORT; try :9835 or 127.0.0.1:9835"
            )
        self._address = address
        self._host = match[1] or ""
        self._port = int(match[2])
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
        from nvdp.reporting.pages import Pages  # slow to load, and at start the kubelet is waiting

        Pages(connection, self._sources.view, self._sources.calls, self._sources.why_not_alive)
