"""This module draws the tables of `nvdp usage`."""

from collections.abc import Iterator, Mapping

from msgspec import UNSET

from nvdp.cli.render.tables import table
from nvdp.fleet.usage.document import (
    ModelResourceUse,
    ModelUse,
    NamespaceShare,
    NodeResourceUse,
    NodeUse,
    ResourceUse,
    UnitUse,
    UsageDocument,
)

_Use = ResourceUse | ModelResourceUse | NodeResourceUse


def sections(document: UsageDocument, views: tuple[str, ...]) -> Iterator[str]:
    if document.models is not None and "model" in views:
        yield _models_table(document.models)
    if document.nodes is not None and "node" in views:
        yield _nodes_table(document.nodes)
    if document.resources is not None and "namespace" in views:
        yield _resources_table(document.resources, document.units or {})
    if "namespace" in views or document.resources is None:
        yield _namespaces_table(document.namespaces)


def _supply(entry: _Use | UnitUse) -> tuple[int, ...]:
    return entry.capacity, entry.healthy, entry.requested, entry.free


def _unit(entry: _Use, unit: str) -> str:
    if not entry.alias_of:
        return unit
    return f"alias of {entry.alias_of}" + (f", in {unit}" if unit not in ("", "alias") else "")


def _resources_table(resources: dict[str, ResourceUse], units: dict[str, list[str]]) -> str:
    header = "RESOURCE NODES CAPACITY HEALTHY REQUESTED FREE PENDING"
    rows = []
    kinds = []
    for name, entry in resources.items():
        parts: Mapping[str, UnitUse | ResourceUse] = entry.by_unit or {"".join(units.get(name, ())): entry}
        for number, (unit, part) in enumerate(parts.items()):
            # A pending pod has no unit yet, so it stands once for its name.
            rows.append([name, part.nodes, *_supply(part), None if number else entry.pending])
            kinds.append(_unit(entry, unit))
    if set(kinds) <= {"", "devices"}:  # nothing in the cluster says what the numbers count
        return table(header, rows)
    return table(f"{header} UNIT", ([*row, kind] for row, kind in zip(rows, kinds, strict=True)))


def _models_table(models: dict[str, ModelUse]) -> str:
    rows = []
    for model, totals in models.items():
        cards: int | str = totals.cards
        if totals.uncounted_nodes:
            cards = f"{cards} or more" if cards else "unknown"
        # The cards stand once for each model, so that the column adds up.
        lead = [totals.nodes or None, cards or None]
        for entry in totals.resources:
            rows.append(
                [model, *lead, entry.name, *_supply(entry), _unit(entry, entry.base_unit or entry.unit)]
            )
            lead = [None, None]
        if not totals.resources:
            rows.append([model, *lead, None, *[None] * 5])
    return table("MODEL NODES CARDS RESOURCE CAPACITY HEALTHY REQUESTED FREE UNIT", rows)


def _nodes_table(nodes: dict[str, NodeUse]) -> str:
    rows = (
        [node, entry.model, name, *_supply(entry), _unit(entry, entry.unit)]
        for node, described in nodes.items()
        for name, entry in described.resources.items()
    )
    return table("NODE MODEL RESOURCE CAPACITY HEALTHY REQUESTED FREE UNIT", rows)


def _namespaces_table(namespaces: dict[str, dict[str, NamespaceShare]]) -> str:
    rows: list[list[object]] = []
    for namespace, shares in namespaces.items():
        for name, share in shares.items():
            for part in share.scoped or ():
                rows.append([namespace, name, part.quota, part.used, part.left, None, part.scope])
            left = "no node offers it" if share.offered is False and share.left != 0 else share.left
            numbers = ("unlimited" if n is None else n for n in (share.quota, share.used, left))
            rows.append([namespace, name, *numbers, _held(share), "any pod" if share.scoped else None])
    header = ["NAMESPACE", "RESOURCE", "QUOTA", "USED", "LEFT", "HELD", "SCOPE"]
    shown = [
        n for n, word in enumerate(header) if word not in ("HELD", "SCOPE") or any(row[n] for row in rows)
    ]
    return table(" ".join(header[n] for n in shown), ([row[n] for n in shown] for row in rows))


def _held(share: NamespaceShare) -> str | None:
    if share.held is UNSET:
        return None
    text = ", ".join(f"{count} {unit}" for unit, count in (share.held_by_unit or {}).items()) or str(
        share.held
    )
    if share.held_at_most:
        text += f", or up to {share.held_at_most}"
    return f"{text} (over the limit)" if share.over_limit else text
