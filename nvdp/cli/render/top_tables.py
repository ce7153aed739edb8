"""This module draws the tables of `nvdp top`, and says below them what each mark means."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from textwrap import fill

from nvdp.cli.render.tables import table
from nvdp.cli.render.words import counted, some_of
from nvdp.fleet.top.document import ContainerRow, Top
from nvdp.fleet.top.node_use import DeviceUse
from nvdp.support.errors import one_line

WIDTH = 100
_GAP = 3  # between a table's columns
_SHORTEST_CUT = 9
_UNITS = (("d", 86400), ("h", 3600), ("m", 60), ("s", 1))


def sections(top: Top, width: int = WIDTH) -> Iterator[str]:
    is_idle_list = isinstance(top.idle_card_hours, dict)
    if top.gpus and not is_idle_list:
        yield table("GPU MODEL MEMORY WORK POWER TEMP THROTTLED", map(_gpu_cells, top.gpus))
    if top.containers:
        with_nodes = not top.gpus and any(row.node for row in top.containers)
        yield _containers(top.containers, width, with_nodes=with_nodes)
    else:
        yield (
            "No holder has been idle for that long." if is_idle_list else "No container holds or uses a GPU."
        )
    if top.idle_card_hours:
        yield table(
            "NAMESPACE IDLE-CARD-HOURS", ((name, f"{n:,.1f}") for name, n in top.idle_card_hours.items())
        )
    if notes := [fill(one_line(note), width, subsequent_indent="  ") for note in _notes(top)]:
        yield "\n".join(notes)


def _containers(rows: list[ContainerRow], width: int, *, with_nodes: bool) -> str:
    """To fit, it drops the containers' column, and then cuts the nodes' names. A pod's stays whole."""
    columns = {
        "NAMESPACE": [row.namespace for row in rows],
        "POD": [row.pod for row in rows],
        "CONTAINER": [row.container for row in rows],
        **({"NODE": [row.node or "" for row in rows]} if with_nodes else {}),
        "MODEL": [row.model for row in rows],
        "GPU": [_indices(row.gpus) + "*" * row.unclaimed for row in rows],
        "MEMORY": [
            _memory(row.memory_used_bytes, row.memory_share_bytes) + "!" * row.over_share for row in rows
        ],
        "WORK": [_percent(row.utilization_ratio) for row in rows],
        "IDLE": ["?" if row.idle_seconds is None else _duration(row.idle_seconds) for row in rows],
    }

    def excess() -> int:
        return sum(max(map(len, [name, *cells])) + _GAP for name, cells in columns.items()) - _GAP - width

    if excess() > 0:
        del columns["CONTAINER"]
        counts = Counter((row.namespace, row.pod) for row in rows)
        columns["POD"] = [
            row.pod + f"/{row.container}" * (counts[row.namespace, row.pod] > 1) for row in rows
        ]
    if with_nodes and excess() > 0:
        longest = max(max(map(len, columns["NODE"])) - excess(), _SHORTEST_CUT)
        columns["NODE"] = [_cut(name, longest) for name in columns["NODE"]]
    return table(" ".join(columns), zip(*columns.values(), strict=True))


def _gpu_cells(gpu: DeviceUse) -> list[str]:
    return [
        gpu.index,
        gpu.model,
        _memory(gpu.memory_used_bytes, gpu.memory_total_bytes) if gpu.memory_total_bytes else "",
        "" if gpu.utilization_ratio is None else _percent(gpu.utilization_ratio),
        "" if gpu.power_watts is None else f"{gpu.power_watts:.0f}W",
        "" if gpu.celsius is None else f"{gpu.celsius}C",
        ", ".join(cause for cause, is_on in gpu.throttles.items() if is_on),
    ]


def _notes(top: Top) -> Iterator[str]:
    if any(row.over_share for row in top.containers):
        yield "! It uses more memory than its share."
    if any(row.unclaimed for row in top.containers):
        yield "* It is on a GPU that it was not given."
    unknown: dict[str, list[str]] = defaultdict(list)
    for row in top.containers:
        if row.unknown:
            unknown[row.unknown.message].append(row.pod)
    for why, pods in unknown.items():
        yield f"? Not known of {some_of(list(dict.fromkeys(pods)))}: {why}."
    if top.unmeasured_holders:
        holders = counted(top.unmeasured_holders, "holder")
        yield f"The work of {holders} cannot be seen. Without --idle, the table says which, and why."
    silent: dict[str, list[str]] = defaultdict(list)
    for entry in top.unanswered:
        silent[entry.message].append(entry.node)
    for why, nodes in silent.items():
        yield f"No answer from {some_of(nodes)}: {why}."


def _cut(name: str, longest: int) -> str:
    """A pool's nodes differ at the end of their names."""
    return name if len(name) <= longest else f"{name[: longest // 3]}~{name[longest // 3 + 1 - longest :]}"


def _indices(indices: Sequence[str]) -> str:
    if len(indices) > 2 and indices[0].isdecimal():
        first = int(indices[0])
        if list(indices) == [str(number) for number in range(first, first + len(indices))]:
            return f"{first}-{indices[-1]}"
    return ",".join(indices)


def _memory(used: int | None, share: int | None) -> str:
    def gib(amount: int) -> str:
        return f"{amount / 2**30:.{0 if amount >= 100 << 30 else 1}f}".removesuffix(".0")

    if used is None:
        return f"?/{gib(share)}Gi" if share else "?"
    return f"{gib(used)}/{gib(share)}Gi" if share else f"{gib(used)}Gi"


def _percent(ratio: float | None) -> str:
    return "?" if ratio is None else f"{ratio:.0%}"


def _duration(seconds: int) -> str:
    """Its two largest units, as kubectl gives an age. Empty for none."""
    for (unit, size), (smaller_unit, smaller_size) in zip(_UNITS, (*_UNITS[1:], _UNITS[-1]), strict=True):
        if seconds >= size:
            rest = seconds % size // smaller_size if seconds < 10 * size else 0
            return f"{seconds // size}{unit}" + (f"{rest}{smaller_unit}" if rest else "")
    return ""
