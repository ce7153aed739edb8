"""The one loop of all background jobs."""

from itertools import pairwise

import pytest

from nvdp.support.pacing import Backoff
from nvdp.support.workers import NEVER, TryAgain, Workers
from tests.support.virtual_time import VirtualWorkers


def test_step_runs_when_it_is_due_or_woken_and_never_once_stopped():
    workers, times = VirtualWorkers(0), []
    job = workers.side_job("job", lambda now: times.append(now) or now + 10)
    workers.advance(25)
    job.wake()
    workers.advance(10)
    job.stop()
    workers.advance(100)
    assert times == [0, 10, 20, 25, 35]


@pytest.mark.parametrize(("error", "is_shown"), [(OSError("disk"), True), (TryAgain(), False)])
def test_failing_step_backs_off_through_wakes_and_is_shown_until_it_has_recovered(error, is_shown):
    workers, times = VirtualWorkers(0), []

    def step(now):
        times.append(now)
        if len(times) <= 4:
            raise error
        return NEVER

    job = workers.side_job("job", step, Backoff(1, 100))
    while len(times) <= 4:
        job.wake()
        workers.advance(0.1)
    assert all(later - earlier >= 2**n / 2 for n, (earlier, later) in enumerate(pairwise(times)))
    assert [reason.code for reason in workers.failures()] == ["SideJobFailed"] * is_shown
    workers.advance(6)
    assert workers.failures() == []


def test_failure_of_an_essential_job_reaches_the_main_thread():
    workers = Workers()
    workers.essential_job("job", lambda now: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        workers.wait(20)
