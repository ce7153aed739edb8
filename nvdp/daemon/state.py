"""The state folder. Losing it costs a warning, never the node."""

import logging
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from nvdp.planning.facts import ServedAs
from nvdp.planning.health import Record
from nvdp.support import stored
from nvdp.support.files import read_text, replace_file

log = logging.getLogger(__name__)
T = TypeVar("T")
VERSION = 1


def boot_id() -> str:
    return (read_text(Path("/proc/sys/kernel/random/boot_id")) or "").strip()


@dataclass(frozen=True)
class SavedHealth:
    boot: str
    records: dict[str, Record] = field(default_factory=dict)


@dataclass(frozen=True)
class SavedForms:
    boot: str
    kubelet: str
    forms: dict[str, ServedAs] = field(default_factory=dict)


class StateFile(Generic[T]):
    def __init__(self, path: Path, kind: type[T]) -> None:
        self._path, self._kind = path, kind
        self._saved: Any = None
        self._failing = False

    def load(self) -> T | None:
        try:
            self._saved = loaded = stored.decode(self._kind, self._path.read_bytes(), VERSION)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            log.warning("cannot read %s, so starting without it: %s", self._path, error)
            return None
        return loaded

    def save(self, record: T) -> None:
        """Cheap when nothing has changed. A failed write is tried again at the next call."""
        if record == self._saved:
            return
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            replace_file(self._path, stored.encode(record, VERSION), 0o600)
            self._saved, self._failing = record, False
        except OSError as error:
            if not self._failing:
                fix = "a restart would forget it; give --state-dir a writable folder with room"
                log.warning("cannot write %s (%s): %s", self._path, error.strerror, fix)
            self._failing = True
