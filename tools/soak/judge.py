"""This module decides from a series of observations whether a promise was broken. It does no I/O."""

from collections import Counter
from collections.abc import Mapping
from itertools import combinations
from math import inf
from typing import NamedTuple

from tests.support.gpu_node import Card
from tools.soak.release import ALIAS_OF_CARD, CARDS_OF_ALIAS, TEAM, TEAM_LIMITS
from tools.soak.timeline import clock

MOST_SECONDS_ON_DEAD_GPU = 60
# A mended GPU is held down for up to 40 s here, and a hung one must first be tried again.
RECOVERY_SECONDS = 60
MOST_SECONDS_BESIDE_FREE_CARD = 30
_QUOTA_LAG_SECONDS = 2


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
    owner: str | None = None
    has_budget: bool = False
    is_leaving: bool = False
    is_evicted: bool = False
    node: str | None = None
    created_at: float = 0
    is_rejected: bool = False  # by its kubelet
    is_over: bool = False  # it has ended or is gone, so the scheduler no longer counts it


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
    node_pid: int = 0  # as its node, and so the driver, numbers it

    @property
    def mib(self):
        """What the stand-in driver is told that it uses."""
        return 100 + self.pid % 400 if self.uses_cuda else 0


class Observation(NamedTuple):
    at: float
    gpus: Mapping[Slot, SeenGpu]
    holders: list[Holder]
    pods: Mapping[str, SeenPod]  # by name; those that are gone stay
    bookings: Mapping[str, Slot] = {}  # by pod, from the kubelets' checkpoints
    outages: frozenset[str] = frozenset()  # the nodes on which nvdp cannot act
    has_controller: bool = True
    allocatable: Mapping[str, Mapping[str, int]] = {}  # of the nodes that take pods


class Judge:
    def __init__(self):
        self._holders = set()
        self._slots = {}  # where each pod last was
        self._last_dead_at = {}
        self._hit_at = {}  # when each pod was first on a dead GPU
        self._left = set()
        self._waiting_since = {}  # by owner, since a second try replaces the pod
        self.stranded_since = {}  # by pod, for those that should be evicted
        self.deleted = Counter()  # by the rule that allowed it
        self.evicted = set()
        self.rebooked = set()
        self.containers_seen = 0
        self.pods_that_ran = set()
        self.findings = {}  # the first words on each matter
        # What the churn has done.
        self.forgotten = set()  # pods whose booking the kubelet has dropped, by force or with its checkpoint
        self.kubelet_killed_at = {}
        self.rebooting = set()
        self.drained_until = {}  # by slot or node
        self.deleted_by_soak = set()  # pods and owners
        self.quotas = [(-inf, TEAM_LIMITS)]  # each with the time at which kubectl had applied it

    def see(self, seen):
        self._slots |= dict(seen.bookings) | {holder.pod: holder.slot for holder in seen.holders}
        self._last_dead_at |= {slot: seen.at for slot, gpu in seen.gpus.items() if gpu.is_dead}
        of_cards = (self._ends, self._cards, self._overlaps, self._limits)
        for check in (*of_cards, self._evictions, self._deletions, self._dead_gpus, self._waits):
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
            pods = sorted(pod for pod in cards if cards[pod] == card)
            # A lower quota ends no pod, so the one that admitted the newest holds.
            if count > self._limit_at(max(seen.pods[pod].created_at for pod in pods), card):
                yield f"over the limit for {card.name}", ", ".join(pods)

    def _limit_at(self, at, card):
        ends = [since + _QUOTA_LAG_SECONDS for since, _ in self.quotas[1:]] + [inf]
        in_force = zip(self.quotas, ends, strict=True)
        return max(
            limits.get(card, 0)
            for (since, limits), end in in_force
            if since - _QUOTA_LAG_SECONDS <= at <= end
        )

    def _evictions(self, seen):
        for name in [name for name, pod in seen.pods.items() if pod.is_evicted and name not in self.evicted]:
            self.evicted.add(name)
            slot = self._slots.get(name)
            was_dead = seen.at - self._last_dead_at.get(slot, -inf) < RECOVERY_SECONDS
            drains = (self.drained_until.get(place, -inf) for place in (slot, seen.pods[name].node))
            if not was_dead and seen.at > max(drains):
                yield "evicted from a healthy GPU", (name, slot)

    def _deletions(self, seen):
        for pod in [pod for name, pod in seen.pods.items() if pod.is_leaving and name not in self._left]:
            self._left.add(pod.name)
            if pod.is_evicted or self.deleted_by_soak & {pod.name, pod.owner}:
                continue
            if pod.owner and pod.is_rejected:
                self.deleted["rejected"] += 1
            elif pod.owner and pod.namespace == TEAM and not pod.node:
                self.deleted["second try"] += 1
            else:
                yield "deleted by no rule", pod

    def _waits(self, seen):
        counted = [pod for pod in seen.pods.values() if not pod.is_over]
        held = Counter((pod.node, name) for pod in counted for name in pod.names)
        charged = Counter(name for pod in counted if pod.namespace == TEAM for name in pod.names)
        limits = {ALIAS_OF_CARD[card]: limit for card, limit in self.quotas[-1][1].items()}

        def could_have(pod, alias):
            has_room = charged[alias] - (alias in pod.names) < limits[alias]
            return (has_room and charged["gpu"] <= sum(limits.values())) and any(
                all(counts.get(name, 0) > held[node, name] for name in ("gpu", alias))
                for node, counts in seen.allocatable.items()
            )

        movable = (pod for pod in counted if pod.namespace == TEAM and pod.owner and not pod.node)
        waiting = {
            (pod.owner, alias)
            for pod in movable
            for alias in limits
            if seen.has_controller and could_have(pod, alias)
        }
        self._waiting_since = {key: self._waiting_since.get(key, seen.at) for key in waiting}
        for key, since in self._waiting_since.items():
            if seen.at - since > MOST_SECONDS_BESIDE_FREE_CARD:
                yield "waited beside a free card", key

    def _dead_gpus(self, seen):
        def is_suspect(pod):
            """The third in a row is not moved."""
            earlier = (name for name, at in self._hit_at.items() if at <= pod.created_at)
            return sum(seen.pods[name].owner == pod.owner for name in earlier) >= 2

        def should_go(holder):
            pod = seen.pods[holder.pod]
            can_go = pod.owner and not pod.has_budget and holder.slot.node not in seen.outages
            return seen.gpus[holder.slot].is_dead and can_go and not (pod.is_leaving or is_suspect(pod))

        for name, slot in dict(seen.bookings).items() | {(each.pod, each.slot) for each in seen.holders}:
            if seen.gpus[slot].is_dead and name in seen.pods:
                self._hit_at.setdefault(name, seen.at)
        lately = [slot for slot, at in self._last_dead_at.items() if seen.at - at < RECOVERY_SECONDS]
        may_brake = len({slot.node for slot in lately}) > 1 and 3 * len(lately) > len(seen.gpus)
        stranded = list(filter(should_go, seen.holders)) if seen.has_controller and not may_brake else []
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
