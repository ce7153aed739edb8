"""This module gives the reconciler the kubelet as one part, so that a test can give it another."""

from collections.abc import Callable, Mapping
from typing import Protocol

from nvdp.kubelet.manager import PluginManager
from nvdp.kubelet.paths import KubeletPaths
from nvdp.kubelet.servicer import ServicerParts
from nvdp.kubelet.watcher import KubeletReader, KubeletWatcher
from nvdp.model import Resource
from nvdp.planning.holders.allocation_state import AdmittedPod, AllocationState
from nvdp.support.workers import Workers


class Kubelet(Protocol):
    """No method waits for the kubelet."""

    def allocation_state(self) -> AllocationState | None:
        """None until the kubelet has been read once."""

    def poll_fast(self, fast: bool) -> None: ...

    def serve(self, resources: dict[str, Resource]) -> None: ...

    def delivered(self) -> dict[str, Resource]:
        """The resources that the kubelet watches, each as it was last told of it."""

    def rewrite_checkpoint(self) -> bool:
        """Says whether the kubelet could be asked to."""


class KubeletConnection:
    def __init__(
        self,
        paths: KubeletPaths,
        parts: ServicerParts,
        workers: Workers,
        stored: Mapping[str, AdmittedPod],
        is_admitting: Callable[[], bool],
    ) -> None:
        self._paths = paths
        self._plugins = PluginManager(paths, parts, workers)
        self._watcher = KubeletWatcher(
            KubeletReader(paths, self._plugins.own_names, workers.clock), workers, stored, is_admitting
        )

    def allocation_state(self) -> AllocationState | None:
        return self._watcher.state

    def poll_fast(self, fast: bool) -> None:
        self._watcher.poll_fast(fast)

    def serve(self, resources: dict[str, Resource]) -> None:
        self._plugins.serve(resources)

    def delivered(self) -> dict[str, Resource]:
        return self._plugins.delivered()

    def rewrite_checkpoint(self) -> bool:
        return self._plugins.resend_one()

    def on_file_event(self, _kind: str, name: str) -> None:
        is_socket = name.endswith(".sock") or name == self._paths.socket.name
        if is_socket:
            self._plugins.wake()
        if is_socket or name == self._paths.checkpoint.name:
            self._watcher.poll_now()

    def stop(self, seconds: float) -> None:
        self._watcher.stop()
        self._plugins.stop(seconds)
