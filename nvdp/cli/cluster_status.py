"""`nvdp status --cluster` shows what every node has published: the exceptions first, and then a summary.

Nodes with the same trouble share a row, so the output stays on one screen for a fleet of any size.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from nvdp.cli import cluster_access
from nvdp.cli.cluster_access import counted, some_of
from nvdp.cli.tables import table
from nvdp.fleet import annotation, fleet_status
from nvdp.fleet.documents import FleetDocument, NodeException

_MOST_ROWS = 10  # for each category


def show(
    *,
    kubeconfig: str | None,
    context: str | None,
    output: str,
    selector: str | None,
    resources: tuple[str, ...],
) -> None:
    with cluster_access.census(kubeconfig, context, resources) as census:
        document = fleet_status.describe(census.nodes(selector), census.names)
    cluster_access.show(document, output, _sections)


def _sections(document: FleetDocument) -> Iterator[str]:
    exceptions = document.exceptions
    summary = document.summary
    if exceptions:
        rows: list[tuple[str, ...]] = []
        for category, members in groupby(exceptions, lambda exception: exception.category):
            rows += _rows(category, list(members))
        yield table("PROBLEM NODES GPUS DETAIL", rows)
    if not summary.nodes:
        yield "No node has GPUs, or a label that says so."
        return
    yield (
        f"{counted(summary.nodes, 'GPU node')}: {summary.reporting:,} reporting, "
        f"{summary.with_exceptions:,} with a problem."
    )
    if not summary.reporting:
        if any(exception.code == annotation.NO_STATUS.code for exception in exceptions):
            yield annotation.NO_STATUS.advice
        return
    yield table(
        "RESOURCE NODES CAPACITY HEALTHY ALIAS-OF",
        (
            (name, totals.nodes, totals.capacity, totals.healthy, totals.alias_of or None)
            for name, totals in summary.resources.items()
        ),
    )
    configs = summary.configs
    text = table("CONFIG KEY NODES", ((c.hash, c.key, c.nodes) for c in configs[:_MOST_ROWS]))
    yield text + (f"\nand {len(configs) - _MOST_ROWS:,} more configs" if configs[_MOST_ROWS:] else "")
    yield table("VERSION NODES", summary.versions.items())


def _rows(category: str, exceptions: list[NodeException]) -> list[tuple[str, ...]]:
    gpus: dict[tuple[str, str], list[str]] = defaultdict(list)
    for exception in exceptions:
        gpus[exception.node, exception.message] += filter(None, [exception.gpu])
    nodes: dict[tuple[str, str], list[str]] = defaultdict(list)
    for (node, detail), indices in gpus.items():
        nodes[",".join(indices), detail].append(node)

    widest_first = sorted(nodes.items(), key=lambda item: -len(item[1]))
    rows: list[tuple[str, ...]] = [
        (category, some_of(names), indices, detail) for (indices, detail), names in widest_first[:_MOST_ROWS]
    ]
    if others := {name for _, names in widest_first[_MOST_ROWS:] for name in names}:
        rows.append((category, f"more on {counted(len(others), 'node')}", "", "-o json lists them all"))
    return rows
