"""The one thread that talks to the driver, so that nothing else can hang with it."""

import logging
import threading
import time
from typing import NamedTuple

from nvdp.config.settings import Flags
from nvdp.hardware.machine import Machine, NeedsRestart, Survey
from nvdp.model import Event, MigChange, Reading
from nvdp.planning.facts import Outcome, Setback
from nvdp.support.errors import MachineError
from nvdp.support.records import EMPTY
from nvdp.support.threads import Workers

POLL_SECONDS = 2.0
_WAIT_SECONDS = 0.5
_STIRRED_SECONDS = 0.25
log = logging.getLogger(__name__)


class Sight(NamedTuple):
    """The hardware at one moment. A GPU leaves `changing` in the same step as its new layout appears."""

    survey: Survey | None = None
    problem: str | None = None  # why there is no driver
    changing: frozenset[str] = frozenset()
    setbacks: dict[str, Setback] = EMPTY


class Monitor:
    def __init__(self, machine: Machine, flags: Flags, workers: Workers, poll: float = POLL_SECONDS) -> None:
        self._machine, self._workers, self._poll = machine, workers, poll
        self._lock = threading.Lock()
        self._wish: tuple[Flags, frozenset[str]] = flags, frozenset()
        self._sight = Sight()
        self._events: list[Event] = []
        self._jobs: list[MigChange] = []
        self._stopping = False
        self.turned_at = time.monotonic()
        self._thread = workers.start("driver", self._run)

    def take(self) -> tuple[Sight, list[Event]]:
        with self._lock:
            events, self._events = self._events, []
            return self._sight, events

    def direct(self, flags: Flags, released: frozenset[str], changes: tuple[MigChange, ...] = ()) -> None:
        with self._lock:
            self._wish = flags, released
            self._jobs += changes
            if changes:
                changing = self._sight.changing | {change.gpu.uuid for change in changes}
                self._sight = self._sight._replace(changing=changing)

    def stop(self, seconds: float) -> None:
        self._stopping = True
        self._thread.join(seconds)

    def _run(self) -> None:
        surveyed_for, due = None, 0.0
        while not self._stopping:
            self.turned_at = now = time.monotonic()
            with self._lock:
                wish, job = self._wish, self._jobs.pop(0) if self._jobs else None
            if job or wish != surveyed_for or now >= due:
                self._survey(wish, job)
                surveyed_for, due = wish, now + self._poll
            events, stirred = self._machine.wait(0 if self._jobs else min(max(due - now, 0), _WAIT_SECONDS))
            if events:
                with self._lock:
                    self._events += events
                self._workers.wake()
            if stirred:
                due = min(due, now + _STIRRED_SECONDS)
        self._machine.close()

    def _survey(self, wish: tuple[Flags, frozenset[str]], job: MigChange | None) -> None:
        setbacks = self._repartition(job, wish) if job else self._sight.setbacks
        try:
            survey, problem = self._machine.survey(*wish), None
        except NeedsRestart:
            raise
        except MachineError as error:
            node = (self._sight.survey or Survey()).node
            survey, problem = Survey(node, {gpu.uuid: Reading(lost=True) for gpu in node.gpus}), str(error)
        # An XID that came during the survey explains its readings, so the two go out together.
        events, _ = self._machine.wait(0)
        with self._lock:
            self._events += events
            self._sight = Sight(survey, problem, self._sight.changing - {job and job.gpu.uuid}, setbacks)
        self._workers.wake()

    def _repartition(self, job: MigChange, wish: tuple[Flags, frozenset[str]]) -> dict[str, Setback]:
        setbacks = dict(self._sight.setbacks)
        before = setbacks.pop(job.gpu.uuid, None)
        setback = self._machine.repartition(job, *wish)
        if setback is None:
            log.info("%s: applied the MIG layout %s", job.gpu, job.layout)
            return setbacks
        again = before and before.layout == setback.layout and before.outcome is not Outcome.BUSY
        tries = before.tries + 1 if before and again else 1
        return setbacks | {job.gpu.uuid: setback._replace(at=time.monotonic(), tries=tries)}
