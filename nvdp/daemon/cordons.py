"""This module stores the cordons, with which an operator takes one card out of service.

They are kept by UUID, because indices change at a reboot.
"""

import threading
from dataclasses import dataclass, field
from pathlib import Path

from nvdp.support.reasons import Reason
from nvdp.support.state_file import StateFile


@dataclass(frozen=True)
class SavedCordons:
    """cordons.json"""

    reasons: dict[str, str] = field(default_factory=dict)


class CordonStore:
    def __init__(self, durable_dir: Path) -> None:
        self._file = StateFile(durable_dir / "cordons.json", SavedCordons, durable=True)
        self._lock = threading.Lock()
        self._changed = False
        self.reasons = (self._file.load() or SavedCordons()).reasons  # replaced, never changed

    def cordon(self, uuid: str, reason: str) -> None:
        with self._lock:
            self.reasons = self.reasons | {uuid: reason}
            self._changed = True

    def uncordon(self, uuid: str) -> None:
        with self._lock:
            self.reasons = {other: reason for other, reason in self.reasons.items() if other != uuid}
            self._changed = True

    def save(self) -> Reason | None:
        """Gives the reason if the cordons would not outlive a reboot."""
        with self._lock:
            if self._changed:
                self._file.save(SavedCordons(self.reasons))
            return self._file.problem
