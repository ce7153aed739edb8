"""This module loads and saves a state file, which holds what the daemon must not forget when it restarts.

Losing one costs only a warning.
"""

import logging
import os
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Generic, TypeVar

from nvdp.support import stored
from nvdp.support.errors import one_line
from nvdp.support.files import identity, read_text, replace_file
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
STATE_UNREADABLE = ReasonType(
    "StateUnreadable",
    "nvdp could not read {path}, and serves without what it holds{cause}; look at it, and then delete it",
    "The file is damaged, or a later release wrote it. nvdp never writes over it, but moves it aside when it "
    "needs the name. For `cordons.json`, the GPUs in it are in service again until you cordon them anew.",
)
_KEPT = ".unreadable-"


def kept_files(*folders: Path) -> list[Reason]:
    """A warning for each file that was moved aside, by this process or an earlier one."""
    paths = []
    for folder in dict.fromkeys(folders):
        with suppress(OSError):
            paths += [folder / name for name in os.listdir(folder) if _KEPT in name]
    return [STATE_UNREADABLE(path=str(path), cause="") for path in sorted(paths)]


def boot_id() -> str:
    return (read_text(Path("/proc/sys/kernel/random/boot_id")) or "").strip()


class StateFile(Generic[T]):
    """A durable one lies beside the kubelet's socket, and outlives a reboot."""

    def __init__(self, path: Path, kind: type[T], *, durable: bool = False) -> None:
        self._unsaved: Reason | None = None  # why the last write failed
        self._unreadable: Reason | None = None
        self._path = path
        self._kind = kind
        self._durable = durable
        self._saved: T | None = None

    @property
    def problem(self) -> Reason | None:
        return self._unsaved or (
            self._unreadable if self._unreadable and os.path.lexists(self._path) else None
        )

    @property
    def written_at(self) -> int:
        version = identity(self._path)
        return version[1] if version else 0

    def load(self) -> T | None:
        try:
            self._saved = stored.decode(self._kind, self._path.read_bytes(), VERSION)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except (OSError, ValueError) as error:
            self._unreadable = STATE_UNREADABLE(path=str(self._path), cause=f" ({one_line(str(error))})")
            log.info("starting without %s: %s", self._path, error)
            return None
        return self._saved

    def save(self, record: T) -> None:
        """Cheap when nothing has changed. A failed write is tried again at the next call."""
        self._unsaved = None
        if record == self._saved:
            return
        try:
            self._path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            self._keep_unreadable()
            replace_file(self._path, stored.encode(record, VERSION), 0o600, durable=self._durable)
            self._saved = record
        except OSError as error:
            loss = "a reboot" if self._durable else "a restart"
            fix = (
                "make room in that folder"
                if self._durable
                else "give --state-dir a writable folder with room"
            )
            self._unsaved = STATE_NOT_SAVED(path=str(self._path), error=error.strerror, loss=loss, fix=fix)

    def _keep_unreadable(self) -> None:
        if self._unreadable:
            names = (Path(f"{self._path}{_KEPT}{number}") for number in count(1))
            with suppress(FileNotFoundError):
                self._path.rename(next(name for name in names if not os.path.lexists(name)))
            self._unreadable = None
