"""`nvdp usage` shows a cluster's owner who has the GPUs, and what really limits each namespace."""

from functools import partial
from typing import TYPE_CHECKING

from nvdp.cli import cluster_access, options
from nvdp.cli.render import usage_tables
from nvdp.fleet.documents import WarningDetail
from nvdp.fleet.quota import audit
from nvdp.fleet.usage.document import UsageDocument
from nvdp.fleet.usage.totals import Usage

if TYPE_CHECKING:
    from nvdp.cli.census import Census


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
    cluster_access.show(document, output, partial(usage_tables.sections, views=views))


def _describe(census: "Census", namespace: str | None, selector: str | None) -> UsageDocument:
    from nvdp.kube.client.api import NODES, PODS, Forbidden

    nodes = []
    try:
        nodes = census.nodes()
        counted = {node.name for node in census.api.list(NODES, selector=selector)} if selector else None
        usage = Usage(nodes, census.names, counted)
        usage.add_pods(census.api.list(PODS))
    except Forbidden as error:
        if not namespace:
            raise Forbidden(
                error.lack, "ask for a role that grants it, or look at one namespace with -n"
            ) from None
        census.hidden.append(error.lack)
        usage = Usage(nodes, census.names, counted=())
        usage.add_pods(census.api.list(PODS, namespace), has_all_pods=False)
    quotas = census.quotas(namespace)
    namespaces = usage.by_namespace(quotas, [namespace] if namespace else None)
    warnings = census.names.doubts() + audit.ineffective_keys(quotas) + audit.unoffered_names(quotas)
    warnings += usage.holdings.doubts(namespaces)
    if census.names.has_seen_policies:
        warnings += audit.unenforced(quotas)
    return UsageDocument(
        resources=None if census.hidden else usage.by_resource(),
        units=None if census.hidden else usage.units(),
        models=None if census.hidden else usage.by_model(),
        nodes=None if census.hidden else usage.by_node(),
        namespaces=namespaces,
        warning_details=[WarningDetail(**warning.as_dict()) for warning in warnings],
    )
