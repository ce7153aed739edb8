"""These workers run on real threads and a clock that a test can put forward, to skip a wait for a timer."""

import time
from math import inf

from nvdp.support.workers import Workers


class SkippingWorkers(Workers):
    def __init__(self):
        super().__init__(lambda: time.monotonic() + self._skipped)
        self._skipped = 0.0

    def job(self, name):
        return next(job for job in self._jobs if job.name == name and not job.is_stopped)

    def skip(self, seconds):
        self._skipped += seconds
        for job in self._jobs:
            if -inf < job.due_at < inf:
                job.wake()
        self.wake("a skip of the clock")
