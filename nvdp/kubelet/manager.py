"""This module keeps a server for each resource name, since the kubelet takes one plugin for each."""

from contextlib import suppress
from typing import Protocol

from nvdp.kubelet.paths import OWN_SOCKETS, KubeletPaths
from nvdp.kubelet.server import PluginServer
from nvdp.kubelet.servicer import ServicerParts
from nvdp.model import Resource
from nvdp.support.sockets import is_listening
from nvdp.support.workers import Workers

_OWN_NAME_SECONDS = 3.0  # for this long, a list that the kubelet still has may be nvdp's last


class Plugins(Protocol):
    """What the reconciler needs of the servers. No method waits for the kubelet."""

    def serve(self, resources: dict[str, Resource]) -> None: ...

    def delivered(self) -> dict[str, Resource]:
        """The resources that the kubelet watches, each as it was last told of it."""

    def rewrite_checkpoint(self) -> bool:
        """Says whether the kubelet could be asked to."""


class PluginManager:
    def __init__(self, paths: KubeletPaths, parts: ServicerParts, workers: Workers) -> None:
        self._paths = paths
        self._parts = parts
        self._workers = workers
        # These three are replaced, never changed, because other threads read them.
        self._serving: dict[str, PluginServer] = {}
        self._retiring: dict[str, PluginServer] = {}
        self._last_registered: dict[str, float] = {}
        self._remove_dead_sockets()

    def serve(self, resources: dict[str, Resource]) -> None:
        now = self._workers.clock()
        recent = {name: at for name, at in self._last_registered.items() if now - at < _OWN_NAME_SECONDS}
        self._last_registered = recent | dict.fromkeys(self.registered(), now)

        retiring = {
            name: server for name, server in self._retiring.items() if not server.job.has_ended.is_set()
        }
        for name in self._serving.keys() - resources.keys():
            retiring[name] = self._serving[name]
            retiring[name].close(retire=True)
        self._retiring = retiring
        self._serving = {name: server for name, server in self._serving.items() if name in resources}
        for name, resource in resources.items():
            if name in self._serving:
                self._serving[name].update(resource)
            else:
                server = PluginServer(resource, self._paths, self._parts, self._workers, retiring.get(name))
                self._serving = self._serving | {name: server}

    def registered(self) -> frozenset[str]:
        return frozenset(name for name, server in self._serving.items() if server.registered)

    def delivered(self) -> dict[str, Resource]:
        return {name: resource for name, server in self._serving.items() if (resource := server.delivered)}

    def own_names(self) -> frozenset[str]:
        """The names under which the kubelet has, or just had, a list of nvdp's."""
        return self.registered().union(self._last_registered)

    def rewrite_checkpoint(self) -> bool:
        """Any list makes the kubelet write its checkpoint."""
        return any(server.resend() for server in self._serving.values())

    def wake(self) -> None:
        for server in self._serving.values():
            server.wake()

    def stop(self, seconds: float) -> None:
        deadline = self._workers.clock() + seconds
        for server in self._serving.values():
            server.close(retire=False)
        for server in (*self._serving.values(), *self._retiring.values()):
            server.job.has_ended.wait(max(deadline - self._workers.clock(), 0))
        self._remove_dead_sockets()

    def _remove_dead_sockets(self) -> None:
        with suppress(OSError):
            for path in self._paths.folder.glob(OWN_SOCKETS):
                if not is_listening(path):
                    path.unlink()
