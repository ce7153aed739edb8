"""Tells when the config on disk has changed and has come to rest."""

import fcntl
import os
import signal
import time
from collections.abc import Callable
from pathlib import Path

from nvdp.daemon import config_files
from nvdp.daemon.config_files import Source
from nvdp.daemon.watch import FolderWatch
from nvdp.support.errors import InputError

OnDisk = Source | tuple[str, ...]  # the content, or why there is none
_POLL_SECONDS, _LATEST_SECONDS = 1.5, 5.0
_NO_FOLDER_SECONDS = 0.15
_REST_SECONDS = 0.04
_OPEN_FILE_SECONDS = 10.0


class ConfigWatch:
    def __init__(self, path: Path | None, wake: Callable[[], None]) -> None:
        self._path, self._wake = path, wake
        self._watch = FolderWatch(self._on_event)
        self._names: set[str] | None = None  # None: every key of the folder counts
        self._unclosed = False
        self._changed_at = self._polled_at = 0.0
        self.settled = self._latest = self._read()
        self.due = 0.0

    def poll(self) -> None:
        """Call it by `due`. Waking up costs more than reading, so the slow poll rides on other wake-ups."""
        now = time.monotonic()
        if now < min(self.due, self._polled_at + _POLL_SECONDS):
            return
        self._polled_at, self.due = now, now + _LATEST_SECONDS
        self._follow()
        if self._path and not os.path.isdir(self._path.parent if self._names else self._path):
            self.due = now + _NO_FOLDER_SECONDS  # no event will tell of its return
        # The first half of a file is often a valid config, so wait until its writer has closed it.
        # Asked before the read: a writer may finish just after it.
        writing = self._latest != self.settled and self._is_being_written()
        before, self._latest = self._latest, self._read()
        if self._latest != before:
            self._changed_at = now
        if now - self._changed_at >= (_OPEN_FILE_SECONDS if writing else _REST_SECONDS):
            self.settled = self._latest
        elif self._latest != self.settled:
            self.due = now + _REST_SECONDS

    def hurry(self) -> None:
        self.due = 0.0
        self._wake()

    def stop(self) -> None:
        self._watch.stop()

    def _read(self) -> OnDisk:
        try:
            return config_files.read(self._path, pipes=False)
        except InputError as error:
            return error.problems

    def _is_being_written(self) -> bool:
        """The kernel refuses a read lease on a file that is open for writing. Where nvdp may not ask for
        one, events stand in; they are second best because a chmod looks like a write with no close."""
        try:
            for name in self._latest.files if isinstance(self._latest, Source) else ():
                with Path(self._path or "", name).open("rb") as file:
                    fcntl.fcntl(file, fcntl.F_SETSIG, signal.SIGURG)  # the default, SIGIO, would kill
                    fcntl.fcntl(file, fcntl.F_SETLEASE, fcntl.F_RDLCK)
        except BlockingIOError:
            return True
        except OSError:
            return self._unclosed
        return False

    def _follow(self) -> None:
        if self._path is None:
            return
        path, target = self._path.absolute(), Path(os.path.realpath(self._path))
        if os.path.isdir(path):
            self._names, folders = None, {path}
        else:
            # A ConfigMap update names no key: it is a move onto ..data beside them.
            self._names, folders = {path.name, target.name}, {path.parent}
            if not target.parent.name.startswith(".."):
                folders.add(target.parent)
        self._watch.follow(folders)

    def _on_event(self, kind: str, name: str) -> None:
        if name == "..data" or (name in self._names if self._names else not name.startswith(".")):
            self._unclosed = kind == "modified"
            self.hurry()
