"""This module reads the config once an edit has come to rest, since half a file is often a valid config."""

import fcntl
import os
import signal
from pathlib import Path

from nvdp.daemon.config import config_files
from nvdp.daemon.config.config_files import OnDisk, Source
from nvdp.daemon.folder_watch import FolderWatch
from nvdp.support.errors import InputError
from nvdp.support.workers import Workers

POLL_SECONDS = 5.0  # some file systems give no events
_NO_FOLDER_SECONDS = 0.15
_REST_SECONDS = 0.04
_OPEN_FILE_SECONDS = 10.0


class ConfigWatch:
    def __init__(self, path: Path | None, workers: Workers) -> None:
        self.due = 0.0  # call `poll` by then
        self._path = path
        self._workers = workers
        self._watch = FolderWatch(self._on_event)
        self._names: set[str] | None = None  # None: every key of the folder counts
        self._unclosed = False
        self._changed_at = 0.0
        self._latest = self._read()
        self._settled = self._latest

    def settled(self) -> OnDisk:
        return self._settled

    def poll(self) -> None:
        now = self._workers.clock()
        if now < self.due:
            return
        self.due = now + POLL_SECONDS
        self._follow()
        if self._path and not os.path.isdir(self._path.parent if self._names else self._path):
            self.due = now + _NO_FOLDER_SECONDS  # no event will tell of its return
        # This is asked before the read, because a writer may finish just after it.
        is_being_written = self._latest != self._settled and self._is_being_written()
        before = self._latest
        self._latest = self._read()
        if self._latest != before:
            self._changed_at = now
        if now - self._changed_at >= (_OPEN_FILE_SECONDS if is_being_written else _REST_SECONDS):
            self._settled = self._latest
        elif self._latest != self._settled:
            self.due = now + _REST_SECONDS

    def poll_now(self) -> None:
        self.due = 0.0
        self._workers.wake("the config file")

    def stop(self) -> None:
        self._watch.stop()

    def _read(self) -> OnDisk:
        try:
            return config_files.read(self._path, pipes=False)
        except InputError as error:
            return error.problems

    def _is_being_written(self) -> bool:
        """The kernel refuses a read lease on a file that is open for writing.

        Where nvdp may not ask for one, events stand in. They are second best, because a chmod looks like a
        write with no close.
        """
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
        path = self._path.absolute()
        if os.path.isdir(path):
            self._names = None
            self._watch.follow({path})
            return
        # A ConfigMap update names no key: it is a move onto ..data beside them.
        target = Path(os.path.realpath(path))
        self._names = {path.name, target.name}
        is_config_map = target.parent.name.startswith("..")
        self._watch.follow({path.parent} if is_config_map else {path.parent, target.parent})

    def _on_event(self, kind: str, name: str) -> None:
        if name == "..data" or (name in self._names if self._names else not name.startswith(".")):
            self._unclosed = kind == "modified"
            self.poll_now()
