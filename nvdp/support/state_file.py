"""This module loads and saves a state file, which holds what the daemon must not forget when it restarts.

Losing one costs only a warning.
"""

import logging
from pathlib import Path
from typing import Generic, TypeVar

from nvdp.support import stored
from nvdp.support.files import read_text, replace_file
from nvdp.support.reasons import Reason, ReasonType

log = logging.getLogger(__name__)
T = TypeVar("T")
VERSION = 1

STATE_NOT_SAVED = ReasonType(
    "StateNotSaved",
    "cannot write {path} ({error}): {loss} would forget it; {fix}",
    "nvdp serves on, and tries the write again on each pass. Until it succeeds, what the file holds is kept "
    "only in memory.",
)


def boot_id() -> str:
    return (read_text(Path("/proc/sys/kernel/random/boot_id")) or "").strip()


class StateFile(Generic[T]):
    """A durable one lies beside the kubelet's socket, and outlives a reboot."""

    def __init__(self, path: Path, kind: type[T], *, durable: bool = False) -> None:
        self.problem: Reason | None = None  # why the last write failed
        self._path = path
        self._kind = kind
        self._durable = durable
        self._saved: T | None = None

    def load(self) -> T | None:
        try:
            self._saved = stored.decode(self._kind, self._path.read_bytes(), VERSION)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            log.warning("cannot read %s, so starting without it: %s", self._path, error)
            return None
        return self._saved

    def save(self, record: T) -> None:
        """Cheap when nothing has changed. A failed write is tried again at the next call."""
        self.problem = None
        if record == self._saved:
            return
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            replace_file(self._path, stored.encode(record, VERSION), 0o600, durable=self._durable)
            self._saved = record
        except OSError as error:
            loss = "a reboot" if self._durable else "a restart"
            fix = (
                "make room in that folder"
                if self._durable
                else "give --state-dir a writable folder with room"
            )
            self.problem = STATE_NOT_SAVED(path=str(self._path), error=error.strerror, loss=loss, fix=fix)
