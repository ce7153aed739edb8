"""This pure step turns a sample into the node's report, and keeps what only time can show.

That is how long a holder has been idle, over its share or on a GPU that is not its own, and how long a card
has been throttled. A missing sample leaves a holder's idle time running, but work that cannot be ruled out
ends it.
"""

from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from nvdp.config.names import model_name
from nvdp.features.use.holdings import cards_of
from nvdp.features.use.readings import Inputs, Reading, readings
from nvdp.fleet.top.node_use import (
    VERSION,
    ContainerUse,
    DeviceUse,
    NodeUse,
    OverShare,
    PodWarning,
    UseReport,
)
from nvdp.hardware.use.samples import CardSample
from nvdp.model import Unit
from nvdp.support.reasons import Reason, ReasonType

OVER_SHARE = ReasonType(
    "GpuOverShare",
    "container {container} uses more than its share of {share_mib} MiB on {gpu}; `nvdp top` says how much",
    "Its neighbours on the card may run out of memory. Cap what the program takes, or ask for a larger "
    "share. With `recovery.evictOverShare` the pod is evicted once this has lasted 30 s.",
)
UNCLAIMED = ReasonType(
    "GpuUnclaimed",
    "container {container} is on {gpu}, which it was not given; ask for a GPU in its resource limits",
    "It is privileged, or its image or spec sets `NVIDIA_VISIBLE_DEVICES`. It takes memory and time from "
    "the card's holders, and no quota counts it.",
)
THROTTLED = ReasonType(
    "GpuThrottled",
    "{gpu} is slowed down by {causes}",
    "The card stays on offer, and its pods run slower. Check the node's power supplies and its cooling.",
)
OVER_SHARE_SECONDS = 30.0
_THROTTLE_SECONDS = 30.0
LONGEST_GAP_SECONDS = 900.0  # after a longer time without a sample, nobody can say that a holder was idle
_CAUSES = {
    "powerBrake": "the power supply's brake",
    "hardwareThermal": "its hardware's heat limit",
    "softwareThermal": "the driver's heat limit",
}


class Record(NamedTuple):
    """What is remembered of one container on one device. Times are by the monotonic clock."""

    seen_at: float
    first_size_mib: int | None = None  # its share when it was first seen, if that was a size
    memory_bytes: int | None = None
    idle_since: float | None = None
    excess_since: float | None = None  # while it is over its share, or on a GPU that it was not given


@dataclass(frozen=True)
class History:
    """It is stored, and holds for one boot."""

    boot: str = ""
    records: dict[str, Record] = field(default_factory=dict)  # by pod UID, container and device
    throttled_since: dict[str, float] = field(default_factory=dict)  # by UUID


def step(before: History, inputs: Inputs, now: float, fresh_seconds: float) -> tuple[History, UseReport]:
    """Two samples that are over `fresh_seconds` apart do not show that an excess has lasted."""
    found = list(readings(inputs))
    # By pod, since the kubelet books an init container's device to a later container.
    active = {
        (reading.container.pod_uid, reading.unit.uuid)
        for reading in found
        if reading.measured.work != 0 and not reading.is_missed
    }
    records = {key: old for key, old in before.records.items() if now - old.seen_at <= LONGEST_GAP_SECONDS}
    recorded = []
    for reading in found:
        uid, name = reading.container
        key = f"{uid or reading.pod}/{name}/{reading.unit.uuid}"
        record = _aged(before.records.get(key) or Record(-inf, _size_mib(reading)), now, fresh_seconds)
        records[key] = _next(record, reading, now, is_active=(uid, reading.unit.uuid) in active)
        recorded.append((reading, records[key]))

    cards = inputs.sample.cards if inputs.sample else {}
    throttled = [uuid for uuid, card in cards.items() if any((card.throttles or {}).values())]
    throttled_since = {uuid: before.throttled_since.get(uuid, now) for uuid in throttled}
    units = inputs.plan.node.units()
    warnings = tuple(
        _throttle_warning(unit, cards[unit.uuid])
        for unit in units
        if now - throttled_since.get(unit.uuid, inf) >= _THROTTLE_SECONDS
    )
    devices = {unit.uuid: _device_use(unit, cards.get(unit.parent)) for unit in units}
    report = _report(recorded, devices, now)._replace(warnings=warnings)
    return History(before.boot, records, throttled_since), report


def _size_mib(reading: Reading) -> int | None:
    return reading.holding.share_mib if reading.holding and reading.holding.is_sized else None


def _limit_mib(reading: Reading, record: Record) -> int | None:
    """A change of the config never holds a pod that runs to less than it was given."""
    size = _size_mib(reading)
    return max(size, record.first_size_mib) if size and record.first_size_mib else None


def _aged(record: Record, now: float, fresh_seconds: float) -> Record:
    if now - record.seen_at > LONGEST_GAP_SECONDS:
        return Record(now, record.first_size_mib)
    return record._replace(excess_since=None) if now - record.seen_at > fresh_seconds else record


def _next(record: Record, reading: Reading, now: float, *, is_active: bool) -> Record:
    if reading.is_missed:
        return record

    def since(earlier: float | None, is_so: bool) -> float | None:
        return (now if earlier is None else earlier) if is_so else None

    memory, limit = reading.measured.memory_bytes, _limit_mib(reading, record)
    # Work of under 1% does not show, but a program that takes or frees memory is plainly awake.
    idle_since = record.idle_since if memory == record.memory_bytes else None
    return record._replace(
        seen_at=now,
        memory_bytes=memory,
        idle_since=since(idle_since, not is_active),
        excess_since=since(record.excess_since, reading.is_unclaimed or bool(_is_over(memory, limit))),
    )


def _is_over(memory_bytes: int | None, limit_mib: int | None) -> bool | None:
    return None if memory_bytes is None or limit_mib is None else memory_bytes > limit_mib << 20


def _report(recorded: list[tuple[Reading, Record]], devices: dict[str, DeviceUse], now: float) -> UseReport:
    containers, over_share, pod_warnings = [], [], []
    for reading, record in recorded:
        # One sample proves nothing: a pod may have come or gone between it and the kubelet's claims.
        lasted = 0.0 if record.excess_since is None else record.seen_at - record.excess_since
        if reading.is_unclaimed and not lasted:
            continue
        containers.append(_container_use(reading, record, now))
        uid, name = reading.container
        facts = {"container": name or "(unnamed)", "gpu": str(reading.unit)}
        if reading.is_unclaimed:
            pod_warnings.append(PodWarning(uid, UNCLAIMED(**facts)))
        elif lasted and (limit := _limit_mib(reading, record)):
            pod_warnings.append(PodWarning(uid, OVER_SHARE(**facts, share_mib=limit)))
            if lasted >= OVER_SHARE_SECONDS:
                over_share.append(OverShare(uid, reading.pod, name, reading.unit.index, limit))
    measured = NodeUse(VERSION, devices=devices, containers=tuple(containers))
    return UseReport(measured, tuple(sorted(over_share)), tuple(sorted(pod_warnings)))


def _container_use(reading: Reading, record: Record, now: float) -> ContainerUse:
    namespace, _, pod = reading.pod.partition("/")
    memory, work, unknown = reading.measured
    limit_mib = _limit_mib(reading, record)
    share_mib = limit_mib or (reading.holding.share_mib if reading.holding else None)
    idle_seconds = 0 if record.idle_since is None else int(now - record.idle_since)
    return ContainerUse(
        namespace=namespace,
        pod=pod,
        container=reading.container.name,
        device=reading.unit.uuid,
        held_cards=reading.holding.cards if reading.holding else 0.0,
        memory_used_bytes=memory,
        memory_share_bytes=share_mib and share_mib << 20,
        utilization_ratio=_ratio(work),
        idle_seconds=None if work is None else idle_seconds,
        over_share=_is_over(memory, limit_mib),
        unclaimed=reading.is_unclaimed,
        unknown=unknown.code if unknown else None,
    )


def _device_use(unit: Unit, card: CardSample | None) -> DeviceUse:
    assert unit.gpu
    device = card.devices.get(unit.uuid) if card else None
    whole = card if card and not unit.slice else CardSample({})
    return DeviceUse(
        gpu=unit.parent,
        index=unit.index,
        model=model_name(unit.gpu.product),
        cards=cards_of(unit),
        utilization_ratio=_ratio(device.work if device else None),
        memory_used_bytes=whole.memory_used_bytes,
        memory_total_bytes=whole.memory_total_bytes,
        power_watts=whole.power_watts,
        celsius=whole.celsius,
        throttles=whole.throttles or {},
    )


def _ratio(percent: int | None) -> float | None:
    return None if percent is None else percent / 100


def _throttle_warning(unit: Unit, card: CardSample) -> Reason:
    # The hardware's slowdown comes along with a brake or with heat, and alone it names no cause.
    causes = [words for cause, words in _CAUSES.items() if (card.throttles or {}).get(cause)]
    return THROTTLED(gpu=str(unit), causes=causes or ["its hardware, for heat or for power"])
