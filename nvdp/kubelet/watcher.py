"""This module reads who holds what, and which other plugins run, since the kubelet tells a plugin neither.

It is a job of its own, because the kubelet can be slow to answer.
"""

import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from math import inf

import grpc

from nvdp.kubelet import checkpoint, transport
from nvdp.kubelet.paths import OWN_SOCKETS, KubeletPaths
from nvdp.kubelet.stubs import podresources_pb2 as api
from nvdp.kubelet.stubs.podresources_pb2_grpc import PodResourcesListerStub
from nvdp.model import Claim
from nvdp.planning.facts import OtherPlugins
from nvdp.planning.holders import allocation_state
from nvdp.planning.holders.allocation_state import AdmittedPod, AllocationState, KubeletSnapshot, Listing
from nvdp.support.sockets import is_listening
from nvdp.support.workers import Clock, Workers

_CALL_SECONDS = 2.0
_IDLE_POLL_SECONDS = 4.0  # metrics are at most 5 s behind
_FAST_POLL_SECONDS = 0.3
_SHORTEST_POLL_SECONDS = 0.025  # all clients of PodResources share 100 calls a second


class KubeletReader:
    def __init__(self, paths: KubeletPaths, clock: Clock = time.monotonic) -> None:
        self.own_names: Callable[[], frozenset[str]] = frozenset  # set once nvdp serves any
        self._paths = paths
        self._clock = clock
        self._connection: tuple[grpc.Channel, PodResourcesListerStub] | None = None

    def read(self, before: KubeletSnapshot | None = None) -> KubeletSnapshot:
        return self.read_holders(before)._replace(others=self._other_plugins())

    def read_holders(self, before: KubeletSnapshot | None = None) -> KubeletSnapshot:
        kubelet_run = self._paths.kubelet_run()
        listing = None
        blind_spot = ""
        try:
            listing = _listing(self._lister().List(api.ListPodResourcesRequest(), timeout=_CALL_SECONDS))
        except grpc.RpcError as error:
            self.close()  # a fresh channel has no backoff to sit out
            socket = self._paths.pod_resources
            blind_spot = f"PodResources does not answer ({error.code().name})"
            if not os.path.exists(socket):
                blind_spot = f"nvdp cannot see pods end: mount the kubelet's pod-resources at {socket.parent}"
        if kubelet_run and self._paths.socket_identity() != kubelet_run:
            return self.read_holders(before)  # a new kubelet's empty listing must not pass for the old one's
        recorded = checkpoint.read(self._paths.checkpoint, before.checkpoint if before else None)
        return KubeletSnapshot(self._clock(), kubelet_run, recorded, listing, blind_spot)

    def close(self) -> None:
        if self._connection:
            channel, _ = self._connection
            channel.close()
            self._connection = None

    def _other_plugins(self) -> OtherPlugins:
        # Opening another plugin's stream could upset it, so the kubelet is asked what that one serves.
        sockets = sorted(
            path.name
            for path in self._paths.folder.glob("*.sock")
            if path != self._paths.socket and not path.match(OWN_SOCKETS) and is_listening(path)
        )
        if not sockets:
            return OtherPlugins()
        own_before = self.own_names()
        advertised: dict[str, set[str]] = defaultdict(set)
        try:
            request = api.AllocatableResourcesRequest()
            for devices in self._lister().GetAllocatableResources(request, timeout=_CALL_SECONDS).devices:
                advertised[devices.resource_name].update(devices.device_ids)
        except grpc.RpcError:
            self.close()
        own = own_before | self.own_names()
        foreign = {name: frozenset(device_ids) for name, device_ids in advertised.items() if name not in own}
        return OtherPlugins(tuple(sockets), foreign)

    def _lister(self) -> PodResourcesListerStub:
        if self._connection is None:
            channel = transport.dial(self._paths.pod_resources)
            self._connection = channel, PodResourcesListerStub(channel)
        _, lister = self._connection
        return lister


def _listing(response: api.ListPodResourcesResponse) -> Listing:
    pods = [(f"{pod.namespace}/{pod.name}", pod) for pod in response.pod_resources]
    claims = {
        Claim(devices.resource_name, device_id, name, container.name, listed=True)
        for name, pod in pods
        for container in pod.containers
        for devices in container.devices
        for device_id in devices.device_ids
    }
    return Listing(frozenset(name for name, _ in pods), tuple(sorted(claims)))


class KubeletWatcher:
    def __init__(
        self,
        read: Callable[[KubeletSnapshot | None], KubeletSnapshot],
        workers: Workers,
        stored: Mapping[str, AdmittedPod],
        live_pods: Callable[[], Mapping[str, str] | None],
    ) -> None:
        self.state: AllocationState | None = None  # None until the kubelet has been read once
        self._read = read
        self._workers = workers
        self._stored = stored
        self._live_pods = live_pods
        self._lock = threading.Lock()
        self._polls_fast = False
        self._held_until = -inf
        self._job = workers.side_job("kubelet-watcher", self._step)

    def poll_now(self) -> None:
        self._job.wake()

    def poll_fast(self, fast: bool) -> None:
        """Nothing announces the end of a pod, so poll fast while something waits for one."""
        was_fast, self._polls_fast = self._polls_fast, fast
        if fast and not was_fast:
            self.poll_now()

    def hold_off(self, seconds: float) -> None:
        """Begin no poll for that long."""
        self._held_until = self._workers.clock() + seconds

    def read_now(self) -> KubeletSnapshot:
        """Read on the caller's thread."""
        with self._lock:
            before = self.state
            snapshot = self._read(before.snapshot if before else None)
            state = self.state = allocation_state.observe(before, snapshot, self._stored, self._live_pods())
        if before is None or self._polls_fast or allocation_state.is_news(before, state):
            self._workers.wake("a reading of the kubelet")
        return snapshot

    def stop(self) -> None:
        self._job.stop()

    def _step(self, now: float) -> float:
        allowed_at = (
            max(self.state.snapshot.at + _SHORTEST_POLL_SECONDS, self._held_until) if self.state else now
        )
        if now < allowed_at:
            return allowed_at
        return self.read_now().at + (_FAST_POLL_SECONDS if self._polls_fast else _IDLE_POLL_SECONDS)
