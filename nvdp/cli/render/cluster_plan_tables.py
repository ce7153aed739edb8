"""This module draws the tables of `nvdp plan --cluster`, and words its verdict."""

from collections.abc import Iterator, Sequence

from nvdp.cli.render.tables import table
from nvdp.cli.render.words import counted, some_of
from nvdp.fleet.preflight.document import GroupGpus, NodesReason, PreflightDocument

_MOST_ROWS = 30  # for each table


def breaks(document: PreflightDocument) -> list[str]:
    """What could not be judged counts too, since a pipeline must not pass on what nobody has checked."""
    counts = {
        "{} would be stranded": (len(document.stranded), "workload"),
        "{} would stop limiting": (len({(q.namespace, q.name) for q in document.quotas}), "quota"),
        "{} would refuse the config": (_node_count(document.refused), "node"),
        "{} could not be judged": (_node_count(document.unjudged), "node"),
        "{} could not be read": (len(document.not_seen), "list"),
    }
    found = [text.format(counted(count, noun)) for text, (count, noun) in counts.items() if count]
    has_nodes = document.groups or document.refused or document.unjudged
    return found if has_nodes else [*found, "no GPU node was found"]


def _node_count(entries: list[NodesReason]) -> int:
    return len({node for entry in entries for node in entry.nodes})


def sections(document: PreflightDocument) -> Iterator[str]:
    before = document.before
    after = document.resources
    yield from _section(
        "Nodes:",
        "NODES KEY GPUS BEFORE AFTER",
        [
            (some_of(g.nodes), g.config_key, _gpus(g.gpus), _offers(g.before), _offers(g.after))
            for g in document.groups
        ],
    )
    yield from _section(
        "Capacity of those nodes:",
        "RESOURCE BEFORE AFTER ALIAS-OF",
        [
            (
                name,
                before[name].capacity if name in before else 0,
                after[name].capacity if name in after else 0,
                (name in after and after[name].alias_of) or None,
            )
            for name in sorted({*before, *after})
        ],
    )
    yield from _section(
        "Workloads that would be stranded:",
        "NAMESPACE KIND NAME REASON",
        [(entry.namespace, entry.kind, entry.name, entry.message) for entry in document.stranded],
    )
    yield from _section(
        "Quotas that would stop limiting:",
        "NAMESPACE QUOTA REASON",
        [(entry.namespace, entry.name, entry.message) for entry in document.quotas],
    )
    yield from _section(
        "Running pods that a hand-over would wait for:",
        "NODE NAMESPACE POD HOLDS WAITS",
        [
            (
                entry.node,
                entry.namespace,
                entry.pod,
                ", ".join(entry.resources),
                "yes" if entry.certain else "depends on its device",
            )
            for entry in document.handovers
        ],
    )
    for entries, title in (
        (document.refused, "Nodes that would refuse the config:"),
        (
            document.unjudged,
            "Nodes that cannot be judged; run `nvdp capture` on one, for `nvdp plan --node`:",
        ),
        (document.assumptions, "Assumptions:"),
    ):
        rows = [(some_of(entry.nodes), entry.message) for entry in entries]
        yield from _section(title, "NODES REASON", rows)
    if document.not_seen:
        yield "Not checked, because you are:" + "".join(f"\n  {lack}" for lack in document.not_seen)
    found = breaks(document)
    yield f"In all: {'; '.join(found)}." if found else "Nothing would break."


def _section(title: str, header: str, rows: Sequence[Sequence[object]]) -> Iterator[str]:
    if rows:
        more = f"\nand {len(rows) - _MOST_ROWS:,} more; -o json lists them all" if rows[_MOST_ROWS:] else ""
        yield f"{title}\n{table(header, rows[:_MOST_ROWS])}{more}"


def _gpus(groups: list[GroupGpus]) -> str:
    return ", ".join(
        f"{group.count} x {group.product}" + (f" MIG {group.profile}" if group.profile else "")
        for group in groups
    )


def _offers(capacity: dict[str, int]) -> str:
    return ", ".join(f"{name}={count}" for name, count in sorted(capacity.items()))
