"""This module counts the devices of each alias's model that a namespace's pods have, whatever they asked for.

A quota charges a pod to the names that it asks for, and one that asks for the base alone is charged to no
model. The API server says only which node a pod is on, so on a node with two models the count is a range.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from nvdp.fleet.resource_names import ResourceNames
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
    kinds: frozenset[str] = frozenset()  # its products, with the profile of a slice; empty if nothing says
    whole: frozenset[str] = frozenset()  # the aliases that it offers for all of these devices
    partial: frozenset[str] = frozenset()  # those that fit only some, whether or not it offers them


@dataclass(slots=True)
class Holding:
    by_unit: Counter[str] = field(default_factory=Counter)
    unnamed: int = 0  # those of them that pods hold without having asked for any alias of their node
    possible: int = 0  # further devices that may be of this model


class Holdings:
    def __init__(self, stocks: Mapping[str, Mapping[str, Stock]], names: ResourceNames) -> None:
        """`stocks` are by node, and then by base."""
        self._stocks = stocks
        self._carriers: dict[str, set[str]] = defaultdict(set)  # the kinds known to carry each alias
        self._aliases: dict[str, set[str]] = defaultdict(set)  # by base
        for by_base in stocks.values():
            for base, stock in by_base.items():
                self._aliases[base] |= stock.whole | stock.partial
                for alias in stock.whole:
                    self._carriers[alias] |= stock.kinds
        self._names = names
        self._held: dict[str, dict[str, Holding]] = defaultdict(lambda: defaultdict(Holding))
        self._doubts: dict[tuple[str, str, bool], Counter[str]] = defaultdict(Counter)  # devices by node

    def add(self, namespace: str, node: str, requests: Mapping[str, int]) -> None:
        for base, count in requests.items():
            stock = self._stocks.get(node, {}).get(base, Stock())
            asked = {name for name in requests if self._names.base_of(name) == base}
            is_in_doubt = False
            for alias in self._aliases.get(base, set()) | asked:
                certain, possible = self._share(alias, count, stock, asked, requests)
                if certain:
                    holding = self._held[namespace][alias]
                    holding.by_unit[stock.unit] += certain
                    holding.unnamed += 0 if asked & (stock.whole | stock.partial) else certain
                if possible:
                    self._held[namespace][alias].possible += possible
                    is_in_doubt = True
            if is_in_doubt:
                self._doubts[namespace, base, bool(stock.partial or stock.kinds)][node] += count

    def _share(
        self, alias: str, count: int, stock: Stock, asked: Collection[str], requests: Mapping[str, int]
    ) -> tuple[int, int]:
        """How many of a pod's devices are of this alias's model, and how many more may be."""
        carriers = self._carriers.get(alias, set())
        if alias in stock.whole or (stock.kinds and stock.kinds <= carriers):
            return count, 0
        if alias in stock.partial or stock.kinds & carriers or not (stock.kinds or stock.whole):
            certain = min(requests.get(alias, 0), count)
            # Aliases that each fit a part of a node's devices share none.
            accounted_for = sum(requests[name] for name in asked if name in stock.partial or name == alias)
            return certain, max(count - accounted_for, 0)
        return 0, 0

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
