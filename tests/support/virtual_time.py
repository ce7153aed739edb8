"""Workers that start no thread and have a clock of their own, which the test moves on."""

from nvdp.support.workers import Workers

_MOST_STEPS_AT_ONE_TIME = 1000


class VirtualWorkers(Workers):
    def __init__(self, now=1000.0):
        super().__init__(lambda: self.now)
        self.now = now
        self.held_back = set()  # the names of the jobs that `advance` leaves to the test
        self._main = None

    def main_loop(self, name, step):
        """The main thread's work, which runs only after `wake` or when it is due."""
        self._main = self.essential_job(name, step)

    def wake(self, cause="a worker"):
        self._main.wake() if self._main else super().wake(cause)

    def _spawn(self, job):
        """`advance` runs the job's steps on the test's own thread."""

    def advance(self, seconds=0.0):
        """Runs every step that falls due in that time, each at its own moment."""
        end = self.now + seconds
        steps = 0
        while True:
            for job in self._jobs:
                if job.is_stopped:
                    job.has_ended.set()
            running = (job for job in self._jobs if not job.is_stopped and job.name not in self.held_back)
            due = [job for job in running if job.due_at <= end]
            if not due:
                break
            job = min(due, key=lambda job: max(job.due_at, self.now))
            steps = 0 if job.due_at > self.now else steps + 1
            assert steps < _MOST_STEPS_AT_ONE_TIME, f"the job {job.name} never comes to rest"
            self.now = max(self.now, job.due_at)
            job.run_if_due()
        self.now = max(self.now, end)
