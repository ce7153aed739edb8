"""This module knows which nodes could run a pod, and how many such pods they have room for now.

It is kept up to date one node or pod at a time, so that a question costs little in a fleet of any size.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from nvdp.fleet.choice import model_names
from nvdp.kube import scheduling
from nvdp.kube.node_index import NodeIndex, taints_of
from nvdp.kube.objects import ApiNode, NodeSelector, Pod, PodSpec
from nvdp.model import EMPTY
from nvdp.support.reasons import Reason, ReasonType

MODEL_OUT_OF_REACH = ReasonType(
    "ModelOutOfReach",
    "no node with {name} {lack}",
    "No node with that model could ever run the pod. Change the pod, or have a model that fits added to the "
    "quota or to the annotation `nvdp.local/models`.",
)

Size = tuple[tuple[str, int], ...]  # each resource, in thousandths


class Demand(NamedTuple):
    """What one pod takes: of its node, or else of whichever node it is about to get."""

    node: str | None
    size: Size
    is_queued: bool = False  # the scheduler has turned it down, so it takes nothing from another pod

    @classmethod
    def of(cls, pod: Pod) -> "Demand | None":
        spec = pod.spec
        if pod.has_ended or spec.scheduling_gates or (not spec.node_name and pod.metadata.deletion_timestamp):
            return None
        node = spec.node_name or pod.status.nominated_node_name or None
        is_queued = not node and bool(pod.status.condition("PodScheduled", "False"))
        return cls(node, tuple(spec.size().items()), is_queued)


class Room(NamedTuple):
    """For pods of one shape and model. No count goes past the number of pods that was asked about."""

    nodes: set[str]  # those that are free, or else those that could ever run one
    ever: int
    now: int
    now_if_first: int  # if the pods that are not bound yet go elsewhere


@dataclass(frozen=True)
class _Offer:
    name: str
    base: str

    def __call__(self, node: ApiNode) -> tuple[int, bool]:
        """How many the node has, and whether those are only some of its cards."""
        capacity = node.status.capacity
        count = int(capacity.get(self.name, 0))
        return count, 0 < count < capacity.get(self.base, 0)


class Supply:
    def __init__(self, nodes: Iterable[ApiNode] = (), pods: Iterable[Pod] = ()) -> None:
        self.index = NodeIndex()
        self._most: dict[str, dict[str, int]] = {}  # by node, with every GPU healthy
        self._left: dict[str, Counter[str]] = defaultdict(Counter)  # by node: allocatable, less its pods
        self._with_free: dict[str, set[str]] = defaultdict(set)  # by extended resource
        self._listed: Counter[str] = Counter()  # how much of each resource the nodes have
        self._unbound: Counter[str] = Counter()
        self._queued: Counter[str] = Counter()
        for node in nodes:
            self.put_node(node)
        for pod in pods:
            if demand := Demand.of(pod):
                self.take(demand)

    def put_node(self, node: ApiNode) -> None:
        self.remove_node(node.name)
        status = node.status
        self.index.put(node)
        devices = {name: count for name, count in status.capacity.items() if "/" in name}
        most = {name: amount.milli for name, amount in (status.allocatable | devices).items() if amount.milli}
        self._most[node.name] = most
        self._listed.update(most)
        self._add(node.name, ((name, amount.milli) for name, amount in status.allocatable.items()), 1)

    def remove_node(self, name: str) -> None:
        if node := self.index.nodes.get(name):
            self.index.remove(name)
            self._listed.subtract(self._most.pop(name))
            self._add(name, ((each, amount.milli) for each, amount in node.status.allocatable.items()), -1)

    def take(self, demand: Demand, times: int = 1) -> None:
        """A negative number gives it back."""
        if demand.node:
            self._add(demand.node, demand.size, -times)
        else:
            total = self._queued if demand.is_queued else self._unbound
            total.update({name: amount * times for name, amount in demand.size if "/" in name})

    def offers(self, name: str) -> bool:
        return self._listed[name] > 0

    def queue(self, name: str) -> float:
        """The cards of a model that pods wait for, for each one that the fleet has."""
        return (self._queued[name] + self._unbound[name]) / self._listed[name]

    def has_taint(self, key: str) -> bool:
        return any(taint.key == key for taints in self.index.grouped(taints_of) for taint in taints)

    def room(
        self, spec: PodSpec, name: str, base: str, pods: int = 1, volumes: Mapping[str, NodeSelector] = EMPTY
    ) -> Room | Reason:
        """`spec` asks for the model `name`, which some node offers. `volumes` are by the claim's name."""
        # A device that no node has may be another scheduler's, and then says nothing about a model.
        size = [(each, amount) for each, amount in spec.size().items() if self._listed[each] > 0]
        cards = dict(size)[name]
        nodes = self._allowed(spec, name, base, cards, volumes)
        if isinstance(nodes, str):
            return MODEL_OUT_OF_REACH(name=name, lack=nodes)
        ever = _count(_fits(nodes, self._most, size), pods)
        if not ever:
            return MODEL_OUT_OF_REACH(name=name, lack=self._lack(nodes, size))

        free = nodes & self._with_free[name]
        for taints, tainted in self.index.grouped(taints_of).items():
            if any(scheduling.keeps_off(taint, spec) for taint in taints):
                free -= tainted & free
        ahead = -(-self._unbound[name] // cards)
        count = _count(_fits(free, self._left, size), pods + ahead)
        return Room(free if count else nodes, ever, max(count - ahead, 0), min(count, pods))

    def preference(self, spec: PodSpec, nodes: set[str]) -> int:
        """The weight of the pod's preferred node affinity that these nodes meet."""
        terms = spec.affinity.node_affinity.preferred
        return sum(
            term.weight for term in terms if not nodes.isdisjoint(self.index.matching(term.preference))
        )

    def _allowed(
        self, spec: PodSpec, name: str, base: str, cards: int, volumes: Mapping[str, NodeSelector]
    ) -> set[str] | str:
        """The nodes with enough of the model that the pod may use, or what they all lack."""
        offers = self.index.grouped(_Offer(name, base))
        large = {offer: nodes for offer, nodes in offers.items() if offer[0] * 1000 >= cards}
        if not large:
            return f"has {cards // 1000} of them; the most is {max(offers)[0]}"
        # A node with two models has the labels of one, so there only the alias's name can tell.
        fits_name = model_names.allows(spec, name)
        nodes = set().union(
            *(nodes for (_, is_partial), nodes in large.items() if fits_name or not is_partial)
        )
        nodes &= self.index.candidates(spec)
        if not nodes:
            return f"meets its node selector and affinity ({scheduling.describe_selector(spec)})"
        for claim in spec.claim_names:
            if claim in volumes and not (nodes := nodes & self.index.selected_by(volumes[claim])):
                return f"can mount its volume {claim}"
        met = set()
        for taints, tainted in self.index.grouped(taints_of).items():
            lasting = [
                each
                for each in taints
                if scheduling.keeps_off(each, spec) and not scheduling.is_passing(each)
            ]
            if lasting and not nodes.isdisjoint(tainted):
                met.add(str(lasting[0]))
                nodes -= tainted
        return nodes or f"is without a taint that it does not tolerate ({', '.join(sorted(met)[:3])})"

    def _lack(self, nodes: set[str], size: list[tuple[str, int]]) -> str:
        short = [
            name for name, amount in size if all(self._most[node].get(name, 0) < amount for node in nodes)
        ]
        return f"has as much {' and '.join(short) or 'of everything'} as it asks for"

    def _add(self, node: str, amounts: Iterable[tuple[str, int]], times: int) -> None:
        left = self._left[node]
        for name, amount in amounts:
            left[name] += amount * times
            if "/" in name:
                (self._with_free[name].add if left[name] > 0 else self._with_free[name].discard)(node)
        if node not in self._most and not any(left.values()):
            del self._left[node]


def _fits(
    nodes: Iterable[str], amounts: Mapping[str, Mapping[str, int]], size: list[tuple[str, int]]
) -> Iterator[int]:
    """How many pods each node holds, for those that hold any."""
    for node in nodes:
        has = amounts[node]
        for name, amount in size:
            if has.get(name, 0) < amount:
                break
        else:
            yield min([has[name] // amount for name, amount in size])


def _count(numbers: Iterable[int], enough: int) -> int:
    total = 0
    for number in numbers:
        total += number
        if total >= enough:
            return enough
    return total
