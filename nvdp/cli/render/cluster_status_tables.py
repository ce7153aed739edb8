"""This module draws `nvdp status --cluster`: the exceptions first, and then a summary.

Nodes with the same trouble share a row, so the output stays on one screen for a fleet of any size.
"""

from collections import defaultdict
from collections.abc import Iterator
from itertools import groupby

from nvdp.cli.render.tables import table
from nvdp.cli.render.words import counted, some_of
from nvdp.fleet.status.document import FleetDocument, FleetResource, NodeException
from nvdp.kube import annotation

_MOST_ROWS = 10  # for each category


def sections(document: FleetDocument) -> Iterator[str]:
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
    if any(exception.category == "stale" for exception in exceptions):
        yield "A stale status is left out: its cordons and faults may no longer keep any GPU out of service."
    if not summary.reporting:
        if any(exception.code == annotation.NO_STATUS.code for exception in exceptions):
            yield annotation.NO_STATUS.advice
        return
    yield table(
        "RESOURCE NODES CAPACITY HEALTHY ALIAS-OF",
        (
            (name, totals.nodes, totals.capacity, totals.healthy, _alias_of(totals))
            for name, totals in summary.resources.items()
        ),
    )
    if noted := sorted({note.node for note in document.notes}):
        yield (
            f"Not every alias is offered on {some_of(noted)}, where the GPUs differ. -o json has each "
            "reason, and what would change it."
        )
    configs = summary.configs
    text = table("CONFIG KEY NODES", ((c.hash, c.key, c.nodes) for c in configs[:_MOST_ROWS]))
    yield text + (f"\nand {len(configs) - _MOST_ROWS:,} more configs" if configs[_MOST_ROWS:] else "")
    yield table("VERSION NODES", summary.versions.items())


def _alias_of(totals: FleetResource) -> str | None:
    if totals.partial_nodes:
        taken = f"; {totals.taken:,} in use by pods that did not ask for it" if totals.taken else ""
        return f"{totals.alias_of} (partial on {counted(totals.partial_nodes, 'node')}{taken})"
    return totals.alias_of or None


def _rows(category: str, exceptions: list[NodeException]) -> list[tuple[str, ...]]:
    gpus: dict[tuple[str, str], list[str]] = defaultdict(list)
    for exception in exceptions:
        holders = f"; held by {some_of(exception.pods)}" if exception.pods else ""
        gpus[exception.node, exception.message + holders] += filter(None, [exception.gpu])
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
