"""This module serves and dials gRPC over Unix sockets, with the options that gRPC's defaults get wrong."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar
from urllib.parse import quote

import grpc

Servicer = TypeVar("Servicer")
THREADS = 16  # made on demand; each open stream keeps one
_MOST_CALLS = 512  # the kubelet makes one at a time, and one more for each container that is starting


def serve(path: Path, servicer: Servicer, add: Callable[[Servicer, grpc.Server], None]) -> grpc.Server:
    """A started server. `add` is the stubs' function for it. Raises RuntimeError if it cannot listen."""
    server = grpc.server(ThreadPoolExecutor(THREADS, "grpc"), maximum_concurrent_rpcs=_MOST_CALLS)
    add(servicer, server)
    server.add_insecure_port(_address(path))
    server.start()
    return server


def dial(path: Path) -> grpc.Channel:
    options = (
        ("grpc.default_authority", "localhost"),  # some servers refuse the default, the encoded path
        ("grpc.use_local_subchannel_pool", 1),  # else a new channel inherits an old one's backoff
        ("grpc.enable_http_proxy", 0),
    )
    return grpc.insecure_channel(_address(path), options)


def _address(path: Path) -> str:
    return f"unix:{quote(str(path))}"
