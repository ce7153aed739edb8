"""This module keeps one resource name registered, because the kubelet never dials a plugin again.

Each step of its job checks the binding that it has, and makes a new one if that is gone.
"""

import logging
import threading
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import grpc

from nvdp.kubelet import transport
from nvdp.kubelet.paths import KubeletPaths
from nvdp.kubelet.servicer import DevicePluginServicer, ServicerParts
from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from nvdp.kubelet.stubs import deviceplugin_pb2_grpc as api_grpc
from nvdp.model import Resource
from nvdp.support.pacing import Backoff
from nvdp.support.workers import NEVER, TryAgain, Workers

log = logging.getLogger(__name__)
_FIRST_RETRY_SECONDS = 0.005  # the kubelet's socket appears a moment before it listens
_LONGEST_RETRY_SECONDS = 0.5
_BACKOFF = Backoff(_FIRST_RETRY_SECONDS, _LONGEST_RETRY_SECONDS)
_CHECK_SECONDS = 60.0  # each pass of the reconciler checks too
_REGISTER_SECONDS = 12.0  # the kubelet dials back within the call, for up to 10 s
# On older kubelets the end of an old stream closes whichever connection has that name by then.
_STREAM_END_SECONDS = 0.1


class _Binding(NamedTuple):
    socket: Path
    kubelet_run: str | None
    server: grpc.Server
    at: float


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
        self._servicer: DevicePluginServicer | None = None
        self._binding: _Binding | None = None
        self._closing = False
        self._must_register_again = False
        self._woken_at = workers.clock()
        self._bind_after = self._woken_at
        self._reported: str | None = None
        self.job = workers.side_job(resource.name, self._step, _BACKOFF)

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
            elif self._servicer and (resource.contested or resource.listing != before.listing):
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
            # The stock plugin may have started since the last plan, as it does when a rollout replaces nvdp.
            is_taken = self._resource.contested or self._paths.has_stock_plugin(self._resource.name)
            if retire:
                self._resource = Resource(self._resource.name)
            if self._servicer:
                self._servicer.send(replace(self._resource, contested=is_taken), last=True)
        self.job.wake(skip_backoff=True)

    def wake(self) -> None:
        self._woken_at = self._workers.clock()
        self.job.wake()

    def _is_bound(self) -> bool:
        """False once a restarting kubelet has deleted the socket, or has made a new one of its own."""
        binding = self._binding
        if binding is None:
            return True
        return binding.socket.exists() and binding.kubelet_run in (None, self._paths.socket_identity())

    def _step(self, now: float) -> float:
        if self._binding:
            if (check_at := self._check_at(self._binding, now)) is not None:
                return check_at
            self._unbind(self._binding)
        if self._predecessor:
            if not self._predecessor.job.has_ended.is_set():
                return now + _FIRST_RETRY_SECONDS
            self._predecessor = None
            self._bind_after = now + _STREAM_END_SECONDS
        if self._closing:
            self.job.stop()
            return NEVER
        if now < self._bind_after:
            return self._bind_after
        kubelet_run = self._paths.kubelet_run()
        if self._resource.contested or (self._paths.registers and kubelet_run is None):
            return now + min(max(now - self._woken_at, _FIRST_RETRY_SECONDS), _LONGEST_RETRY_SECONDS)
        try:
            self._bind(kubelet_run)
        except (grpc.RpcError, RuntimeError) as error:
            if self._binding:
                self._unbind(self._binding)
            self._report(self._explain(error), kubelet_run)
            raise TryAgain from error
        return now

    def _check_at(self, binding: _Binding, now: float) -> float | None:
        """None if the binding must end."""
        if self._closing:
            return None
        if not self._must_register_again and self._is_bound():
            if self.registered or not self._paths.registers:
                self._reported = None
                return now + _CHECK_SECONDS
            if self._servicer and not self._servicer.was_watched:
                if now < binding.at + _REGISTER_SECONDS:
                    return binding.at + _REGISTER_SECONDS
                self._report("the kubelet accepted it but never asked for its devices", binding.kubelet_run)
                return None
        log.info("%s: the kubelet's stream or the socket is gone; registering again", self._resource.name)
        return None

    def _report(self, problem: str, kubelet_run: str | None) -> None:
        if problem != self._reported and self._paths.kubelet_run() == kubelet_run:
            log.warning("%s: cannot register, and will keep trying: %s", self._resource.name, problem)
            self._reported = problem

    def _explain(self, error: Exception) -> str:
        if isinstance(error, RuntimeError):
            return f"cannot make a socket in {self._paths.folder}; mount it writable and run as root"
        return f"the kubelet says: {error.details()}" if isinstance(error, grpc.RpcError) else str(error)

    def _bind(self, kubelet_run: str | None) -> None:
        name = self._resource.name
        socket = self._paths.fresh_socket(name)
        with self._lock:
            servicer = DevicePluginServicer(self._resource, self._parts, self._on_stream_change)
            self._servicer = servicer
            self._must_register_again = False
        server = transport.serve(socket, servicer, api_grpc.add_DevicePluginServicer_to_server)
        self._binding = _Binding(socket, kubelet_run, server, self._workers.clock())
        if self._paths.registers:
            request = api.RegisterRequest(
                version="v1beta1", endpoint=socket.name, resource_name=name, options=servicer.options
            )
            with transport.dial(self._paths.socket) as channel:
                api_grpc.RegistrationStub(channel).Register(request, timeout=_REGISTER_SECONDS)
            log.info("%s: registered on %s", name, socket.name)

    def _unbind(self, binding: _Binding) -> None:
        self._binding = None
        binding.server.stop(1.0 if self._closing else None).wait()
        binding.socket.unlink(missing_ok=True)
        if self._servicer and self._servicer.was_watched and self._paths.kubelet_run() == binding.kubelet_run:
            self._bind_after = self._workers.clock() + _STREAM_END_SECONDS

    def _on_stream_change(self) -> None:
        self.wake()
        self._workers.wake("the kubelet's stream")
