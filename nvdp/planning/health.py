"""Health as one pure step over events, readings and time, kept for each GPU and slice."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

from nvdp.config.settings import Settings
from nvdp.model import Event, Gpu, Node, Reading
from nvdp.planning import xids

HOLD_DOWN_SECONDS = 10.0
_LONGEST_HOLD_DOWN = 600.0
_FLAP_SECONDS = 3600.0
_EXPLAINED_SECONDS = 10.0


@dataclass(frozen=True)
class Record:
    causes: tuple[str, ...] = ()
    went_away: bool = False
    well_since: float | None = None
    strikes: int = 0
    struck_at: float = 0.0
    ecc_errors: int = 0
    ecc_explained_until: float = 0.0


Health = dict[str, Record]


def faults(health: Health) -> dict[str, str]:
    return {uuid: ", ".join(map(xids.describe, r.causes)) for uuid, r in health.items() if r.causes}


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
    ward = _Ward(health, settings, now)
    gpus = {gpu.uuid: gpu for gpu in node.gpus}
    for event in sorted(events, key=lambda event: event.xid is None):
        ward.hear(event, gpus.get(event.gpu))
    if readings is not None:
        present = {part.uuid for gpu in node.gpus for part in gpu.slices} | gpus.keys()
        ward.saw_leave(ward.health.keys() - present)
        for uuid in readings.keys() & gpus.keys():
            ward.read(gpus[uuid], readings[uuid], hold_down)
    return {uuid: record for uuid, record in ward.health.items() if record != Record()}


class _Ward:
    def __init__(self, health: Health, settings: Settings, now: float) -> None:
        self._settings, self._now = settings, now
        self.health = {
            uuid: replace(record, causes=tuple(c for c in record.causes if xids.counts(c, settings)))
            for uuid, record in health.items()
        }

    def hear(self, event: Event, gpu: Gpu | None) -> None:
        slices = gpu.slices if gpu and event.gpu_instance is not None else ()
        named = [part.uuid for part in slices if part.gpu_instance == event.gpu_instance]
        if event.xid in xids.MEMORY_XIDS:
            self._update(event.gpu, ecc_explained_until=self._now + _EXPLAINED_SECONDS)
        if event.xid is not None or not self._explained(event.gpu):
            for uuid in named or [event.gpu]:
                self._strike(uuid, xids.ECC if event.xid is None else str(event.xid))

    def read(self, gpu: Gpu, reading: Reading, hold_down: float) -> None:
        parts = [gpu.uuid, *(part.uuid for part in gpu.slices)]
        if reading.lost:
            self._strike(gpu.uuid, xids.LOST)
            self.saw_leave(parts)
            return
        if reading.ecc_errors is not None:
            before = self._record(gpu.uuid).ecc_errors
            self._update(gpu.uuid, ecc_errors=reading.ecc_errors)
            if reading.ecc_errors < before:
                self.saw_leave(parts)  # only a reset lowers the counter
            elif reading.ecc_errors > before and not self._explained(gpu.uuid):
                self._strike(gpu.uuid, xids.ECC)
        if reading.recovery_action and xids.counts(xids.RECOVERY, self._settings):
            self._strike(gpu.uuid, xids.RECOVERY)
            return
        for uuid in parts:
            self._mend(uuid, reading, hold_down)

    def saw_leave(self, uuids: Iterable[str]) -> None:
        for uuid in uuids:
            if self._record(uuid).causes:
                self._update(uuid, went_away=True, well_since=None)

    def _mend(self, uuid: str, reading: Reading, hold_down: float) -> None:
        record = self._record(uuid)
        if not record.causes:
            return
        wait = min(hold_down * 2 ** min(record.strikes - 1, 20), _LONGEST_HOLD_DOWN)
        if not record.went_away and reading.recovery_action != 0:
            self._update(uuid, well_since=None)
        elif record.well_since is None:
            self._update(uuid, well_since=self._now)
        elif self._now - record.well_since >= wait:
            self._update(uuid, causes=(), went_away=False, well_since=None, struck_at=self._now)

    def _strike(self, uuid: str, cause: str) -> None:
        if not xids.counts(cause, self._settings):
            return
        record = self._record(uuid)
        # A burst of XIDs is one fault. A flap is a fault after a recovery or a return.
        if not record.causes or (record.went_away and record.well_since is not None):
            recent = record.strikes if self._now - record.struck_at < _FLAP_SECONDS else 0
            self._update(uuid, strikes=recent + 1, struck_at=self._now)
        causes = tuple(dict.fromkeys((*record.causes, cause)))
        self._update(uuid, causes=causes, went_away=False, well_since=None)

    def _explained(self, uuid: str) -> bool:
        return self._now < self._record(uuid).ecc_explained_until

    def _record(self, uuid: str) -> Record:
        return self.health.get(uuid) or Record()

    def _update(self, uuid: str, **changes: object) -> None:
        self.health[uuid] = replace(self._record(uuid), **changes)  # type: ignore[arg-type]
