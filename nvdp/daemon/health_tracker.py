"""This module carries the GPUs' health from pass to pass and across restarts. The step is in planning."""

import logging
import threading
from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field
from pathlib import Path

from nvdp.config.settings import Settings
from nvdp.hardware.driver.interface import GpuInventory
from nvdp.model import Event
from nvdp.planning.faults import health, xids
from nvdp.support.state_file import StateFile

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class SavedHealth:
    """health.json"""

    boot: str
    records: dict[str, health.Record] = field(default_factory=dict)


class HealthTracker:
    def __init__(self, state_dir: Path, boot: str, hold_down: float) -> None:
        self.xid_counts: Counter[tuple[str, int]] = Counter()
        self.file = StateFile(state_dir / "health.json", SavedHealth)
        self._boot = boot
        self._hold_down = hold_down
        saved = self.file.load()
        self._health = saved.records if saved and saved.boot == boot else {}
        self._inventory: GpuInventory | None = None
        self._lock = threading.Lock()

    def update(
        self, settings: Settings, inventory: GpuInventory, events: list[Event], now: float
    ) -> dict[str, str]:
        """The faults as of now, by UUID."""
        self._count_xids(settings, events)
        with self._lock:
            readings = None if inventory is self._inventory else inventory.readings
            self._inventory = inventory
            self._health = health.step(
                self._health, settings, inventory.node, events, readings, now, self._hold_down
            )
            self.file.save(SavedHealth(self._boot, self._health))
            return health.faults(self._health)

    def clear(self, uuids: Collection[str]) -> dict[str, str]:
        """Forget the faults of these GPUs and slices, and give them."""
        with self._lock:
            faults = {uuid: fault for uuid, fault in health.faults(self._health).items() if uuid in uuids}
            self._health = health.cleared(self._health, faults)
        for uuid, fault in faults.items():
            log.info("cleared by hand: %s on %s", fault, uuid)
        return faults

    def _count_xids(self, settings: Settings, events: list[Event]) -> None:
        new = Counter((event.gpu, event.xid) for event in events if event.xid is not None)
        for gpu, xid in new:
            if xids.counts(str(xid), settings):
                log.warning("XID %d on %s", xid, gpu)
            elif (gpu, xid) not in self.xid_counts:
                log.info("XID %d on %s withdraws nothing; further ones are only counted", xid, gpu)
        if new:
            self.xid_counts = self.xid_counts + new  # a new object, because scrapes read the old one
