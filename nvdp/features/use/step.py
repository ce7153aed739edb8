"""This pure step turns a sample into the node's report, and keeps what only time can show.

That is how long a holder has been idle, over its share or on a GPU that is not its own, and how long a card
has been throttled. A missing sample leaves a holder's idle time running, but work that cannot be ruled out
ends it.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from math import inf
from typing import NamedTuple

from nvdp.config.names import model_name
from nvdp.features.use import holdings
from nvdp.features.use.attribution import Container, Measured, attribute
from nvdp.features.use.holdings import Holding
from nvdp.fleet.top import node_use
from nvdp.fleet.top.node_use import ContainerUse, DeviceUse, NodeUse, OverShare, PodWarning, UseReport
from nvdp.hardware.use.samples import CardSample, DeviceSample, Sample
from nvdp.kube.objects import Pod
from nvdp.model import EMPTY, Plan, State, Unit
from nvdp.planning.facts import Holders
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
    share_mib: int | None = None  # the largest size that it was given; a smaller one is for later pods
    memory_bytes: int | None = None
    idle_since: float | None = None
    trespass_since: float | None = None  # while it is over its share, or has none


@dataclass(frozen=True)
class History:
    """It is stored, and holds for one boot."""

    boot: str = ""
    records: dict[str, Record] = field(default_factory=dict)  # by pod UID, container and device
    throttled_since: dict[str, float] = field(default_factory=dict)  # by UUID


class Inputs(NamedTuple):
    plan: Plan
    holders: Holders
    sample: Sample | None  # None: there is no fresh one
    fresh_seconds: float  # two samples that are further apart do not show that something has lasted
    pods: Mapping[str, Pod] = EMPTY  # the node's, by UID, where the API server gives them


class _Row(NamedTuple):
    unit: Unit
    container: Container
    pod: str
    holding: Holding | None
    measured: Measured
    is_unclaimed: bool = False

    @property
    def key(self) -> str:
        return f"{self.container.pod_uid or self.pod}/{self.container.name}/{self.unit.uuid}"


def step(before: History, inputs: Inputs, now: float) -> tuple[History, UseReport]:
    units = [unit for unit in inputs.plan.node.units() if unit.gpu]
    held = holdings.by_device(inputs.plan, inputs.holders)
    served = {offer.unit.uuid for offer in inputs.plan.offers if offer.state is not State.LEFT_OUT}
    rows = [
        row
        for unit in units
        if unit.runs_work
        for row in _rows(unit, held.get(unit.uuid, []), inputs, is_served=unit.uuid in served)
    ]
    # An init container's work is its pod's, though the kubelet books the device to a later container.
    active = {(row.container.pod_uid, row.unit.uuid) for row in rows if _is_active(row)}
    records = {key: old for key, old in before.records.items() if now - old.seen_at <= LONGEST_GAP_SECONDS}
    for row in rows:
        is_active = (row.container.pod_uid, row.unit.uuid) in active
        records[row.key] = _next_record(before.records.get(row.key), row, is_active, inputs, now)

    cards = inputs.sample.cards if inputs.sample else {}
    throttled = {uuid: card for uuid, card in cards.items() if any((card.throttles or {}).values())}
    history = History(
        before.boot, records, {uuid: before.throttled_since.get(uuid, now) for uuid in throttled}
    )
    warnings = tuple(
        _throttle_warning(unit, throttled[unit.uuid])
        for unit in units
        if now - history.throttled_since.get(unit.uuid, inf) >= _THROTTLE_SECONDS
    )
    devices = {unit.uuid: _device_use(unit, cards.get(unit.parent)) for unit in units}
    return history, _report(rows, records, devices, now)._replace(warnings=warnings)


def _rows(unit: Unit, held: list[Holding], inputs: Inputs, *, is_served: bool) -> Iterator[_Row]:
    sample = inputs.sample
    card = sample.cards.get(unit.parent) if sample else None
    device = card.devices.get(unit.uuid) if card else None
    if not (sample and device and sample.sees_pods):
        unmeasured = Measured(unknown=node_use.NO_HOST_PID if device else node_use.NOT_SAMPLED)
        yield from (_Row(unit, own.container, own.pod, own, unmeasured) for own in held if own.is_live)
        return
    nameless = [own for own in held if not own.container.pod_uid]
    unmeasured = Measured(unknown=node_use.CONTAINER_UNKNOWN)
    yield from (_Row(unit, own.container, own.pod, own, unmeasured) for own in nameless if own.is_live)
    holders = {own.container: own for own in held if own.container.pod_uid and _is_running(own, device)}
    names = {own.container.pod_uid: own.pod for own in held}
    is_mps = any(own.is_mps for own in held)
    for container, measured in attribute(device, holders, is_slice=bool(unit.slice), is_mps=is_mps).items():
        pod = inputs.pods.get(container.pod_uid)
        name = names.get(container.pod_uid) or (pod.metadata.path if pod else f"/{container.pod_uid}")
        if container in holders:
            yield _Row(unit, container, name, holders[container], measured)
        elif container.pod_uid in names:
            # The kubelet lets an init container use the devices of its pod's later containers.
            is_sidecar = pod and any(other.name == container.name for other in pod.spec.containers)
            yield _Row(unit, container, name, None, measured, is_unclaimed=bool(is_sidecar and is_served))
        elif not nameless:  # else it may be one of those
            yield _Row(unit, container, name, None, measured, is_unclaimed=is_served)


def _is_running(holding: Holding, device: DeviceSample) -> bool:
    """PodResources lists neither an init container nor a pod that was force-deleted."""
    owners = (process.owner for process in device.processes or ())
    return holding.is_live or any(owner and owner.pod_uid == holding.container.pod_uid for owner in owners)


def _is_active(row: _Row) -> bool:
    return row.measured.work != 0 and row.measured.unknown is not node_use.NOT_SAMPLED


def _next_record(before: Record | None, row: _Row, is_active: bool, inputs: Inputs, now: float) -> Record:
    size = row.holding.share_mib if row.holding and row.holding.is_sized else None
    before = before or Record(-inf, size)
    share_mib = before.share_mib and max(before.share_mib, size or 0)
    if row.measured.unknown is node_use.NOT_SAMPLED:
        if now - before.seen_at > LONGEST_GAP_SECONDS:
            return Record(now, share_mib)
        return before._replace(share_mib=share_mib, trespass_since=None)
    memory = row.measured.memory_bytes
    gap = now - before.seen_at
    # Work of under 1% does not show, but a program that takes or frees memory is plainly awake.
    is_still_idle = (
        before.idle_since is not None and gap <= LONGEST_GAP_SECONDS and memory == before.memory_bytes
    )
    trespasses = row.is_unclaimed or bool(share_mib and memory and memory > share_mib << 20)
    still_trespasses = before.trespass_since is not None and gap <= inputs.fresh_seconds
    return Record(
        seen_at=now,
        share_mib=share_mib,
        memory_bytes=memory,
        idle_since=None if is_active else before.idle_since if is_still_idle else now,
        trespass_since=None if not trespasses else before.trespass_since if still_trespasses else now,
    )


def _report(
    rows: list[_Row], records: dict[str, Record], devices: dict[str, DeviceUse], now: float
) -> UseReport:
    containers, over_share, pod_warnings = [], [], []
    for row in rows:
        record = records[row.key]
        # One sample proves nothing: a pod may have come or gone between it and the kubelet's claims.
        lasted = 0.0 if record.trespass_since is None else now - record.trespass_since
        if row.is_unclaimed and not lasted:
            continue
        containers.append(_container_use(row, record, now))
        uid, name = row.container
        facts = {"container": name or "(unnamed)", "gpu": str(row.unit)}
        if row.is_unclaimed:
            pod_warnings.append(PodWarning(uid, UNCLAIMED(**facts)))
        elif lasted and record.share_mib:
            pod_warnings.append(PodWarning(uid, OVER_SHARE(**facts, share_mib=record.share_mib)))
            if lasted >= OVER_SHARE_SECONDS:
                over_share.append(OverShare(uid, row.pod, name, row.unit.index, record.share_mib))
    measured = NodeUse(node_use.VERSION, devices=devices, containers=tuple(containers))
    return UseReport(measured, tuple(sorted(over_share)), tuple(sorted(pod_warnings, key=str)))


def _container_use(row: _Row, record: Record, now: float) -> ContainerUse:
    namespace, _, pod = row.pod.partition("/")
    memory, work, unknown = row.measured
    share_mib = record.share_mib or (row.holding.share_mib if row.holding else None)
    return ContainerUse(
        namespace=namespace,
        pod=pod,
        container=row.container.name,
        device=row.unit.uuid,
        held_cards=row.holding.cards if row.holding else 0.0,
        memory_used_bytes=memory,
        memory_share_bytes=share_mib and share_mib << 20,
        utilization_ratio=_ratio(work),
        idle_seconds=None
        if work is None
        else int(now - (now if record.idle_since is None else record.idle_since)),
        over_share=memory > record.share_mib << 20 if record.share_mib and memory is not None else None,
        unclaimed=row.is_unclaimed,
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
        cards=holdings.cards_of(unit),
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
