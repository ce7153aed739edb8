"""These workers run on real threads and a clock that a test can put forward, to skip a wait for a timer."""

import time

from nvdp.support.workers import Workers

_SKIP = "a skip of the clock"


class SkippingWorkers(Workers):
    def __init__(self):
        super().__init__(lambda: (self._frozen_at or time.monotonic()) + self._skipped)
        self._frozen_at = None
        self._skipped = 0.0

    def job(self, name):
        return next(job for job in self._jobs if job.name == name and not job.is_stopped)

    def freeze(self):
        """From now on only `skip` moves the clock."""
        self._frozen_at = time.monotonic()

    def skip(self, seconds):
        self._skipped += seconds
        for job in self._jobs:
            if 0 < job.due_at <= self.clock():
                job.wake()
        self.wake(_SKIP)

    def wait(self, seconds):
        """A skip ends the wait only if its time is then up."""
        deadline = self.clock() + seconds
        while not (causes := super().wait(deadline - self.clock()) - {_SKIP}) and self.clock() < deadline:
            pass
        return causes


def for_served(monkeypatch):
    """The workers that the daemon of the fixture `served` will get."""
    workers = SkippingWorkers()
    monkeypatch.setattr("tests.support.served.Workers", lambda: workers)
    return workers
