"""Reading the kubelet: who holds what, and which other plugins it has."""

import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import grpc

from nvdp.kubelet import checkpoint, rpc
from nvdp.kubelet.paths import OWN_SOCKETS, KubeletPaths
from nvdp.model import Claim
from nvdp.planning import allocation_state
from nvdp.planning.allocation_state import AllocationState, KubeletSnapshot, Listing
from nvdp.planning.facts import OtherPlugins
from nvdp.support.sockets import is_listening
from nvdp.support.threads import Workers, pause

_CALL_SECONDS = 2.0
_IDLE_SECONDS, _EAGER_SECONDS = 4.0, 0.4  # metrics are at most 5 s behind
_GAP_SECONDS = 0.025  # all clients of PodResources share 100 calls a second


class KubeletReader:
    def __init__(self, paths: KubeletPaths, own_names: Callable[[], frozenset[str]] = frozenset) -> None:
        self._paths, self._own_names = paths, own_names
        self._channel: grpc.Channel | None = None

    def look(self, before: KubeletSnapshot | None = None) -> KubeletSnapshot:
        kubelet, listing, blind_spot = self._paths.kubelet(), None, ""
        try:
            listing = _listing(self._call("List"))
        except grpc.RpcError as error:
            socket = self._paths.pod_resources
            blind_spot = f"PodResources does not answer ({error.code().name})"
            if not os.path.exists(socket):
                blind_spot = f"nvdp cannot see pods end: mount the kubelet's pod-resources at {socket.parent}"
        others = self._others()
        recorded = checkpoint.read(self._paths.checkpoint, before.checkpoint if before else None)
        return KubeletSnapshot(time.monotonic(), kubelet, recorded, listing, blind_spot, others)

    def _others(self) -> OtherPlugins:
        # Opening another plugin's stream could upset it, so the kubelet is asked what that one serves.
        foreign = (path for path in self._paths.folder.glob("*.sock") if not path.match(OWN_SOCKETS))
        sockets = tuple(sorted(p.name for p in foreign if p != self._paths.socket and is_listening(p)))
        advertised: dict[str, set[str]] = {}
        if sockets:
            own = self._own_names()
            with suppress(grpc.RpcError):
                for devices in self._call("GetAllocatableResources").devices:
                    advertised.setdefault(devices.resource_name, set()).update(devices.device_ids)
            advertised = {
                name: ids for name, ids in advertised.items() if name not in own | self._own_names()
            }
        return OtherPlugins(sockets, {name: frozenset(ids) for name, ids in advertised.items()})

    def _call(self, method: str) -> Any:
        self._channel = self._channel or rpc.dial(self._paths.pod_resources)
        try:
            return rpc.call(self._channel, rpc.POD_RESOURCES, method, _CALL_SECONDS)
        except grpc.RpcError:
            self.close()  # a fresh channel has no backoff to sit out
            raise

    def close(self) -> None:
        if self._channel:
            self._channel.close()
            self._channel = None


def _listing(response: Any) -> Listing:
    pods = {f"{pod.namespace}/{pod.name}": pod for pod in response.pod_resources}
    claims = (
        Claim(devices.resource_name, device_id, name, container.name, listed=True)
        for name, pod in pods.items()
        for container in pod.containers
        for devices in container.devices
        for device_id in devices.device_ids
    )
    return Listing(frozenset(pods), tuple(sorted(set(claims))))


class KubeletWatcher:
    """Keeps `book` current from a thread of its own, since the kubelet can be slow to answer."""

    def __init__(self, reader: KubeletReader, workers: Workers) -> None:
        self.book: AllocationState | None = None
        self._reader, self._workers = reader, workers
        self._poke = threading.Event()
        self._eager = self._stopping = False
        workers.start("lookout", self._run)

    def poke(self) -> None:
        self._poke.set()

    def set_eager(self, eager: bool) -> None:
        """Nothing announces the end of a pod, so poll fast while something waits for one."""
        if eager and not self._eager:
            self.poke()
        self._eager = eager

    def stop(self) -> None:
        self._stopping = True
        self.poke()

    def _run(self) -> None:
        while not self._stopping:
            self.book = allocation_state.observe(
                self.book, self._reader.look(self.book.look if self.book else None)
            )
            self._workers.wake()
            time.sleep(_GAP_SECONDS)
            pause(self._poke, _EAGER_SECONDS if self._eager else _IDLE_SECONDS)
        self._reader.close()
