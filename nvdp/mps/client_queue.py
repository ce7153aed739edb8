"""This module follows a control daemon's log, to learn which clients wait for a server of their own user.

A daemon that serves one user ID at a time leaves the others' clients hanging in cuInit. No command lists
them, so the log is the only sign.
"""

import os
import re
from contextlib import suppress
from pathlib import Path

_LINE = re.compile(
    rb"^\[[^]\n]*\] (?:NEW CLIENT (?P<pid>\d{1,9}) from user (?P<user>\d{1,10}): Server is not ready"
    rb"|Starting new server \d+ for user (?P<served>\d{1,10})"
    rb"|(?P<ready>NEW SERVER \d+: Ready)"
    rb"|Starting control daemon)",
    re.MULTILINE,
)


class ClientQueue:
    def __init__(self, log: Path) -> None:
        self._log = log
        self._offset = 0
        self._served: int | None = None  # the user of the latest server
        self._waiting: set[tuple[int, int]] = set()  # PID and user; the PID is 0 if the daemon cannot see it

    def read(self) -> None:
        """Takes in what has been logged since the last call."""
        with suppress(OSError), self._log.open("rb") as log:
            if log.seek(0, os.SEEK_END) < self._offset:  # it has been trimmed
                self._offset = 0
            log.seek(self._offset)
            whole_lines, end, _ = log.read().rpartition(b"\n")
            self._offset += len(whole_lines + end)
            for line in _LINE.finditer(whole_lines):
                self._note(line)

    def users(self) -> tuple[int, ...]:
        """Of the clients that still wait."""
        self._waiting = {
            (pid, user) for pid, user in self._waiting if not pid or Path(f"/proc/{pid}").exists()
        }
        return tuple(sorted({user for _, user in self._waiting}))

    def _note(self, line: re.Match[bytes]) -> None:
        if line["pid"]:
            self._waiting.add((int(line["pid"]), int(line["user"])))
        elif line["served"]:
            self._served = int(line["served"])
        elif line["ready"]:
            # One with no PID may have ended long ago, and must not keep the replicas away for good.
            self._waiting = {(pid, user) for pid, user in self._waiting if pid and user != self._served}
        else:
            self._waiting = set()
