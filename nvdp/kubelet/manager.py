"""One endpoint for each resource of the plan."""

import time
from contextlib import suppress

from nvdp.kubelet.paths import OWN_SOCKETS, KubeletPaths
from nvdp.kubelet.plan_store import PlanStore
from nvdp.kubelet.server import PluginServer
from nvdp.kubelet.servicer import OnCall
from nvdp.model import Resource
from nvdp.support.sockets import is_listening
from nvdp.support.threads import Workers

_ECHO_SECONDS = 3.0


class PluginManager:
    def __init__(self, paths: KubeletPaths, desk: PlanStore, on_call: OnCall, workers: Workers) -> None:
        self._paths, self._desk, self._on_call, self._workers = paths, desk, on_call, workers
        # Replaced, never changed: other threads read them.
        self._serving: dict[str, PluginServer] = {}
        self._retiring: dict[str, PluginServer] = {}
        self._spoke_at: dict[str, float] = {}
        self._remove_dead_sockets()

    def apply(self, resources: dict[str, Resource]) -> None:
        now = time.monotonic()
        recent = {name: at for name, at in self._spoke_at.items() if now - at < _ECHO_SECONDS}
        self._spoke_at = recent | dict.fromkeys(self.registered(), now)
        retiring = {name: old for name, old in self._retiring.items() if old.thread.is_alive()}
        for name in self._serving.keys() - resources.keys():
            retiring[name] = self._serving[name]
            retiring[name].close(retire=True)
        serving = {}
        for name, resource in resources.items():
            serving[name] = self._serving.get(name) or PluginServer(
                resource, self._paths, self._desk, self._on_call, self._workers, self._retiring.get(name)
            )
            serving[name].update(resource)
        self._serving, self._retiring = serving, retiring

    def registered(self) -> frozenset[str]:
        return frozenset(name for name, endpoint in self._serving.items() if endpoint.registered)

    def own_names(self) -> frozenset[str]:
        """The names under which the kubelet has, or just had, a list of ours."""
        return self.registered().union(self._spoke_at)

    def resend_one(self) -> bool:
        """Any list makes the kubelet write its checkpoint."""
        return any(endpoint.resend() for endpoint in self._serving.values())

    def poke(self) -> None:
        for endpoint in self._serving.values():
            endpoint.poke()

    def stop(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        for endpoint in self._serving.values():
            endpoint.close(retire=False)
        for endpoint in (*self._serving.values(), *self._retiring.values()):
            endpoint.thread.join(max(deadline - time.monotonic(), 0))
        self._remove_dead_sockets()

    def _remove_dead_sockets(self) -> None:
        with suppress(OSError):
            for path in self._paths.folder.glob(OWN_SOCKETS):
                if not is_listening(path):
                    path.unlink()
