"""This module runs every background job in the same loop, so that none can fail unseen.

A job is a step: a function that takes the time, does what is due, and returns when it is next due. The loop
calls it then, or sooner if the job is woken. Since the clock is injected, a test steps it and never sleeps.

A job that admission depends on ends the daemon when it fails. Any other is a side job: its failure is logged
and shown in `nvdp status`, and it is run again after a back-off.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from math import inf

from nvdp.support.errors import NvdpError, one_line
from nvdp.support.pacing import Backoff
from nvdp.support.reasons import Reason, ReasonType

log = logging.getLogger(__name__)

SIDE_JOB_FAILED = ReasonType(
    "SideJobFailed",
    "the job {job} failed, and is tried again: {error}",
    "A part of nvdp that admission does not need has failed. The GPUs stay on offer, and nvdp retries. "
    "If the message names no fix, report it with the log.",
)
NEVER = inf  # a step that returns this runs again only when it is woken
_BACKOFF = Backoff(first_seconds=0.5, longest_seconds=30.0)
_RECOVERED_SECONDS = 5.0

Clock = Callable[[], float]
Step = Callable[[float], float]


class TryAgain(Exception):
    """A step has failed and has reported why, so the loop only backs off."""


def side_job_failure(job: str, error: Exception) -> Reason:
    is_explained = isinstance(error, NvdpError | OSError)
    if not is_explained:
        log.debug("the job %s failed", job, exc_info=error)
    return SIDE_JOB_FAILED(job=job, error=one_line(str(error) if is_explained else repr(error)))


class Job:
    """One step, and when it runs. Any thread may call `wake` and `stop`."""

    def __init__(self, name: str, step: Step, workers: "Workers", backoff: Backoff | None) -> None:
        self.name = name
        self.is_stopped = False
        self.has_ended = threading.Event()  # it is stopped, and its last step has returned
        self._step = step
        self._workers = workers
        self._backoff = backoff
        self._woken = threading.Event()
        self._due_at = -inf
        self._retry_at = -inf
        self._failures = 0

    @property
    def due_at(self) -> float:
        return max(-inf if self._woken.is_set() else self._due_at, self._retry_at)

    def wake(self, *, skip_backoff: bool = False) -> None:
        """Have the step run soon. A wake does not cut a back-off short unless it says so."""
        if skip_backoff:
            self._retry_at = -inf
            self._failures = 0
        self._woken.set()

    def stop(self) -> None:
        self.is_stopped = True
        self._woken.set()

    def run_if_due(self) -> None:
        clock = self._workers.clock
        is_due = clock() >= self.due_at
        if is_due or self._woken.is_set():
            self._woken.clear()
            self._due_at = -inf
        if not is_due:
            return
        started_at = clock()
        try:
            self._due_at = self._step(started_at)
            self._failures = 0
        except Exception as error:
            if self._backoff is None:
                raise
            # A step that blocks, such as a listener, shows that it has recovered by lasting.
            self._failures = 1 if clock() - started_at > 2 * _RECOVERED_SECONDS else self._failures + 1
            self._retry_at = clock() + self._backoff.delay(self._failures)
            if not isinstance(error, TryAgain):
                self._workers.show_failure(self.name, error, until=self._retry_at + _RECOVERED_SECONDS)

    def loop(self) -> None:
        while not self.is_stopped:
            self.run_if_due()
            seconds = self.due_at - self._workers.clock()
            if seconds > 0 and not self.is_stopped:
                self._woken.wait(None if seconds == inf else seconds)


class Workers:
    """The background jobs of one program, and the means to wake its main thread."""

    def __init__(self, clock: Clock = time.monotonic) -> None:
        self.clock = clock
        # Unlike an Event, this may be used from a signal handler.
        self._wakes: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._fatal: BaseException | None = None
        self._failures: dict[str, tuple[Reason, float]] = {}  # with the time until which each is shown
        self._jobs: list[Job] = []
        self._lock = threading.Lock()
        self.is_stopped = False

    def essential_job(self, name: str, step: Step) -> Job:
        """Start a job that the daemon cannot do without. `wait` raises what its step raises."""
        return self._start(Job(name, step, self, backoff=None))

    def side_job(self, name: str, step: Step, backoff: Backoff = _BACKOFF) -> Job:
        """Start a job that is tried again after each failure. Its step may run before this returns."""
        return self._start(Job(name, step, self, backoff))

    def blocking_job(self, name: str, work: Callable[[], None]) -> Job:
        """Start a side job whose one step lasts until its owner closes it, as a listener's does."""

        def step(_now: float) -> float:
            work()
            return NEVER

        return self.side_job(name, step)

    def _start(self, job: Job) -> Job:
        with self._lock:
            self._jobs = [*(other for other in self._jobs if not other.is_stopped), job]
            job.is_stopped = self.is_stopped
        self._spawn(job)
        return job

    def _spawn(self, job: Job) -> None:
        def run() -> None:
            try:
                job.loop()
            except BaseException as failure:
                self._fatal = failure
                self.wake(job.name)
            finally:
                job.has_ended.set()

        # A daemon thread, so that one which is stuck cannot block the exit.
        threading.Thread(target=run, name=job.name, daemon=True).start()

    def show_failure(self, job: str, error: Exception, *, until: float) -> None:
        self._failures[job] = side_job_failure(job, error), until
        self.wake(job)

    def failures(self) -> list[Reason]:
        """The side jobs that have failed and have not run for a few seconds since."""
        now = self.clock()
        return [reason for reason, shown_until in list(self._failures.values()) if now < shown_until]

    def wake(self, cause: str = "a worker") -> None:
        """Tell the owner that one of its inputs has changed."""
        self._wakes.put(cause)

    def wait(self, seconds: float) -> set[str]:
        """Sleep until woken, and say by what."""
        causes = set()
        with suppress(queue.Empty):
            causes.add(self._wakes.get(timeout=max(seconds, 0)))
            while True:
                causes.add(self._wakes.get_nowait())
        if self._fatal:
            raise self._fatal
        return causes

    def stop(self) -> None:
        with self._lock:
            self.is_stopped = True
        for job in self._jobs:
            job.stop()
