"""This module starts one NVML child and passes on what it says. No method blocks, whatever the child does."""

import errno
import os
import signal
import subprocess
import sys
from collections.abc import Callable
from contextlib import suppress

from nvdp.hardware.driver import messages
from nvdp.hardware.driver.messages import ChildMessage, Request
from nvdp.hardware.driver.supervision_state import Ended
from nvdp.hardware.use.samples import Sample
from nvdp.support.workers import NEVER, Workers

_EXIT_SECONDS = 0.2  # from the end of its output


class ChildProcess:
    def __init__(self, workers: Workers, deliver: Callable[[ChildMessage | Sample | Ended], None]) -> None:
        """A job of its own calls `deliver`. Raises OSError."""
        self._deliver = deliver
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "nvdp.hardware.child.request_loop"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ
            | {"PYTHONPATH": os.pathsep.join(sys.path)},  # the same nvdp, even if not installed
            process_group=0,  # a terminal's signals are for the daemon, which ends the child itself
        )
        assert self._process.stdin and self._process.stdout
        self.pid = self._process.pid
        self._input = self._process.stdin
        self._output = self._process.stdout
        os.set_blocking(self._input.fileno(), False)
        try:
            self._reader = workers.side_job("driver-reader", self._read)
        except RuntimeError as error:  # the pod's PID limit counts threads too
            self._process.kill()
            self._process.communicate()
            raise OSError(errno.EAGAIN, str(error)) from error

    def send(self, request: Request) -> None:
        with suppress(OSError):  # the reader notices that it has ended
            os.write(self._input.fileno(), messages.encode(request))

    def kill(self) -> None:
        self._process.kill()

    def close(self) -> None:
        """A child that still runs ends when its input does."""
        self._input.close()
        self._reader.stop()

    def _read(self, now: float) -> float:
        for line in self._output:
            if line.endswith(b"\n"):  # its end can cut the last one short
                self._deliver(messages.CHILD_MESSAGES.decode(line))
        self._output.close()
        try:
            self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            self._deliver(Ended("its output closed", is_gone=False))
        self._deliver(_ending(self._process.wait()))
        return NEVER


def _ending(status: int) -> Ended:
    if status >= 0:
        return Ended(f"exit status {status}")
    names = {number.value: number.name for number in signal.Signals}
    is_from_outside = -status in (signal.SIGKILL, signal.SIGTERM)  # as from the OOM killer
    return Ended(names.get(-status, f"signal {-status}"), is_crash=not is_from_outside)
