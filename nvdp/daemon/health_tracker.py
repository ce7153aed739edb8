"""Carries health from one step to the next, and across restarts."""

import logging
import threading
import time
from collections import Counter
from pathlib import Path

from nvdp.config import selectors
from nvdp.config.fields import Invalid
from nvdp.config.settings import Settings
from nvdp.daemon.state import SavedHealth, StateFile, boot_id
from nvdp.hardware.driver import GpuInventory
from nvdp.model import Event, Node
from nvdp.planning import health, xids
from nvdp.support.errors import InputError, quoted

log = logging.getLogger(__name__)


class HealthTracker:
    def __init__(self, state_dir: Path, hold_down: float) -> None:
        self._file, self._boot, self._hold_down = (
            StateFile(state_dir / "health.json", SavedHealth),
            boot_id(),
            hold_down,
        )
        saved = self._file.load()
        self._health = saved.records if saved and saved.boot == self._boot else {}
        self._survey: GpuInventory | None = None
        self._lock = threading.Lock()
        self.xid_counts: Counter[tuple[str, int]] = Counter()

    def step(self, settings: Settings, survey: GpuInventory, events: list[Event]) -> dict[str, str]:
        """The faults as of now, by UUID."""
        heard = Counter((event.gpu, event.xid) for event in events if event.xid is not None)
        for gpu, xid in heard:
            if xids.counts(str(xid), settings):
                log.warning("XID %d on %s", xid, gpu)
            elif (gpu, xid) not in self.xid_counts:
                log.info("XID %d on %s withdraws nothing; further ones are only counted", xid, gpu)
        self.xid_counts = self.xid_counts + heard
        with self._lock:
            readings = None if survey is self._survey else survey.readings
            now, self._survey = time.monotonic(), survey
            self._health = health.step(
                self._health, settings, survey.node, events, readings, now, self._hold_down
            )
            self._file.save(SavedHealth(self._boot, self._health))
            return health.faults(self._health)

    def clear(self, target: str) -> dict[str, str]:
        """Forget the faults of one GPU or slice, or of "all". Returns them."""
        with self._lock:
            node = self._survey.node if self._survey else Node()
            chosen = _chosen(target, node)
            found = {uuid: why for uuid, why in health.faults(self._health).items() if uuid in chosen}
            self._health = health.cleared(self._health, found)
        for uuid, why in found.items():
            log.info("cleared by hand: %s on %s", why, uuid)
        return found


def _chosen(target: str, node: Node) -> set[str]:
    try:
        address = None if target == "all" else selectors.address(target)
    except Invalid as problem:
        raise InputError(f'{problem}, nor "all"') from None
    if chosen := {unit.uuid for unit in node.units() if address is None or address.selects(unit)}:
        return chosen
    raise InputError(f"this node has no GPU {quoted(target)}; `nvdp status` lists them")
