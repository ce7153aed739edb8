"""Keeps one resource name registered: one bind-register-watch attempt, inside a retry loop."""

import logging
import threading
import time
from collections.abc import Callable

import grpc

from nvdp.kubelet import rpc
from nvdp.kubelet.paths import KubeletPaths
from nvdp.kubelet.plan_store import PlanStore
from nvdp.kubelet.servicer import OPTIONS, DevicePluginServicer, OnCall
from nvdp.model import Resource
from nvdp.support.files import identity
from nvdp.support.threads import Workers, pause

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5
_WATCH_SECONDS = 5.0  # the supervisor pokes far more often
_REGISTER_SECONDS = 12.0  # the kubelet dials back within the call, for up to 10 s
# On older kubelets the end of an old stream closes whichever connection has that name by then.
_HANDOFF_SECONDS = 0.1


class PluginServer:
    def __init__(
        self,
        resource: Resource,
        paths: KubeletPaths,
        desk: PlanStore,
        on_call: OnCall,
        workers: Workers,
        predecessor: "PluginServer | None" = None,
    ) -> None:
        self._resource, self._paths, self._desk, self._on_call = resource, paths, desk, on_call
        self._workers, self._predecessor = workers, predecessor
        self._lock, self._poke = threading.Lock(), threading.Event()
        self._service: DevicePluginServicer | None = None
        self._is_intact: Callable[[], bool] = lambda: True
        self._closing = self._displaced = False
        self.thread = workers.start(resource.name, self._run)

    @property
    def registered(self) -> bool:
        """A Register that succeeded proves nothing: only the kubelet's stream does."""
        service = self._service
        return service is not None and service.streams_open > 0

    def update(self, resource: Resource) -> None:
        with self._lock:
            before, self._resource = self._resource, resource
            # While another plugin has the name, any list of ours would overwrite that plugin's.
            if self._service and not resource.contested and resource.listing != before.listing:
                self._service.send(resource)
            self._displaced |= before.contested and not resource.contested
        if before.contested != resource.contested or not self._is_intact():
            self.poke()

    def resend(self) -> bool:
        with self._lock:
            if self._service is None or not self.registered or self._resource.contested:
                return False
            self._service.send(self._resource)
            return True

    def close(self, *, retire: bool) -> None:
        """An empty list takes a retired name to 0 at once; a closed stream alone takes five minutes."""
        with self._lock:
            self._closing = True
            if retire:
                self._resource = Resource(self._resource.name)
            if self._service:
                self._service.send(self._resource, last=True)
        self.poke()

    def poke(self) -> None:
        self._poke.set()

    def _run(self) -> None:
        if self._predecessor:
            self._predecessor.thread.join()
            self._predecessor = None
            time.sleep(_HANDOFF_SECONDS)
        delay, reported = 0.0, None
        while not self._closing:
            # The kubelet's socket appears a moment before it listens, so start with short waits.
            delay = min(max(2 * delay, 0.005), _POLL_SECONDS)
            kubelet = self._paths.kubelet()
            if self._resource.contested or (self._paths.registers and kubelet is None):
                if self._poke.wait(delay):
                    self._poke.clear()
                    delay = 0.0
                continue
            try:
                self._attempt(kubelet)
                delay, reported = 0.0, None
                time.sleep(_HANDOFF_SECONDS if self._paths.kubelet() == kubelet and not self._closing else 0)
            except (grpc.RpcError, RuntimeError, TimeoutError) as error:
                problem = self._explain(error)
                if problem != reported and self._paths.kubelet() == kubelet:
                    log.warning("%s: cannot register, and will keep trying: %s", self._resource.name, problem)
                    reported = problem
                time.sleep(delay)

    def _explain(self, error: Exception) -> str:
        if isinstance(error, RuntimeError):
            return f"cannot make a socket in {self._paths.folder}; mount it writable and run as root"
        return f"the kubelet says: {error.details()}" if isinstance(error, grpc.RpcError) else str(error)

    def _attempt(self, kubelet: object) -> None:
        name, path = self._resource.name, self._paths.fresh_socket(self._resource.name)

        def on_streams() -> None:
            self.poke()
            self._workers.wake()

        with self._lock:
            service = self._service = DevicePluginServicer(
                self._resource, self._desk, self._on_call, on_streams
            )
            self._displaced = False
        server = rpc.serve(path, rpc.DEVICE_PLUGIN, service.method)
        self._is_intact = lambda: (
            path.exists() and (kubelet is None or identity(self._paths.socket) == kubelet)
        )
        try:
            if self._paths.registers:
                self._register(path.name, service)
                log.info("%s: registered on %s", name, path.name)
            while not (self._closing or self._displaced) and self._is_intact():
                if self._paths.registers and not service.streams_open:
                    break
                pause(self._poke, _WATCH_SECONDS)
            if not self._closing:
                log.info("%s: the kubelet's stream or the socket is gone; registering again", name)
        finally:
            self._is_intact = lambda: True
            server.stop(1.0 if self._closing else None).wait()
            path.unlink(missing_ok=True)

    def _register(self, socket_name: str, service: DevicePluginServicer) -> None:
        with rpc.dial(self._paths.socket) as channel:
            fields = {"version": "v1beta1", "endpoint": socket_name, "resource_name": self._resource.name}
            rpc.call(channel, rpc.REGISTRATION, "Register", _REGISTER_SECONDS, options=OPTIONS, **fields)
        deadline = time.monotonic() + _REGISTER_SECONDS
        while not service.streams_opened and not self._closing and self._is_intact():
            if time.monotonic() > deadline:
                raise TimeoutError("the kubelet accepted it but never asked for its devices")
            pause(self._poke, _POLL_SECONDS)
