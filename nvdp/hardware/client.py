"""The one thread that talks to the driver, so that nothing else can hang with it."""

import logging
import threading
import time
from dataclasses import replace
from pathlib import Path

from nvdp.config.settings import Flags
from nvdp.hardware.backend import GpuBackend, NeedsRestart
from nvdp.hardware.driver import DriverSnapshot, GpuInventory
from nvdp.model import Event, MigChange, Reading
from nvdp.planning.facts import MigFailure, Outcome
from nvdp.support.errors import MachineError
from nvdp.support.threads import Workers

POLL_SECONDS = 2.0
_WAIT_SECONDS = 0.5
_STIRRED_SECONDS = 0.25
log = logging.getLogger(__name__)


def read_inventory(flags: Flags) -> GpuInventory:
    """Poll every GPU once, for a command. Raises MachineError without a driver."""
    backend = GpuBackend(probing=False)
    try:
        return backend.survey(flags, frozenset())
    finally:
        backend.close()


class DriverClient:
    def __init__(self, workers: Workers, state_dir: Path, poll: float = POLL_SECONDS) -> None:
        self._machine, self._workers, self._poll = GpuBackend(), workers, poll
        self._lock = threading.Lock()
        self._wish: tuple[Flags, frozenset[str]] = Flags(), frozenset()
        self._sight = DriverSnapshot()
        self._events: list[Event] = []
        self._jobs: list[MigChange] = []
        self._stopping = self._needs_poll = False
        self._thread: threading.Thread | None = None

    def take(self) -> tuple[DriverSnapshot, list[Event]]:
        with self._lock:
            events, self._events = self._events, []
            return self._sight, events

    def configure(self, flags: Flags) -> None:
        self._wish = flags._replace(default_gpu_name=""), frozenset()
        self._thread = self._thread or self._workers.start("driver", self._run)

    def repartition(self, change: MigChange) -> None:
        with self._lock:
            if not self._sight.changing:
                self._jobs = [change]
                self._sight = replace(self._sight, changing=frozenset({change.gpu.uuid}))

    def poll_now(self) -> None:
        self._needs_poll = True

    def release(self, seconds: float) -> None:
        raise MachineError("the driver is loaded in the daemon's own process; stop nvdp to close it")

    def stop(self, seconds: float) -> None:
        self._stopping = True
        if self._thread:
            self._thread.join(seconds)

    def _run(self) -> None:
        surveyed_for, due = None, 0.0
        while not self._stopping:
            now = time.monotonic()
            with self._lock:
                wish, job = self._wish, self._jobs.pop(0) if self._jobs else None
            if job or wish != surveyed_for or now >= due or self._needs_poll:
                self._needs_poll = False
                self._survey(wish, job)
                surveyed_for, due = wish, now + self._poll
            events, stirred = self._machine.wait(0 if job else min(max(due - now, 0), _WAIT_SECONDS))
            if events:
                with self._lock:
                    self._events += events
                self._workers.wake()
            if stirred:
                due = min(due, now + _STIRRED_SECONDS)
        self._machine.close()

    def _survey(self, wish: tuple[Flags, frozenset[str]], job: MigChange | None) -> None:
        setbacks = self._repartition(job, wish) if job else self._sight.mig_failures
        try:
            survey, problem = self._machine.survey(*wish), None
        except NeedsRestart:
            raise
        except MachineError as error:
            node = (self._sight.inventory or GpuInventory()).node
            survey, problem = (
                GpuInventory(node, {gpu.uuid: Reading(lost=True) for gpu in node.gpus}),
                str(error),
            )
        # An XID that came during the survey explains its readings, so the two go out together.
        events, _ = self._machine.wait(0)
        with self._lock:
            self._events += events
            self._sight = DriverSnapshot(
                survey, problem, self._sight.changing - {job and job.gpu.uuid}, setbacks
            )
        self._workers.wake()

    def _repartition(self, job: MigChange, wish: tuple[Flags, frozenset[str]]) -> dict[str, MigFailure]:
        setbacks = dict(self._sight.mig_failures)
        before = setbacks.pop(job.gpu.uuid, None)
        setback = self._machine.repartition(job, *wish)
        if setback is None:
            log.info("%s: applied the MIG layout %s", job.gpu, job.layout)
            return setbacks
        again = before and before.layout == setback.layout and before.outcome is not Outcome.BUSY
        tries = before.tries + 1 if before and again else 1
        return setbacks | {job.gpu.uuid: setback._replace(at=time.monotonic(), tries=tries)}
