"""This module counts a cluster's GPUs by resource, model, node and namespace.

A resource's count may mean cards, replicas, slices or an alias's tokens, so cards are counted apart from
the names that they stand behind. Pods leave only sums behind, so memory does not grow with them.
"""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterable
from contextlib import suppress
from dataclasses import dataclass

from msgspec import UNSET, UnsetType

from nvdp.config.name_table import SHARED
from nvdp.config.names import product_name
from nvdp.fleet.census import node_gpus, partial_aliases
from nvdp.fleet.census.node_gpus import DeviceGroup
from nvdp.fleet.census.quotas import Quotas
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.usage.document import (
    ModelResourceUse,
    ModelUse,
    NamespaceShare,
    NodeResourceUse,
    NodeUse,
    ResourceUse,
    ScopedShare,
    UnitUse,
)
from nvdp.fleet.usage.holdings import Holding, Holdings, Stock
from nvdp.kube import annotation
from nvdp.kube.objects import ApiNode, Pod
from nvdp.kube.published import NodeStatus

_UNKNOWN_MODEL = "unknown"
_SEVERAL_MODELS = "mixed"


@dataclass(slots=True)
class _Supply:
    """One resource on one node."""

    model: str
    unit: str  # cards, replicas, slices, channels, or else devices; an alias has its base's
    capacity: int
    healthy: int
    taken: int = 0  # of a partial alias: those of the healthy that pods hold without it
    requested: int = 0


@dataclass(slots=True)
class _NodeUsage:
    takes_pods: bool
    cards: dict[str, int | None]  # by model; None where nothing says
    supplies: dict[str, _Supply]
    stocks: dict[str, Stock]  # by real name


class Usage:
    def __init__(
        self, nodes: Iterable[ApiNode], names: ResourceNames, counted: Collection[str] | None = None
    ) -> None:
        """Pods on nodes other than the `counted` count only towards their namespace."""
        self._names = names
        self._all_nodes = counted is None
        known = {node.name: _node_usage(node, names) for node in nodes}
        self._knows_nodes = bool(known)
        self._nodes = {name: node for name, node in known.items() if counted is None or name in counted}
        self.holdings = Holdings({name: node.stocks for name, node in known.items()}, names)
        self._requested: Counter[str] = Counter()
        self._pending: Counter[str] = Counter()
        self._used: dict[str, Counter[str]] = defaultdict(Counter)  # by namespace

    def add_pods(self, pods: Iterable[Pod], *, has_all_pods: bool = True) -> None:
        """Called once. Without `has_all_pods`, they are those of one namespace."""
        for pod in pods:
            if not pod.has_ended:
                self._add_pod(pod)
        self.holdings.settle(has_all_pods=has_all_pods)

    def _add_pod(self, pod: Pod) -> None:
        node = self._nodes.get(pod.spec.node_name or "")
        requests = {name: count for name, count in pod.spec.requests().items() if self._names.is_gpu(name)}
        if pod.spec.node_name and self._knows_nodes:
            self.holdings.add(pod, requests)
        for name, count in requests.items():
            self._used[pod.metadata.namespace][name] += count
            if not pod.spec.node_name:
                self._pending[name] += count
            elif node or self._all_nodes:
                self._requested[name] += count
            if node and name in node.supplies:
                node.supplies[name].requested += count

    def by_resource(self) -> dict[str, ResourceUse]:
        by_unit: dict[str, dict[str, Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
        for node in self._nodes.values():
            for name, supply in node.supplies.items():
                by_unit[name][supply.unit].update(self._counts(node, name), nodes=1)
        resources = {}
        for name in sorted({*by_unit, *self._requested, *self._pending}):
            total = sum(by_unit[name].values(), Counter[str]())
            apart = {unit: UnitUse(**counts) for unit, counts in sorted(by_unit[name].items())}
            resources[name] = ResourceUse(
                nodes=total["nodes"],
                capacity=total["capacity"],
                healthy=total["healthy"],
                requested=self._requested[name],
                free=total["free"],
                pending=self._pending[name],
                alias_of=self._alias_of(name),
                by_unit=apart if len(apart) > 1 else UNSET,
            )
        return resources

    def units(self) -> dict[str, list[str]]:
        """What each resource's numbers count. That can differ from node to node."""
        units = defaultdict(set)
        for node in self._nodes.values():
            for name, supply in node.supplies.items():
                units[name].add(self._shown_unit(name, supply.unit))
        return {name: sorted(units[name]) for name in sorted(units)}

    def by_node(self) -> dict[str, NodeUse]:
        def use(node: _NodeUsage, name: str) -> NodeResourceUse:
            supply = node.supplies[name]
            counts = self._counts(node, name)
            unit = self._shown_unit(name, supply.unit)
            return NodeResourceUse(supply.model, unit, **counts, alias_of=self._alias_of(name))

        return {
            node_name: NodeUse(node.cards, node.takes_pods, {name: use(node, name) for name in node.supplies})
            for node_name, node in sorted(self._nodes.items())
            if node.supplies
        }

    def by_model(self) -> dict[str, ModelUse]:
        models: dict[str, ModelUse] = defaultdict(ModelUse)
        totals: dict[tuple[str, str, str], Counter[str]] = defaultdict(Counter)
        for node in self._nodes.values():
            for model, cards in node.cards.items():
                models[model].nodes += 1
                models[model].cards += cards or 0
                models[model].uncounted_nodes += cards is None
            for name, supply in node.supplies.items():
                totals[supply.model, name, supply.unit].update(self._counts(node, name))
        units = Counter((model, name) for model, name, _ in totals)
        for (model, name, unit), counts in sorted(totals.items()):
            base = self._alias_of(name)
            base_unit = unit if base and units[model, name] > 1 else UNSET
            models[model].resources.append(
                ModelResourceUse(
                    name, self._shown_unit(name, unit), **counts, alias_of=base, base_unit=base_unit
                )
            )
        return dict(sorted(models.items()))

    def by_namespace(
        self, quotas: Quotas, only: Iterable[str] | None = None
    ) -> dict[str, dict[str, NamespaceShare]]:
        own = defaultdict(set, {namespace: set(used) for namespace, used in self._used.items()})
        for quota in quotas:
            for name in quotas.gpu_limits(quota):
                own[quota.metadata.namespace].add(name)
        for namespace, listed in own.items():
            listed.update(
                name
                for name, holding in self.holdings.of(namespace).items()
                if holding.possible and self._alias_of(name)
            )
        offered = {name for node in self._nodes.values() for name in node.supplies}
        return {
            namespace: {
                name: self._share(namespace, name, quotas) for name in sorted(offered | own[namespace])
            }
            for namespace in sorted(own if only is None else only)
        }

    def _share(self, namespace: str, name: str, quotas: Quotas) -> NamespaceShare:
        used = self._used.get(namespace, Counter())
        # Each of an alias takes one of its base too, so the base's quota also bounds what is left.
        remainders = [
            max(limit - used[bound], 0)
            for bound in (name, self._names.base_of(name))
            if bound and (limit := quotas.limit(namespace, bound)) is not None
        ]
        scoped = [
            ScopedShare(
                name=quota.metadata.name,
                scope=quota.scope,
                quota=quota.limits[name],
                used=quota.used(name),
                left=max(quota.limits[name] - quota.used(name), 0),
            )
            for quota in quotas.of(namespace)
            if quota.scope and name in quota.limits
        ]
        share = NamespaceShare(
            quota=quotas.limit(namespace, name),
            used=used[name],
            left=min(remainders, default=None),
            alias_of=self._alias_of(name),
            scoped=scoped or UNSET,
            offered=UNSET if self._names.is_on_a_node(name) or not self._knows_nodes else False,
        )
        if share.alias_of and self._knows_nodes:
            holding = self.holdings.of(namespace).get(name, Holding())
            share.held = holding.by_unit.total()
            share.held_at_most = share.held + holding.possible if holding.possible else UNSET
            share.held_by_unit = dict(sorted(holding.by_unit.items())) if len(holding.by_unit) > 1 else UNSET
            # What a pod holds through another alias, such as gpu-large, is within that alias's limit.
            charged = holding.named + (0 if quotas.is_for_any_model(namespace, name) else holding.unnamed)
            if share.quota is not None and charged > share.quota:
                share.over_limit = True
        return share

    def _counts(self, node: _NodeUsage, name: str) -> dict[str, int]:
        supply = node.supplies[name]
        free = supply.healthy - supply.taken - supply.requested if node.takes_pods else 0
        # A pod that asks for the base alone takes a GPU and leaves the alias's token unused.
        if base := node.supplies.get(self._names.base_of(name) or ""):
            free = min(free, base.healthy - base.requested)
        return {
            "capacity": supply.capacity,
            "healthy": supply.healthy,
            "requested": supply.requested,
            "free": max(free, 0),
        }

    def _shown_unit(self, name: str, unit: str) -> str:
        return "alias" if self._names.base_of(name) else unit

    def _alias_of(self, name: str) -> str | UnsetType:
        return self._names.base_of(name) or UNSET


def _node_usage(node: ApiNode, names: ResourceNames) -> _NodeUsage:
    capacity = node_gpus.offered(node, names)
    status = annotation.read(node).current
    groups: dict[str, list[DeviceGroup]] = defaultdict(list)
    products: dict[str, int | None] = {}
    with suppress(node_gpus.UnknownHardware):
        labelled = node_gpus.read(node, names)
        for group in labelled.groups:
            groups[group.resource].append(group)
        products = labelled.cards()
    if status and status.models:
        products = dict(status.models)
    cards = {product_name(product): count for product, count in products.items()}
    if capacity and not cards:
        cards = {_UNKNOWN_MODEL: None}

    offered_in_part = partial_aliases.on(node, names)
    supplies = {}
    for name, count in capacity.items():
        real = names.base_of(name) or name
        behind = {group.product for group in groups[real]}
        taken = 0
        if name in offered_in_part:
            taken = offered_in_part[name].taken
            behind = partial_aliases.products(name, count, groups[real])
        models = set(map(product_name, behind)) or set(cards)
        supplies[name] = _Supply(
            model=models.pop() if len(models) == 1 else _SEVERAL_MODELS,
            unit=_unit(real, groups[real], status, node.metadata.labels),
            capacity=count,
            healthy=int(node.status.allocatable.get(name, 0)) + taken,
            taken=taken,
        )

    declined = {warning.alias for warning in status.warnings if warning.alias} if status else set()
    stocks = {}
    for name in filter(lambda name: not names.base_of(name), capacity):
        kinds = {f"{product_name(group.product)} {group.profile or ''}" for group in groups[name]}
        aliases = {alias for alias in capacity if names.base_of(alias) == name}
        partial = {alias: entry for alias, entry in offered_in_part.items() if entry.base == name}
        unoffered = {alias for alias in declined if len(kinds) > 1 and names.base_of(alias) in (name, None)}
        stocks[name] = Stock(
            unit=supplies[name].unit,
            capacity=capacity[name],
            kinds=frozenset(kinds),
            whole=frozenset(aliases - partial.keys()),
            partial=partial,
            unoffered=frozenset(unoffered),
        )
    return _NodeUsage(node.takes_pods, cards, supplies, stocks)


def _unit(name: str, groups: list[DeviceGroup], status: NodeStatus | None, labels: dict[str, str]) -> str:
    # Under sharing by memory a card may give one replica, beside others that give several.
    if labels.get(f"{name}.sharing-strategy", "none") != "none" or any(group.mps for group in groups):
        return "replicas"
    if groups:
        units = {
            "replicas" if group.replicas > 1 else "slices" if group.profile else "cards" for group in groups
        }
        return " and ".join(sorted(units))
    if node_gpus.is_channel(name, status):
        return "channels"
    if name.endswith(SHARED):
        return "replicas"
    if "/mig-" in name:
        return "slices"
    if status and (published := status.resources.get(name)):
        return "cards" if published.cards == published.capacity else "replicas or slices"
    return "devices"
