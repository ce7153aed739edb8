"""This module decides which GPUs and slices are faulty, as one pure step over events, readings and time.

A fault counts at once. It ends only on evidence, and after a hold-down that grows while the GPU flaps.
"""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from nvdp.config.settings import Settings
from nvdp.model import EMPTY, Event, Gpu, Node, Reading
from nvdp.planning.faults import xids
from nvdp.planning.faults.fault import Cause, Fault, Kind, Standing

HOLD_DOWN_SECONDS = 10.0
_LONGEST_HOLD_DOWN = 600.0
_FLAP_SECONDS = 3600.0
_EXPLAINED_SECONDS = 10.0


@dataclass(frozen=True)
class Record:
    """The health of one GPU or slice. The fields' names are those of health.json."""

    causes: tuple[str, ...] = ()
    ended: tuple[str, ...] = ()  # those of the causes that are over
    went_away: bool = False  # it has been reset or removed since its last fault
    well_since: float | None = None  # when the hold-down began
    strikes: int = 0  # how many times it has failed lately
    struck_at: float = 0.0  # when it last failed or recovered
    ecc_errors: int = 0
    ecc_explained_until: float = 0.0  # until then, new ECC errors belong to an XID that has been judged
    has_ecc_event: bool = False  # nvdp heard its ECC error, and did not merely find the count higher
    awaits_reset: bool = False  # the driver's last recovery action asked for one
    parent: str | None = None  # a faulty slice's GPU


Health = dict[str, Record]


def faults(health: Health, readings: Mapping[str, Reading] = EMPTY) -> dict[str, Fault]:
    """`readings` are the last poll's, and empty while the driver stalls."""
    is_any_answering = any(not reading.lost for reading in readings.values())
    # Only the driver's own word, or another GPU that answers, shows that the driver itself has not failed.
    gone = {
        uuid
        for uuid, reading in readings.items()
        if reading.lost and (is_any_answering or not (reading.hung or reading.has_no_driver))
    }
    return {
        uuid: Fault(tuple(_typed(cause, record, is_gone=uuid in gone) for cause in record.causes))
        for uuid, record in health.items()
        if record.causes
    }


def _typed(cause: str, record: Record, *, is_gone: bool) -> Cause:
    is_in_doubt = not is_gone if cause in xids.SILENCES else cause == Kind.ECC and not record.has_ecc_event
    standing = Standing.UNCONFIRMED if is_in_doubt else Standing.CONFIRMED
    if cause in record.ended:
        standing = Standing.ENDED
    if cause.isdecimal():
        return Cause(Kind.XID, standing, xid=int(cause), needs_reset=xids.is_reset_xid(cause))
    return Cause(Kind(cause), standing, needs_reset=cause == Kind.RECOVERY)


def recovery_times(health: Health, hold_down: float) -> list[float]:
    """When each hold-down ends, if a poll then still finds the GPU well."""
    return [
        each.well_since + _wait(each, hold_down) for each in health.values() if each.well_since is not None
    ]


def _wait(record: Record, hold_down: float) -> float:
    return min(hold_down * 2.0 ** min(record.strikes - 1, 20), _LONGEST_HOLD_DOWN)


def hit_by(event: Event, node: Node) -> list[str]:
    """The UUIDs of the slices that the event names, or else its GPU's."""
    slices = (part for gpu in node.gpus if gpu.uuid == event.gpu for part in gpu.slices)
    named = [part.uuid for part in slices if part.gpu_instance == event.gpu_instance]
    return named if named and event.gpu_instance is not None else [event.gpu]


def cleared(health: Health, uuids: Iterable[str]) -> Health:
    return health | {uuid: Record(ecc_errors=health[uuid].ecc_errors) for uuid in uuids if uuid in health}


def step(
    health: Health,
    settings: Settings,
    node: Node,
    events: Iterable[Event],
    readings: dict[str, Reading] | None,
    now: float,
    hold_down: float = HOLD_DOWN_SECONDS,
) -> Health:
    """`readings` is None when there has been no new poll: nothing recovers on old evidence."""
    update = _HealthUpdate(health, settings, now, hold_down)
    gpus = {gpu.uuid: gpu for gpu in node.gpus}
    # XIDs come first, since one may explain an ECC error.
    for event in sorted(events, key=lambda event: event.xid is None):
        update.apply_event(event, node)
    for gpu in node.gpus:
        update.follow_layout(gpu)
    if readings:
        present = {part.uuid for gpu in node.gpus for part in gpu.slices} | gpus.keys()
        update.note_reset(update.records.keys() - present)
        for uuid in readings.keys() & gpus.keys():
            update.apply_reading(gpus[uuid], readings[uuid])
    return {uuid: record for uuid, record in update.records.items() if record != Record()}


class _HealthUpdate:
    def __init__(self, health: Health, settings: Settings, now: float, hold_down: float) -> None:
        self._settings = settings
        self._now = now
        self._hold_down = hold_down
        self.records = {
            uuid: replace(
                record, causes=tuple(cause for cause in record.causes if xids.counts(cause, settings))
            )
            for uuid, record in health.items()
        }

    def apply_event(self, event: Event, node: Node) -> None:
        if event.xid in xids.MEMORY_XIDS:
            self._set(event.gpu, ecc_explained_until=self._now + _EXPLAINED_SECONDS)
        for uuid in hit_by(event, node):
            if event.xid is not None:
                self._add_fault(uuid, str(event.xid))
            elif not self._is_ecc_explained(event.gpu):
                self._add_fault(uuid, Kind.ECC)
                self._set(uuid, has_ecc_event=Kind.ECC in self._record(uuid).causes)

    def follow_layout(self, gpu: Gpu) -> None:
        """The fault of a slice that is gone passes to its GPU, since a new layout is no reset."""
        slices = {part.uuid for part in gpu.slices}
        for uuid, record in list(self.records.items()):
            if uuid in slices and record.causes:
                self._set(uuid, parent=gpu.uuid)
            elif uuid not in slices and record.parent == gpu.uuid:
                self._inherit(gpu.uuid, self.records.pop(uuid))

    def apply_reading(self, gpu: Gpu, reading: Reading) -> None:
        uuids = [gpu.uuid, *(part.uuid for part in gpu.slices)]
        if reading.hung:
            self._add_fault(gpu.uuid, Kind.HUNG)
            return
        if reading.lost:
            self._add_fault(gpu.uuid, Kind.LOST)
            self.note_reset(uuids)
            return
        before = self._record(gpu.uuid)
        if reading.ecc_errors is not None:
            self._set(gpu.uuid, ecc_errors=reading.ecc_errors)
            if reading.ecc_errors < before.ecc_errors:
                self.note_reset(uuids)  # only a reset lowers the counter
            # A contained error raises the count too, so a driver that gives a recovery action knows better.
            is_judged = reading.recovery_action is not None or self._is_ecc_explained(gpu.uuid)
            if reading.ecc_errors > before.ecc_errors and not is_judged:
                self._add_fault(gpu.uuid, Kind.ECC)
        cause = xids.cause_of_action(reading.recovery_action)
        if reading.recovery_action is not None:
            self._set(gpu.uuid, awaits_reset=cause == Kind.RECOVERY)
            if before.awaits_reset and cause is None:
                self.note_reset(uuids)
        if cause and xids.counts(cause, self._settings):
            self._add_fault(gpu.uuid, cause)
            return
        for uuid in uuids:
            self._try_recovery(uuid, reading)

    def note_reset(self, uuids: Iterable[str]) -> None:
        for uuid in uuids:
            if self._record(uuid).causes:
                self._set(uuid, went_away=True, well_since=None)

    def _inherit(self, uuid: str, gone: Record) -> None:
        own = self._record(uuid)
        for cause in gone.causes:
            self._add_fault(uuid, cause)
        if gone.has_ecc_event:
            self._set(uuid, has_ecc_event=True)
        if gone.causes and gone.went_away:
            self._set(uuid, went_away=own.went_away or not own.causes)

    def _try_recovery(self, uuid: str, reading: Reading) -> None:
        record = self._record(uuid)
        if not record.causes:
            return
        action = reading.recovery_action
        ended = tuple(cause for cause in record.causes if record.went_away or xids.is_over(cause, action))
        self._set(uuid, ended=ended)
        if ended != record.causes:
            self._set(uuid, well_since=None)
        elif record.well_since is None:
            self._set(uuid, well_since=self._now)
        elif self._now >= record.well_since + _wait(record, self._hold_down):
            self._set(uuid, causes=(), ended=(), went_away=False, well_since=None)
            self._set(uuid, has_ecc_event=False, struck_at=self._now)

    def _add_fault(self, uuid: str, cause: str) -> None:
        if not xids.counts(cause, self._settings):
            return
        record = self._record(uuid)
        # A burst of XIDs is one fault. A flap is a fault after a recovery or a return.
        has_returned = record.well_since is not None and (record.went_away or cause == Kind.HUNG)
        if not record.causes or has_returned:
            recent = record.strikes if self._now - record.struck_at < _FLAP_SECONDS else 0
            self._set(uuid, strikes=recent + 1, struck_at=self._now)
        causes = tuple(dict.fromkeys((*record.causes, cause)))
        self._set(uuid, ended=tuple(other for other in record.ended if other != cause))
        # A GPU may hang while it is being reset, which does not undo the reset.
        self._set(uuid, causes=causes, went_away=record.went_away and cause == Kind.HUNG, well_since=None)

    def _is_ecc_explained(self, uuid: str) -> bool:
        return self._now < self._record(uuid).ecc_explained_until

    def _record(self, uuid: str) -> Record:
        return self.records.get(uuid) or Record()

    def _set(self, uuid: str, **changes: object) -> None:
        self.records[uuid] = replace(self._record(uuid), **changes)  # type: ignore[arg-type]
