"""This module counts the devices of each alias's model that a namespace's pods have, whatever they asked for.

A quota charges a pod to the names that it asks for, and one that asks for the base alone is charged to no
model. The API server says only which node a pod is on, so on a node with two models the count can be a range.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nvdp.fleet.census.partial_aliases import PartialAlias
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.kube.objects import Pod
from nvdp.model import EMPTY
from nvdp.support.reasons import Reason, ReasonType

_MOST_NODES = 3

MODEL_HELD_UNKNOWN = ReasonType(
    "ModelHeldUnknown",
    "cannot tell the model of {count} of {base} that {namespace} holds on {nodes}: {cause}",
    "The API server does not say which of a node's GPUs a pod has. `nvdp status` on that node does.",
)


class Stock(NamedTuple):
    """What one node has behind one base."""

    unit: str = "devices"
    capacity: int = 0
    kinds: frozenset[str] = frozenset()  # its products, with the profile of a slice; empty if nothing says
    whole: frozenset[str] = frozenset()  # the aliases that it offers for all of these devices
    partial: Mapping[str, PartialAlias] = EMPTY  # those that it offers for some; they share no device
    unoffered: frozenset[str] = frozenset()  # those that fit only some, and that it does not offer


@dataclass(slots=True)
class Holding:
    by_unit: Counter[str] = field(default_factory=Counter)
    named: int = 0  # those of them that pods have asked for by this alias
    unnamed: int = 0  # those that pods hold without having asked for any alias of their node
    possible: int = 0  # further devices that may be of this model


class Holdings:
    def __init__(self, stocks: Mapping[str, Mapping[str, Stock]], names: ResourceNames) -> None:
        """`stocks` are by node, and then by base."""
        self._stocks = stocks
        self._carriers: dict[str, set[str]] = defaultdict(set)  # the kinds known to carry each alias
        self._aliases: dict[str, set[str]] = defaultdict(set)  # by base
        for by_base in stocks.values():
            for base, stock in by_base.items():
                self._aliases[base] |= stock.whole | stock.partial.keys() | stock.unoffered
                for alias in stock.whole:
                    self._carriers[alias] |= stock.kinds
        self._names = names
        self._held: dict[str, dict[str, Holding]] = defaultdict(lambda: defaultdict(Holding))
        self._doubts: dict[tuple[str, str, bool], Counter[str]] = defaultdict(Counter)  # devices by node
        # By node and base, and then by namespace: the devices that pods hold there without a partial alias.
        self._plain: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
        self._by_class: Counter[tuple[str, str, str]] = Counter()  # those of them asked for by a wider alias
        self._counted: Counter[tuple[str, str, str]] = Counter()  # by namespace, node and base
        self._unsettled: set[str] = set()  # the nodes on which a pod is still getting or returning its GPUs

    def add(self, pod: Pod, requests: Mapping[str, int]) -> None:
        namespace, node = pod.metadata.namespace, pod.spec.node_name or ""
        if requests and (pod.status.phase != "Running" or pod.metadata.deletion_timestamp):
            self._unsettled.add(node)
        for base, count in requests.items():
            stock = self._stocks.get(node, {}).get(base, Stock())
            self._counted[namespace, node, base] += count
            asked = {name for name in requests if self._names.base_of(name) == base}
            is_unnamed = asked.isdisjoint({*stock.whole, *stock.partial, *stock.unoffered})
            shares = {
                alias: self._share(alias, count, stock, requests)
                for alias in self._aliases.get(base, set()) | asked
            }
            self._record(namespace, node, base, count, shares, by_alias=0 if is_unnamed else count)
            for alias in () if is_unnamed else asked:
                self._held[namespace][alias].named += min(shares[alias][0], requests[alias])
            if stock.partial:
                plain = max(count - sum(requests.get(alias, 0) for alias in stock.partial), 0)
                self._plain[node, base][namespace] += plain
                self._by_class[namespace, node, base] += 0 if asked.isdisjoint(stock.whole) else plain

    def _share(self, alias: str, count: int, stock: Stock, requests: Mapping[str, int]) -> tuple[int, int]:
        """How many of a pod's devices are of this alias's model, and how many more may be."""
        carriers = self._carriers.get(alias, set())
        named = min(requests.get(alias, 0), count)
        if alias in stock.partial:
            return named, 0  # its other devices are left to `settle`
        if alias in stock.whole or (stock.kinds and stock.kinds <= carriers):
            return count, 0
        if alias in stock.unoffered or stock.kinds & carriers or not (stock.kinds or stock.whole):
            return named, count - named
        return 0, 0

    def settle(self, *, has_all_pods: bool) -> None:
        """Shares out the devices of partial aliases that pods have taken without asking for them."""
        for (node, base), by_namespace in self._plain.items():
            stock = self._stocks[node][base]
            aliases = stock.partial.values()
            taken = sum(alias.taken for alias in aliases)
            without_alias = stock.capacity - sum(alias.capacity for alias in aliases)
            total = by_namespace.total()
            is_known = (
                has_all_pods
                and node not in self._unsettled
                and all(alias.is_exact for alias in aliases)
                and taken <= total <= taken + without_alias
            )
            for namespace, count in by_namespace.items():
                shares = {}
                for name, alias in stock.partial.items():
                    least = max(alias.taken - (total - count), 0) if is_known else 0
                    most = min(count, alias.taken if is_known else alias.capacity)
                    shares[name] = least, most - least
                self._record(
                    namespace, node, base, count, shares, by_alias=self._by_class[namespace, node, base]
                )

    def _record(
        self,
        namespace: str,
        node: str,
        base: str,
        count: int,
        shares: Mapping[str, tuple[int, int]],
        *,
        by_alias: int,
    ) -> None:
        """The pods asked for `by_alias` of these `count` devices by some alias."""
        stock = self._stocks.get(node, {}).get(base, Stock())
        for alias, (certain, possible) in shares.items():
            if certain:
                holding = self._held[namespace][alias]
                holding.by_unit[stock.unit] += certain
                holding.unnamed += max(certain - by_alias, 0)
            if possible:
                self._held[namespace][alias].possible += possible
        if any(possible for _, possible in shares.values()):
            doubts = self._doubts[namespace, base, bool(stock.partial or stock.kinds)]
            doubts[node] = min(doubts[node] + count, self._counted[namespace, node, base])

    def of(self, namespace: str) -> Mapping[str, Holding]:
        return self._held.get(namespace, {})

    def doubts(self, namespaces: Collection[str]) -> list[Reason]:
        return [
            MODEL_HELD_UNKNOWN(
                namespace=namespace,
                base=base,
                count=nodes.total(),
                nodes=sorted(nodes)[:_MOST_NODES] + ["others"] * (len(nodes) > _MOST_NODES),
                cause="there are several models there" if is_mixed else "nothing that was read gives it",
            )
            for (namespace, base, is_mixed), nodes in sorted(self._doubts.items())
            if namespace in namespaces
        ]
