"""This module decides from a series of observations whether a promise was broken. It does no I/O."""

from collections import Counter
from collections.abc import Mapping
from itertools import combinations
from math import inf
from typing import NamedTuple

from tests.support.gpu_node import Card
from tools.soak.release import CARDS_OF_ALIAS, TEAM, TEAM_LIMITS
from tools.soak.timeline import clock

MOST_SECONDS_ON_DEAD_GPU = 60
# A mended GPU is held down for up to 40 s here, and a hung one must first be tried again.
RECOVERY_SECONDS = 60


class Slot(NamedTuple):
    node: str
    index: int


class SeenGpu(NamedTuple):
    card: Card
    uuids: list[str]  # of what can run work on it
    is_dead: bool = False


class SeenPod(NamedTuple):
    name: str
    namespace: str = "default"
    names: frozenset[str] = frozenset()  # the resources that it asks for, after admission
    has_controller: bool = False
    has_budget: bool = False
    is_leaving: bool = False
    is_evicted: bool = False


class Holder(NamedTuple):
    """A running container."""

    pod: str
    slot: Slot
    uuid: str  # as the container was told
    resource: str = "gpu"
    device_id: str | None = None  # as the kubelet booked it; None if its checkpoint does not say
    pid: int = 0
    uses_cuda: bool = False
    has_mps: bool = False
    seen_at: float = 0
    ends_at: float = inf


class Observation(NamedTuple):
    at: float
    gpus: Mapping[Slot, SeenGpu]
    holders: list[Holder]
    pods: Mapping[str, SeenPod]  # by name; those that are gone stay
    bookings: Mapping[str, Slot] = {}  # by pod, from the kubelets' checkpoints
    outages: frozenset[str] = frozenset()  # the nodes on which nvdp cannot act


class Judge:
    def __init__(self):
        self._holders = set()
        self._slots = {}  # where each pod last was
        self._last_dead_at = {}
        self.stranded_since = {}  # by pod, for those that should be evicted
        self.evicted = set()
        self.rebooked = set()
        self.containers_seen = 0
        self.pods_that_ran = set()
        self.findings = {}  # the first words on each matter
        # What the churn has done.
        self.forgotten = set()  # pods whose booking the kubelet has dropped, by force or with its checkpoint
        self.kubelet_killed_at = {}
        self.rebooting = set()
        self.drained_until = {}

    def see(self, seen):
        self._slots |= dict(seen.bookings) | {holder.pod: holder.slot for holder in seen.holders}
        self._last_dead_at |= {slot: seen.at for slot, gpu in seen.gpus.items() if gpu.is_dead}
        checks = (self._ends, self._cards, self._overlaps, self._limits, self._evictions, self._dead_gpus)
        for check in checks:
            for problem, subject in check(seen):
                self.findings.setdefault((problem, subject), f"{problem} at {clock(seen.at)}: {subject}")
        self.containers_seen += len(set(seen.holders) - self._holders)
        self.pods_that_ran |= {holder.pod for holder in seen.holders}
        self._holders = set(seen.holders)

    def _ends(self, seen):
        for holder in self._holders - set(seen.holders):
            node = holder.slot.node
            # The runtime gives up a container if the kubelet is killed while it starts.
            was_cut_off = abs(holder.seen_at - self.kubelet_killed_at.get(node, -inf)) < 1
            was_ended = seen.pods[holder.pod].is_leaving or holder.pod in self.forgotten
            if not (was_cut_off or was_ended or node in self.rebooting) and seen.at < holder.ends_at - 3:
                yield "ended early", holder

    def _cards(self, seen):
        for holder in seen.holders:
            gpu = seen.gpus[holder.slot]
            if holder.uuid not in gpu.uuids:
                yield "repartitioned under a container", holder
            for alias in seen.pods[holder.pod].names & CARDS_OF_ALIAS.keys():
                if gpu.card not in CARDS_OF_ALIAS[alias]:
                    yield f"on a card that lacks {alias}", holder

    def _overlaps(self, seen):
        for first, second in combinations(sorted(seen.holders, key=lambda holder: holder.pod), 2):
            if first.uuid != second.uuid or first.pod == second.pod or _are_replicas(first, second):
                continue
            # A kubelet that has forgotten a booking gives out the same device again, with any plugin.
            if first.resource == second.resource and self.forgotten & {first.pod, second.pod}:
                self.rebooked.add((first.pod, second.pod))
            else:
                yield "booked twice", (first, second)

    def _limits(self, seen):
        """A quota stops counting a deleted pod when its grace period ends, even if it still runs."""
        cards = {
            holder.pod: seen.gpus[holder.slot].card
            for holder in seen.holders
            if seen.pods[holder.pod].namespace == TEAM and not seen.pods[holder.pod].is_leaving
        }
        for card, count in Counter(cards.values()).items():
            if count > TEAM_LIMITS.get(card, 0):
                pods = sorted(pod for pod in cards if cards[pod] == card)
                yield f"over the limit for {card.name}", ", ".join(pods)

    def _evictions(self, seen):
        for name in [name for name, pod in seen.pods.items() if pod.is_evicted and name not in self.evicted]:
            self.evicted.add(name)
            slot = self._slots.get(name)
            was_dead = seen.at - self._last_dead_at.get(slot, -inf) < RECOVERY_SECONDS
            if not was_dead and seen.at > self.drained_until.get(slot, -inf):
                yield "evicted from a healthy GPU", (name, slot)

    def _dead_gpus(self, seen):
        def should_go(holder):
            pod = seen.pods[holder.pod]
            can_go = pod.has_controller and not pod.has_budget and holder.slot.node not in seen.outages
            return seen.gpus[holder.slot].is_dead and can_go and not pod.is_leaving

        stranded = list(filter(should_go, seen.holders))
        self.stranded_since = {
            holder.pod: self.stranded_since.get(holder.pod, seen.at) for holder in stranded
        }
        for holder in stranded:
            if seen.at - self.stranded_since[holder.pod] > MOST_SECONDS_ON_DEAD_GPU:
                yield "still on a dead GPU", holder


def _are_replicas(first, second):
    ids = [holder.device_id for holder in (first, second) if holder.device_id]
    are_distinct_replicas = len(set(ids)) == len(ids) and all("::" in device_id for device_id in ids)
    return first.resource == second.resource and are_distinct_replicas
