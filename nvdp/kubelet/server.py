"""The kubelet never dials a plugin again, so each resource name needs a thread that keeps it registered.

That is one attempt to bind, register and stay watched, inside one retry loop.
"""

import logging
import threading
import time
from pathlib import Path
from typing import NamedTuple

import grpc

from nvdp.kubelet import transport
from nvdp.kubelet.paths import KubeletPaths
from nvdp.kubelet.servicer import DevicePluginServicer, ServicerParts, options_for
from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from nvdp.kubelet.stubs import deviceplugin_pb2_grpc as api_grpc
from nvdp.model import Resource
from nvdp.support.workers import Workers, pause

log = logging.getLogger(__name__)
_FIRST_RETRY_SECONDS = 0.005  # the kubelet's socket appears a moment before it listens
_LONGEST_RETRY_SECONDS = 0.5
_CHECK_SECONDS = 60.0  # each pass of the reconciler checks too
_REGISTER_SECONDS = 12.0  # the kubelet dials back within the call, for up to 10 s
# On older kubelets the end of an old stream closes whichever connection has that name by then.
_STREAM_END_SECONDS = 0.1


class _Binding(NamedTuple):
    socket: Path
    kubelet_run: str | None


class PluginServer:
    def __init__(
        self,
        resource: Resource,
        paths: KubeletPaths,
        parts: ServicerParts,
        workers: Workers,
        predecessor: "PluginServer | None" = None,
    ) -> None:
        self._resource = resource
        self._paths = paths
        self._parts = parts
        self._workers = workers
        self._predecessor = predecessor
        self._lock = threading.Lock()
        self._woken = threading.Event()
        self._servicer: DevicePluginServicer | None = None
        self._binding: _Binding | None = None
        self._closing = False
        self._must_register_again = False
        self.thread = workers.start_side_job(resource.name, self._run)

    @property
    def registered(self) -> bool:
        """A Register that succeeded proves nothing: only the kubelet's stream does."""
        servicer = self._servicer
        return servicer is not None and servicer.streams_open > 0

    @property
    def delivered(self) -> Resource | None:
        """The resource as the kubelet has it now."""
        servicer = self._servicer
        return servicer.delivered if servicer and servicer.streams_open else None

    def update(self, resource: Resource) -> None:
        with self._lock:
            before = self._resource
            self._resource = resource
            # The kubelet reads the options once, and a name that another plugin had is that plugin's still.
            if (before.base is None) != (resource.base is None) or (
                before.contested and not resource.contested
            ):
                self._must_register_again = True
            # While another plugin has the name, any list of ours would overwrite that plugin's.
            elif self._servicer and not resource.contested and resource.listing != before.listing:
                self._servicer.send(resource)
        if self._must_register_again or before.contested != resource.contested or not self._is_bound():
            self.wake()

    def resend(self) -> bool:
        with self._lock:
            if self._servicer is None or not self.registered or self._resource.contested:
                return False
            self._servicer.send(self._resource)
            return True

    def close(self, *, retire: bool) -> None:
        """An empty list takes a retired name to 0 at once; a closed stream alone takes five minutes."""
        with self._lock:
            self._closing = True
            if retire:
                self._resource = Resource(self._resource.name)
            if self._servicer:
                self._servicer.send(self._resource, last=True)
        self.wake()

    def wake(self) -> None:
        self._woken.set()

    def _is_bound(self) -> bool:
        """False once a restarting kubelet has deleted the socket, or has made a new one of its own."""
        binding = self._binding
        if binding is None:
            return True
        return binding.socket.exists() and binding.kubelet_run in (None, self._paths.socket_identity())

    def _run(self) -> None:
        if self._predecessor:
            self._predecessor.thread.join()
            self._predecessor = None
            time.sleep(_STREAM_END_SECONDS)
        delay = 0.0
        reported = None
        while not self._closing:
            delay = min(max(2 * delay, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
            kubelet_run = self._paths.kubelet_run()
            if self._resource.contested or (self._paths.registers and kubelet_run is None):
                if self._woken.wait(delay):
                    self._woken.clear()
                    delay = 0.0
                continue
            try:
                self._serve_once(kubelet_run)
            except (grpc.RpcError, RuntimeError, TimeoutError) as error:
                problem = self._explain(error)
                if problem != reported and self._paths.kubelet_run() == kubelet_run:
                    log.warning("%s: cannot register, and will keep trying: %s", self._resource.name, problem)
                    reported = problem
                time.sleep(delay)
                continue
            delay = 0.0
            reported = None
            if self._paths.kubelet_run() == kubelet_run and not self._closing:
                time.sleep(_STREAM_END_SECONDS)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, RuntimeError):
            return f"cannot make a socket in {self._paths.folder}; mount it writable and run as root"
        return f"the kubelet says: {error.details()}" if isinstance(error, grpc.RpcError) else str(error)

    def _serve_once(self, kubelet_run: str | None) -> None:
        name = self._resource.name
        socket = self._paths.fresh_socket(name)
        with self._lock:
            servicer = DevicePluginServicer(self._resource, self._parts, self._on_stream_change)
            self._servicer = servicer
            self._must_register_again = False
        server = transport.serve(socket, servicer, api_grpc.add_DevicePluginServicer_to_server)
        self._binding = _Binding(socket, kubelet_run)
        try:
            if self._paths.registers:
                self._register(socket, servicer)
                log.info("%s: registered on %s", name, socket.name)
            while not (self._closing or self._must_register_again) and self._is_bound():
                if self._paths.registers and not servicer.streams_open:
                    break
                pause(self._woken, _CHECK_SECONDS)
            if not self._closing:
                log.info("%s: the kubelet's stream or the socket is gone; registering again", name)
        finally:
            self._binding = None
            server.stop(1.0 if self._closing else None).wait()
            socket.unlink(missing_ok=True)

    def _on_stream_change(self) -> None:
        self.wake()
        self._workers.wake("the kubelet's stream")

    def _register(self, socket: Path, servicer: DevicePluginServicer) -> None:
        request = api.RegisterRequest(
            version="v1beta1",
            endpoint=socket.name,
            resource_name=self._resource.name,
            options=options_for(self._resource),
        )
        with transport.dial(self._paths.socket) as channel:
            api_grpc.RegistrationStub(channel).Register(request, timeout=_REGISTER_SECONDS)
        deadline = time.monotonic() + _REGISTER_SECONDS
        while not servicer.was_watched and not self._closing and self._is_bound():
            if time.monotonic() > deadline:
                raise TimeoutError("the kubelet accepted it but never asked for its devices")
            pause(self._woken, _LONGEST_RETRY_SECONDS)
