"""This module evicts the pods of a cordoned card for `nvdp drain`, and waits until they are gone.

It evicts only once the Node has the lower count, since the scheduler would otherwise send the replacements
straight back. The daemon says who holds the card, because no API object does.
"""

import time
from collections.abc import Callable

from nvdp.daemon.control_socket import Channel, Inspect, InspectReply, ask_for
from nvdp.features.remote.remote_client import NotTaken, read_node
from nvdp.kube.client.api import PODS, Api, ApiFailure
from nvdp.kube.objects import Pod
from nvdp.kube.removal import RETRY_SECONDS, has_lower_counts, is_static
from nvdp.kube.scheduling import SCHEDULER_SECONDS
from nvdp.support.errors import InputError, MachineError

_POLL_SECONDS = 1.0
_RESTART_SECONDS = 300.0  # an upgrade may have to pull an image


class GpuDrain:
    def __init__(
        self, daemon: Channel, api: Api, gpu: str, node: str | None, *, force: bool, deadline: float
    ) -> None:
        self._daemon = daemon
        self._api = api
        self._gpu = gpu
        self._force = force
        self._deadline = deadline
        self._card = ask_for(InspectReply, daemon, Inspect(gpu))
        self.name = ", ".join(self._card.gpus.values())
        node = node or self._card.node
        if node is None:
            raise InputError("the daemon does not know its Node, and so its pods; start it with --node-name")
        self._node = node
        self._evicted: set[str] = set()
        self._was_cordoned = False

    def pods(self) -> list[Pod]:
        """The live pods among the holders that the daemon last named."""
        return [
            pod
            for pod in self._api.list(PODS, node=self._node)
            if not pod.has_ended and not {pod.metadata.uid, pod.metadata.path}.isdisjoint(self._card.pods)
        ]

    def check_evictable(self, pods: list[Pod]) -> None:
        """As `kubectl drain` does, it evicts none unless it may evict all."""
        staying = [pod for pod in pods if not pod.metadata.deletion_timestamp]
        problems = [
            f"{pod.metadata.path} is a static pod; remove its manifest from the node"
            if is_static(pod)
            else f"no controller would replace {pod.metadata.path}; to evict it anyway, add --force"
            for pod in staying
            if is_static(pod) or not (pod.metadata.controller or self._force)
        ]
        if problems:
            raise InputError(*problems)

    def run(self) -> None:
        """A failure says how far the drain has come."""
        try:
            self._drain()
        except MachineError as error:
            evicted = ", ".join(sorted(self._evicted)) or "no pod"
            state = "stays cordoned" if self._card.is_cordoned or not self._was_cordoned else "is in service"
            raise MachineError(
                f"{error}; {self.name} {state}, and the drain has evicted {evicted}"
            ) from error

    def _drain(self) -> None:
        self._await(self._is_withdrawn, "the Node to have the lower count")
        self._was_cordoned = True
        time.sleep(SCHEDULER_SECONDS)
        # A pod that was being admitted as the cordon came is named only later, so ask until none is left.
        while self._inspect().is_cordoned:
            pods = self.pods()
            if not pods:
                print(f"{self.name} is drained.")
                return
            self.check_evictable(pods)
            self._evict(pods)
        raise MachineError("someone has lifted the cordon meanwhile")

    def _inspect(self) -> InspectReply:
        """It waits out a restart of the daemon, which a long drain may well meet."""
        give_up_at = None
        while True:
            try:
                self._card = ask_for(InspectReply, self._daemon, Inspect(self._gpu))
                return self._card
            except ApiFailure:
                raise
            except MachineError as error:
                why = error.why if isinstance(error, NotTaken) else str(error)
                if give_up_at is None:
                    give_up_at = time.monotonic() + _RESTART_SECONDS
                    print(f"Waiting for the daemon: {why}", flush=True)
                elif time.monotonic() >= give_up_at:
                    raise MachineError(f"the daemon has not come back: {why}") from error
            self._pause("the daemon")

    def _is_withdrawn(self) -> bool:
        card = self._inspect()
        return card.is_cordoned and has_lower_counts(
            read_node(self._api, self._node).status.allocatable, card.healthy, card.healthy
        )

    def _evict(self, pods: list[Pod]) -> None:
        """Returns when they are gone."""
        retry_at = {pod.metadata.uid: 0.0 for pod in pods}
        refusals: dict[str, str] = {}
        while pods:
            for pod in pods:
                uid, path = pod.metadata.uid, pod.metadata.path
                if pod.metadata.deletion_timestamp or time.monotonic() < retry_at[uid]:
                    continue
                refusal = self._api.evict(pod)
                retry_at[uid] = time.monotonic() + RETRY_SECONDS
                if refusal is None:
                    self._evicted.add(path)
                    print(f"{path} is evicted.", flush=True)
                elif refusal != refusals.get(uid):
                    refusals[uid] = refusal
                    print(f"{path} cannot be evicted yet, and is tried again: {refusal}", flush=True)
            self._pause(", ".join(pod.metadata.path for pod in pods) + " to go")
            pods = [pod for pod in self.pods() if pod.metadata.uid in retry_at]

    def _await(self, is_done: Callable[[], bool], what: str) -> None:
        while not is_done():
            self._pause(what)

    def _pause(self, awaited: str) -> None:
        if time.monotonic() >= self._deadline:
            raise MachineError(f"--timeout ended the wait for {awaited}")
        time.sleep(_POLL_SECONDS)
