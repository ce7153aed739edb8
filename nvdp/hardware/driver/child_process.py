"""This is the daemon's handle on one NVML child. No method blocks, whatever the child does."""

import os
import signal
import subprocess
import time
from contextlib import suppress
from typing import NamedTuple, get_args

import msgspec

from nvdp.hardware.driver import launcher, messages
from nvdp.hardware.driver.messages import (
    Asking,
    ChildMessage,
    Events,
    Poll,
    PollReport,
    Position,
    Reply,
    Request,
    Unchanged,
)

_DECODERS = {kind.__name__.encode(): msgspec.json.Decoder(kind) for kind in get_args(ChildMessage)}
_EXIT_SECONDS = 0.2


class Ending(NamedTuple):
    cause: str
    is_crash: bool


class ChildProcess:
    def __init__(self, poll: Poll) -> None:
        """Starts the child and its first poll. Raises OSError."""
        self._process = launcher.launch()
        assert self._process.stdin and self._process.stdout
        self._input = self._process.stdin
        self._output = self._process.stdout
        os.set_blocking(self._input.fileno(), False)
        os.set_blocking(self._output.fileno(), False)
        self._partial_line = b""

        self.pid = self._process.pid
        self.poll = poll
        self.report: PollReport | None = None  # its latest
        self.has_ended = False
        self.send(poll)

    def fileno(self) -> int:
        return self._output.fileno()

    def send(self, request: Request) -> None:
        self.pending: Request | None = request
        self.asking: Position | None = None  # the GPU that it is in a call to
        self.asked_at = self.heard_at = time.monotonic()
        with suppress(OSError):  # `receive` notices that it has ended
            self._input.write(messages.encode(request))

    def receive(self) -> tuple[Reply | None, list[Events]]:
        """The latest reply, and the events since the last call. Unchanged becomes the report it repeats."""
        reply: Reply | None = None
        events = []
        for message in self._read():
            if isinstance(message, Events):
                events.append(message)
                continue
            self.heard_at = time.monotonic()
            if isinstance(message, Asking):
                self.asking = message.position
                continue
            if isinstance(message, PollReport):
                self.report = message
            reply = self.report if isinstance(message, Unchanged) else message
            self.pending = self.asking = None
        return reply, events

    def _read(self) -> list[ChildMessage]:
        data = self._partial_line
        with suppress(BlockingIOError):
            while chunk := os.read(self.fileno(), 1 << 16):
                data += chunk
            self.has_ended = True
        *lines, self._partial_line = data.split(b"\n")
        parts = (line.partition(b" ") for line in lines)
        return [_DECODERS[name].decode(body) for name, _, body in parts]

    def hung_on(self) -> frozenset[Position]:
        """The GPUs to which it has a call that has not returned."""
        passed_over = self.report.skipped() - set(self.poll.skipped) if self.report else frozenset()
        return passed_over | {self.asking} if self.asking else passed_over

    def ending(self) -> Ending:
        """After `has_ended`."""
        try:
            status = self._process.wait(_EXIT_SECONDS)
        except subprocess.TimeoutExpired:
            return Ending("its output closed", is_crash=False)
        if status >= 0:
            return Ending(f"exit status {status}", is_crash=False)
        names = {number.value: number.name for number in signal.Signals}
        is_from_outside = -status in (signal.SIGKILL, signal.SIGTERM)  # as from the OOM killer
        return Ending(names.get(-status, f"signal {-status}"), is_crash=not is_from_outside)

    def kill(self) -> None:
        self._process.kill()

    def is_gone(self) -> bool:
        """A process that is stuck in the kernel outlives `kill`, with every GPU still open."""
        return self._process.poll() is not None

    def close(self) -> None:
        self._input.close()
        self._output.close()
