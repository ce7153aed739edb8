"""gRPC over Unix sockets, wired from the service descriptions in the stubs."""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any
from urllib.parse import quote

import grpc
from google.protobuf.message_factory import GetMessageClass

from nvdp.kubelet.stubs import deviceplugin_pb2, podresources_pb2

REGISTRATION = deviceplugin_pb2.DESCRIPTOR.services_by_name["Registration"]
DEVICE_PLUGIN = deviceplugin_pb2.DESCRIPTOR.services_by_name["DevicePlugin"]
POD_RESOURCES = podresources_pb2.DESCRIPTOR.services_by_name["PodResourcesLister"]
_THREADS = 16  # made on demand; each open stream keeps one


def serve(path: Path, service: Any, methods: Callable[[str], Callable[..., Any]]) -> grpc.Server:
    """A started server. Raises RuntimeError if the socket cannot be made."""
    handlers = {}
    for method in service.methods:
        kind = (
            grpc.unary_stream_rpc_method_handler
            if method.server_streaming
            else grpc.unary_unary_rpc_method_handler
        )
        request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
        handlers[method.name] = kind(methods(method.name), request.FromString, response.SerializeToString)
    server = grpc.server(
        ThreadPoolExecutor(_THREADS, "rpc"),
        [grpc.method_handlers_generic_handler(service.full_name, handlers)],
    )
    server.add_insecure_port(f"unix:{quote(str(path))}")
    server.start()
    return server


def dial(path: Path) -> grpc.Channel:
    options = (
        ("grpc.default_authority", "localhost"),  # some servers refuse the default, the encoded path
        ("grpc.use_local_subchannel_pool", 1),  # else a new channel inherits an old one's backoff
        ("grpc.enable_http_proxy", 0),
    )
    return grpc.insecure_channel(f"unix:{quote(str(path))}", options)


def call(channel: grpc.Channel, service: Any, name: str, timeout: float | None = None, **fields: Any) -> Any:
    method = service.methods_by_name[name]
    request, response = GetMessageClass(method.input_type), GetMessageClass(method.output_type)
    kind = channel.unary_stream if method.server_streaming else channel.unary_unary
    stub = kind(f"/{service.full_name}/{name}", request.SerializeToString, response.FromString)
    return stub(request(**fields), timeout=timeout)
