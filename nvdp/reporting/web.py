"""The listener on --metrics-address."""

import re
import socket
from collections.abc import Callable
from socketserver import BaseRequestHandler, ThreadingTCPServer
from typing import Any

from nvdp.reporting.calls import Calls
from nvdp.reporting.view import View
from nvdp.support.errors import InputError, MachineError, quoted


def listen(
    address: str, view: Callable[[], View], calls: Calls, why_not_alive: Callable[[], str | None]
) -> ThreadingTCPServer:
    def answer(*request: Any) -> BaseRequestHandler:
        from nvdp.reporting.pages import Page  # slow to load, and at start the kubelet is waiting

        return Page(view, calls, why_not_alive, *request)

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
        return Server((host, port), answer)
    except (OSError, TypeError) as error:
        raise MachineError(f"cannot listen on {address}: {error}; choose another --metrics-address") from None


def close(server: ThreadingTCPServer) -> None:
    server.socket.shutdown(socket.SHUT_RDWR)  # wakes its loop, which therefore need not poll
    server.shutdown()
    server.server_close()
