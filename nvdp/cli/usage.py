"""`nvdp usage` shows a cluster's owner who has the GPUs, and what really limits each namespace."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING

from nvdp.cli import cluster_access, options
from nvdp.cli.tables import table
from nvdp.fleet.documents import (
    ModelResourceUse,
    ModelUse,
    NamespaceShare,
    NodeResourceUse,
    NodeUse,
    ResourceUse,
    UsageDocument,
    WarningDetail,
)
from nvdp.fleet.usage import Usage

if TYPE_CHECKING:
    from nvdp.cluster.census import Census

_Use = ResourceUse | ModelResourceUse | NodeResourceUse


@options.command("Show the cluster's GPUs, and each namespace's use and quota.")
@options.flag("--by", "namespace, model or node", options.one_of("namespace", "model", "node"), "namespace")
@options.flag("--namespace -n", "show this namespace's use alone", options.object_name)
@options.switch("--all-namespaces -A", "show every namespace, as without -n", variables="NVDP_ALL_NAMESPACES")
@options.flag("--selector -l", "count only the nodes that have these labels")
@options.flag(
    "--output -o",
    "table, wide (every view), json or yaml",
    options.one_of("table", "wide", "json", "yaml"),
    "table",
)
@options.cluster
@cluster_access.aliases
def command(
    by: str,
    namespace: str | None,
    all_namespaces: bool,
    selector: str | None,
    output: str,
    kubeconfig: str | None,
    context: str | None,
    resource: tuple[str, ...],
    aliases: tuple[str, ...],
) -> None:
    with cluster_access.census(kubeconfig, context, resource, aliases) as census:
        document = _describe(census, None if all_namespaces else namespace, selector)
    cluster_access.warn_of(f"leaving out the cluster's totals: {lack}" for lack in census.hidden)
    cluster_access.warn_of(warning.message for warning in document.warning_details)
    views = ("model", "node", "namespace") if output == "wide" else (by,)
    cluster_access.show(document, output, partial(_sections, views=views))


def _describe(census: "Census", namespace: str | None, selector: str | None) -> UsageDocument:
    from nvdp.cluster.api import PODS, Forbidden

    try:
        usage = Usage(census.nodes(selector), census.names, all_nodes=not selector)
        usage.add_pods(census.api.list(PODS))
    except Forbidden as error:
        if not namespace:
            raise Forbidden(
                error.lack, "ask for a role that grants it, or look at one namespace with -n"
            ) from None
        census.hidden.append(error.lack)
        usage = Usage((), census.names)
        usage.add_pods(census.api.list(PODS, namespace))
    quotas = census.quotas(namespace)
    warnings = census.names.doubts() + quotas.ineffective_keys()
    if census.has_seen_policies:
        warnings += quotas.unenforced()
    return UsageDocument(
        resources=None if census.hidden else usage.by_resource(),
        units=None if census.hidden else usage.units(),
        models=None if census.hidden else usage.by_model(),
        nodes=None if census.hidden else usage.by_node(),
        namespaces=usage.by_namespace(quotas, [namespace] if namespace else None),
        warning_details=[WarningDetail(**warning.as_dict()) for warning in warnings],
    )


def _sections(document: UsageDocument, views: tuple[str, ...]) -> Iterator[str]:
    if document.models is not None and "model" in views:
        yield _models_table(document.models)
    if document.nodes is not None and "node" in views:
        yield _nodes_table(document.nodes)
    if document.resources is not None and "namespace" in views:
        yield _resources_table(document.resources, document.units or {})
    if "namespace" in views or document.resources is None:
        yield _namespaces_table(document.namespaces)


def _supply(entry: _Use) -> tuple[int, ...]:
    return entry.capacity, entry.healthy, entry.requested, entry.free


def _unit(entry: _Use, unit: str) -> str:
    return f"alias of {entry.alias_of}" if entry.alias_of else unit


def _resources_table(resources: dict[str, ResourceUse], units: dict[str, list[str]]) -> str:
    header = "RESOURCE NODES CAPACITY HEALTHY REQUESTED FREE PENDING"
    rows = [[name, entry.nodes, *_supply(entry), entry.pending] for name, entry in resources.items()]
    kinds = [_unit(entry, " and ".join(units.get(name, ()))) for name, entry in resources.items()]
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
            rows.append([model, *lead, entry.name, *_supply(entry), _unit(entry, entry.unit)])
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
    rows = []
    scopes: list[str | None] = []
    for namespace, shares in namespaces.items():
        for name, share in shares.items():
            scoped = share.scoped or []
            for numbers in [
                *((s.quota, s.used, s.left) for s in scoped),
                (share.quota, share.used, share.left),
            ]:
                rows.append([namespace, name, *("unlimited" if n is None else n for n in numbers)])
            scopes += [limit.scope for limit in scoped]
            scopes.append("any pod" if scoped else None)
    header = "NAMESPACE RESOURCE QUOTA USED LEFT"
    if not any(scopes):
        return table(header, rows)
    return table(f"{header} SCOPE", ([*row, scope] for row, scope in zip(rows, scopes, strict=True)))
