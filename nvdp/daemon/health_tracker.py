"""This module carries the GPUs' health from pass to pass and across restarts. The steps are in planning."""

import logging
import threading
from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from math import inf
from pathlib import Path

from nvdp.config.settings import Settings
from nvdp.hardware.driver.interface import GpuInventory
from nvdp.model import Event, FailedCheck, Node
from nvdp.planning.faults import checks, health, xids
from nvdp.planning.faults.fault import Fault
from nvdp.support.state_file import StateFile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedHealth:
    """health.json"""

    boot: str
    records: dict[str, health.Record] = field(default_factory=dict)
    # Apart from the records, since a release without checks would take their names for XIDs.
    check_records: checks.CheckRecords = field(default_factory=dict)


class HealthTracker:
    def __init__(self, state_dir: Path, boot: str, hold_down: float) -> None:
        self.xid_counts: Counter[tuple[str, int]] = Counter()
        self.application_xids: Counter[tuple[str, int]] = Counter()
        self.failed_checks: tuple[FailedCheck, ...] = ()
        self.due_at = inf  # from then on, even a poll that finds nothing new can change the faults
        self.file = StateFile(state_dir / "health.json", SavedHealth)
        self._boot = boot
        self._hold_down = hold_down
        saved = self.file.load()
        saved = saved if saved and saved.boot == boot else SavedHealth(boot)
        self._health = saved.records
        self._checks = saved.check_records
        self._inventory = GpuInventory()
        self._checked_readings: object = None  # polls that find nothing new share one object
        self._lock = threading.Lock()

    def update(
        self, settings: Settings, inventory: GpuInventory, events: list[Event], now: float
    ) -> dict[str, Fault]:
        """The faults as of now, by UUID."""
        self._count_xids(settings, inventory.node, events)
        with self._lock:
            readings = None if inventory is self._inventory else inventory.readings
            self._inventory = inventory
            self._health = health.step(
                self._health, settings, inventory.node, events, readings, now, self._hold_down
            )
            if readings and (readings is not self._checked_readings or checks.has_problem(self._checks)):
                self._checks = checks.step(self._checks, inventory.node, readings, now)
                self._checked_readings = readings
            self.file.save(SavedHealth(self._boot, self._health, self._checks))
            if readings:
                times = (
                    *health.recovery_times(self._health, self._hold_down),
                    *checks.report_times(self._checks),
                )
                self.due_at = min((at for at in times if at > now), default=inf)
            self.failed_checks = self._failed_checks(settings)
        return self.faults(settings)

    def faults(self, settings: Settings) -> dict[str, Fault]:
        """Those of the last update, where these settings choose the checks that withdraw."""
        with self._lock:
            faults = health.faults(self._health, self._inventory.readings)
            return _with_checks(faults, (each for each in self._failed_checks(settings) if each.withdraws))

    def clear(self, uuids: Collection[str]) -> dict[str, str]:
        """Forget the faults of these GPUs and slices, and say for each what was forgotten."""
        with self._lock:
            faults = {uuid: fault for uuid, fault in health.faults(self._health).items() if uuid in uuids}
            self._health = health.cleared(self._health, faults)
            self._checks = checks.accepted(self._checks, uuids)
            self._checked_readings = None
            failing = [failed for failed in self.failed_checks if failed.uuid in uuids]
        accepted = (failed for failed in failing if failed.check in checks.LINK_CHECKS)
        words = {uuid: str(fault) for uuid, fault in _with_checks(faults, accepted).items()}
        for uuid, fault in words.items():
            log.info("cleared by hand: %s on %s", fault, uuid)
        for failed in failing:
            if failed.check not in checks.LINK_CHECKS:
                cleared = words.get(failed.uuid, "nothing")
                words[failed.uuid] = f"{cleared}; the driver still says that {failed.problem}"
        return words

    def _failed_checks(self, settings: Settings) -> tuple[FailedCheck, ...]:
        node, missing = self._inventory.node, self._inventory.missing
        withdrawing = () if xids.are_all_disabled(settings) else settings.withdraw_for
        return tuple(checks.failed(self._checks, node, missing, withdrawing, settings.ignore_checks))

    def _count_xids(self, settings: Settings, node: Node, events: list[Event]) -> None:
        new = Counter((event.gpu, event.xid) for event in events if event.xid is not None)
        for gpu, xid in new:
            if xids.counts(str(xid), settings):
                log.warning("XID %d on %s", xid, gpu)
            elif (gpu, xid) not in self.xid_counts:
                log.info("XID %d on %s withdraws nothing; further ones are only counted", xid, gpu)
        if new:  # each becomes a new object, because reports read the old one
            self.xid_counts = self.xid_counts + new
            self.application_xids = self.application_xids + Counter(
                (uuid, event.xid)
                for event in events
                if event.xid
                and event.xid in xids.APPLICATION_XIDS
                and not xids.counts(str(event.xid), settings)
                for uuid in health.hit_by(event, node)
            )


def _with_checks(faults: dict[str, Fault], failed_checks: Iterable[FailedCheck]) -> dict[str, Fault]:
    for failed in failed_checks:
        earlier = faults[failed.uuid].causes if failed.uuid in faults else ()
        faults = faults | {failed.uuid: Fault((*earlier, checks.cause_of(failed)))}
    return faults
