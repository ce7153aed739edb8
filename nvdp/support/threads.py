"""The daemon's threads are started here, so that none can fail unseen.

A thread that admission depends on ends the daemon when it fails. Any other is a side job: its failure is
logged and shown in `nvdp status`, and it is run again.
"""

import logging
import queue
import threading
import time
from collections.abc import Callable
from contextlib import suppress

from nvdp.support.errors import NvdpError, one_line
from nvdp.support.reasons import Reason, ReasonType

log = logging.getLogger(__name__)

SIDE_JOB_FAILED = ReasonType(
    "SideJobFailed",
    "the job {job} failed, and is tried again: {error}",
    "A part of nvdp that admission does not need has failed. The GPUs stay on offer, and nvdp retries. "
    "If the message names no fix, report it with the log.",
)
_FIRST_RETRY_SECONDS = 0.5
_LONGEST_RETRY_SECONDS = 30.0
_RECOVERED_SECONDS = 5.0


def side_job_failure(job: str, error: Exception) -> Reason:
    is_explained = isinstance(error, NvdpError | OSError)
    if not is_explained:
        log.debug("the job %s failed", job, exc_info=error)
    return SIDE_JOB_FAILED(job=job, error=one_line(str(error) if is_explained else repr(error)))


class Workers:
    def __init__(self) -> None:
        # Unlike an Event, this may be used from a signal handler.
        self._wakes: queue.SimpleQueue[str] = queue.SimpleQueue()
        self._fatal: BaseException | None = None
        self._failures: dict[str, tuple[Reason, float]] = {}  # with the time until which each is shown
        self._stopped = threading.Event()

    def start(self, name: str, work: Callable[[], None]) -> threading.Thread:
        """Run work that the daemon cannot do without. `wait` raises what it raises."""

        def run() -> None:
            try:
                work()
            except BaseException as failure:
                self._fatal = failure
                self.wake(name)

        # A daemon thread, so that one which is stuck cannot block the exit.
        thread = threading.Thread(target=run, name=name, daemon=True)
        thread.start()
        return thread

    def start_side_job(self, name: str, work: Callable[[], None]) -> threading.Thread:
        """Run `work` again after each failure, until it returns or `stop` is called."""

        def retry() -> None:
            delay = _FIRST_RETRY_SECONDS
            while not self._stopped.is_set():
                try:
                    work()
                    return
                except Exception as error:
                    if self._failures.get(name, (None, 0.0))[1] < time.monotonic():
                        delay = _FIRST_RETRY_SECONDS
                    shown_until = time.monotonic() + delay + _RECOVERED_SECONDS
                    self._failures[name] = side_job_failure(name, error), shown_until
                self.wake(name)
                self._stopped.wait(delay)
                delay = min(2 * delay, _LONGEST_RETRY_SECONDS)

        return self.start(name, retry)

    def failures(self) -> list[Reason]:
        """The side jobs that have failed and have not run for a few seconds since."""
        now = time.monotonic()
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
        self._stopped.set()


def pause(woken: threading.Event, seconds: float) -> None:
    if woken.wait(max(seconds, 0)):
        woken.clear()
