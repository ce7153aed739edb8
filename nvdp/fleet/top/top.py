"""This module folds the daemons' measurements into one row for each container, and picks the idle ones."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean
from typing import TypeVar

from nvdp.fleet.documents import WarningDetail
from nvdp.fleet.top.document import ContainerRow, Top, Unanswered
from nvdp.fleet.top.node_use import UNKNOWNS, ContainerUse, NodeUse

Number = TypeVar("Number", int, float)


def top(
    nodes: Iterable[NodeUse],
    unanswered: Iterable[Unanswered] = (),
    namespace: str | None = None,
    idle_seconds: float | None = None,
) -> Top:
    rows = [row for node in nodes for row in _rows(node) if namespace in (None, row.namespace)]
    rows.sort(key=lambda row: (row.namespace, row.pod, row.container, row.unclaimed))
    silent = sorted(unanswered, key=lambda entry: entry.node)
    if idle_seconds is None:
        return Top(rows, silent)
    holders = [row for row in rows if row.held_cards != 0]
    idle = [row for row in holders if row.idle_seconds and row.idle_seconds >= idle_seconds]
    idle.sort(key=_idle_card_hours, reverse=True)
    hours: dict[str, float] = defaultdict(float)
    for row in idle:
        hours[row.namespace] += _idle_card_hours(row)
    return Top(
        idle,
        silent,
        idle_card_hours={
            name: round(hours[name], 3) for name in sorted(hours, key=lambda name: -hours[name])
        },
        unmeasured_holders=sum(row.idle_seconds is None for row in holders),
    )


def _idle_card_hours(row: ContainerRow) -> float:
    return (row.held_cards or 0) * (row.idle_seconds or 0) / 3600


def _rows(node: NodeUse) -> Iterator[ContainerRow]:
    """What a container was not given has a row of its own, so that it never counts as held."""
    by_container: dict[tuple[str, str, str, bool], list[ContainerUse]] = defaultdict(list)
    for use in node.containers:
        if use.device in node.devices:
            by_container[use.namespace, use.pod, use.container, use.unclaimed].append(use)
    for (namespace, pod, container, unclaimed), uses in by_container.items():
        devices = [node.devices[use.device] for use in uses]
        models = {device.model for device in devices}
        yield ContainerRow(
            node=node.node,
            namespace=namespace,
            pod=pod,
            container=container,
            model=models.pop() if len(models) == 1 else "mixed",
            gpus=[device.index for device in devices],
            devices=[use.device for use in uses],
            held_cards=_of_all(sum, [use.held_cards for use in uses]),
            memory_used_bytes=_of_all(sum, [use.memory_used_bytes for use in uses]),
            memory_share_bytes=_of_all(sum, [use.memory_share_bytes for use in uses]),
            utilization_ratio=_of_all(_mean, [use.utilization_ratio for use in uses]),
            idle_seconds=_of_all(min, [use.idle_seconds for use in uses]),
            over_share=any(use.over_share for use in uses),
            unclaimed=unclaimed,
            unknown=next((_unknown(use.unknown) for use in uses if use.unknown), None),
        )


def _of_all(fold: Callable[[list[Number]], Number], values: Sequence[Number | None]) -> Number | None:
    """A figure from only some of the devices would pass for the whole."""
    known = [value for value in values if value is not None]
    return fold(known) if len(known) == len(values) else None


def _mean(values: list[float]) -> float:
    return round(fmean(values), 4)


def _unknown(code: str) -> WarningDetail:
    message = UNKNOWNS[code]().message if code in UNKNOWNS else f"{code}, which a newer nvdp can explain"
    return WarningDetail(code, message, {})
