"""`nvdp status --cluster` shows what every node has published."""

from nvdp.cli import cluster_access
from nvdp.cli.render import cluster_status_tables
from nvdp.cli.render.words import counted
from nvdp.fleet.status import summary
from nvdp.support.errors import InputError


def show(
    *,
    kubeconfig: str | None,
    context: str | None,
    output: str,
    selector: str | None,
    resources: tuple[str, ...],
    strict: bool,
) -> None:
    with cluster_access.census(kubeconfig, context, resources) as census:
        nodes = census.nodes(selector)
        plugin_pods = {}
        with census.if_allowed():
            plugin_pods = census.plugin_pods()
    cluster_access.warn_of(f"a return to the stock plugin may go unseen: {lack}" for lack in census.hidden)
    document = summary.describe(nodes, census.names, plugin_pods)
    cluster_access.show(document, output, cluster_status_tables.sections)
    if strict and not document.summary.nodes:
        raise InputError("--strict: no GPU node was found")
    if strict and document.exceptions:
        raise InputError(
            f"--strict: there is a problem on {counted(document.summary.with_exceptions, 'node')}"
        )
