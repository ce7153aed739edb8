"""This module works out a node's partial aliases, and how many of their devices other pods have taken.

The API server does not say which card a pod has. But nvdp withdraws one token for each device that a pod
holds without the alias, so the counts tell, once every other cause of a missing token is set aside.
"""

from collections import defaultdict
from collections.abc import Collection, Iterable
from itertools import combinations
from math import ceil
from typing import NamedTuple

from nvdp.config.names import model_name, product_name
from nvdp.fleet.census.node_gpus import DeviceGroup
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.kube import annotation
from nvdp.kube.objects import ApiNode
from nvdp.kube.published import NodeStatus, PublishedResource

_MOST_KINDS = 8  # of devices under one name whose combinations are tried


class PartialAlias(NamedTuple):
    base: str
    capacity: int
    carriers: tuple[str, ...]  # the indices of its devices; empty where no status gives them
    taken: int  # at least this many are held by pods that did not ask for it
    is_exact: bool  # and no more, for nvdp and the kubelet agree and nothing else withdraws a token
    blindness: str | None  # nvdp's warning, while it withdraws the free tokens because it cannot see pods


def on(node: ApiNode, names: ResourceNames) -> dict[str, PartialAlias]:
    capacity, allocatable = node.status.capacity, node.status.allocatable
    status = annotation.read(node).current
    blindness = _blindness(status) if status else None
    aliases = {}
    for name, tokens in capacity.items():
        base = names.base_of(name) if "/" in name else None
        if not base or not 0 < tokens < capacity.get(base, 0):
            continue
        published = status.resources.get(name) if status else None
        carriers = published.carriers if published else ()
        withheld = capacity[base] - allocatable.get(base, 0)
        is_exact = bool(published and published.healthy == allocatable.get(name) and carriers)
        if status and published and carriers and not status.omitted:
            withheld = _withheld_tokens(status, published)
            is_exact &= not any(device.resource == base for device in status.withheld)
        taken = 0 if blindness else max(tokens - allocatable.get(name, 0) - withheld, 0)
        is_exact &= not (withheld or blindness)
        aliases[name] = PartialAlias(base, int(tokens), carriers, taken, is_exact, blindness)
    return aliases


def taken(status: NodeStatus, resource: PublishedResource) -> int:
    """As the daemon alone tells it: the healthy devices of a partial alias that pods hold without it."""
    if not resource.carriers or status.omitted or _blindness(status):
        return 0
    return max(resource.capacity - resource.healthy - _withheld_tokens(status, resource), 0)


def unoffered(nodes: Iterable[ApiNode]) -> dict[str, dict[str, list[str]]]:
    """By alias and then by the daemon's reason, the nodes that have cards for it and do not offer it."""
    found: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for node in nodes:
        status = annotation.read(node).current
        for warning in status.warnings if status else ():
            if warning.alias:
                found[warning.alias][warning.message].append(node.name)
    return dict(found)


def _blindness(status: NodeStatus) -> str | None:
    return next((warning.message for warning in status.warnings if warning.code == "PodsUnseen"), None)


def _withheld_tokens(status: NodeStatus, alias: PublishedResource) -> int:
    cards = sum(device.index in alias.carriers for device in status.withheld)
    return cards * ceil(alias.capacity / len(alias.carriers))


def products(name: str, capacity: int, groups: Collection[DeviceGroup]) -> set[str]:
    """The products that may carry a partial alias: those whose devices add up to its tokens."""

    def named(choice: Iterable[DeviceGroup]) -> bool:
        forms = ((model_name(group.product), product_name(group.product)) for group in choice)
        return all(any(f"-{word}-" in f"-{name.partition('/')[2]}-" for word in words) for words in forms)

    sizes = range(1, len(groups)) if len(groups) <= _MOST_KINDS else ()
    choices = [
        choice
        for size in sizes
        for choice in combinations(groups, size)
        if sum(group.devices * group.replicas for group in choice) == capacity
    ]
    likely = list(filter(named, choices)) or choices or [tuple(groups)]
    return {group.product for choice in likely for group in choice}
