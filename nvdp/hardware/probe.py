"""Asks after withdrawn GPUs from a short-lived process.

NVML lets go of a GPU only on shutdown, and events are lost while it is down. Another process can look
and leave while the daemon keeps watching the other GPUs, and can hang on a sick GPU at no cost.
"""

import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, field

from nvdp.hardware import nvml, readings
from nvdp.model import Reading
from nvdp.support import stored

_VERSION = 1
_PATIENCE_SECONDS = 30.0
_EAGER_SECONDS, _EAGER_PAUSE, _PAUSE = 120.0, 1.0, 9.0


@dataclass(frozen=True)
class Answer:
    reading: Reading
    uuid: str | None = None
    mig: bool | None = None
    mig_pending: bool = False


@dataclass(frozen=True)
class Findings:
    count: int | None = None
    answers: dict[str, Answer] = field(default_factory=dict)  # by index


class Prober:
    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None
        self._asked: list[str] = []
        self._first_at = self._started_at = 0.0

    def findings(self, driver_roots: tuple[str, str], indices: list[int]) -> Findings | None:
        """What the last probe found, once. Starts the next one when it is due, and never waits."""
        asked, now, found = [*driver_roots, *map(str, indices)], time.monotonic(), None
        if asked != self._asked:
            self.cancel()
            self._asked, self._first_at = asked, now
        if self._process and self._process.poll() is None:
            if now - self._started_at > _PATIENCE_SECONDS:
                self._process.kill()
            return None
        if self._process:
            output, _ = self._process.communicate()
            if self._process.returncode == 0 and self._started_at >= self._first_at:
                found = stored.decode(Findings, output[output.rfind(b'{\n "version"') :], _VERSION)
            self._process = None
        if now - self._started_at >= (_EAGER_PAUSE if now - self._first_at < _EAGER_SECONDS else _PAUSE):
            self._started_at = now
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", __name__, *asked],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
            )
        return found

    def cancel(self) -> None:
        self._asked = []
        if self._process:
            self._process.kill()
            if self._process.poll() is not None:
                self._process.communicate()
                self._process = None


def _answer(index: int) -> Answer:
    try:
        handle = nvml.call("DeviceGetHandleByIndex", index)
        return Answer(readings.read(handle), nvml.call("DeviceGetUUID", handle), *readings.mig_mode(handle))
    except nvml.Failure:
        return Answer(Reading(lost=True))


def _look(driver_roots: list[str], indices: list[str]) -> Findings:
    try:
        nvml.start(*driver_roots)
        return Findings(nvml.call("DeviceGetCount"), {index: _answer(int(index)) for index in indices})
    except (nvml.NoDriver, nvml.Failure):
        return Findings(None, dict.fromkeys(indices, Answer(Reading(lost=True))))
    finally:
        nvml.stop()


if __name__ == "__main__":
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # the daemon may have been killed meanwhile
    print(stored.encode(_look(sys.argv[1:3], sys.argv[3:]), _VERSION))
