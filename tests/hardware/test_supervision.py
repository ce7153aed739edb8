"""These tests give the supervision step single messages and times, and read its answers."""

import pytest

from nvdp.hardware.driver.child_state import HANG_SECONDS, INIT_SECONDS
from nvdp.hardware.driver.messages import (
    Answer,
    Asking,
    Description,
    Events,
    Fault,
    GpuState,
    NoDriver,
    Poll,
    PollReport,
    Position,
    Repartition,
    Repartitioned,
    Unchanged,
)
from nvdp.hardware.driver.supervision import CHANGE_SECONDS, EXIT_SECONDS, step
from nvdp.hardware.driver.supervision_state import (
    ChangeLayout,
    Configure,
    Ended,
    FromChild,
    Kill,
    LogEnd,
    PollNow,
    Send,
    Start,
    Stop,
    Supervision,
)
from nvdp.model import Gpu, Layout, MigChange

POLL = Poll((), numa_by_socket=False)
OTHER_POLL = Poll((), numa_by_socket=True)
WELL = Answer(GpuState(Description("GPU", *[None] * 4, (), (), (), 0, {}, ()), *[None] * 4, True, {}))
REPORT = PollReport(None, None, (WELL, WELL))
SECOND = Position(1, 2)
CHANGE = Repartition(MigChange(Gpu("GPU-a", 0, "A100"), Layout(count=2)))


class Stepper:
    """It begins at the time 0, with child 0 watching two GPUs."""

    def __init__(self):
        self.state = Supervision(poll_seconds=3)
        assert self.tell(Configure(POLL), 0) == [Start(0, POLL)]
        assert self.due == 1
        self.hear(0, REPORT, 0)
        self.hear(0, Unchanged(), 0)

    def tell(self, message, now):
        self.state, actions, self.due = step(self.state, message, now)
        return actions

    def hear(self, child, message, now):
        return self.tell(FromChild(child, message), now)


@pytest.fixture
def stepper():
    return Stepper()


def test_watcher_is_polled_on_time_and_sooner_after_an_event(stepper):
    assert (stepper.tell(None, 1), stepper.due) == ([], 3)
    assert stepper.tell(None, 3) == [Send(0, POLL)]
    stepper.hear(0, Unchanged(), 3)
    assert (stepper.state.result, stepper.due) == ((REPORT, 3), 6)
    assert (stepper.hear(0, Events(()), 4), stepper.due) == ([], 4.25)


def test_hung_gpu_is_skipped_by_a_successor_which_listens_before_the_watcher_is_killed(stepper):
    stepper.tell(None, 3)
    stepper.hear(0, Asking(SECOND), 3)
    assert (stepper.tell(None, 10), stepper.due) == ([], 3 + HANG_SECONDS)
    assert stepper.tell(None, 11) == [Send(0, POLL), Start(1, Poll((), False, skipped=(SECOND,)))]
    without_second = PollReport(None, None, (WELL, Answer()))
    assert stepper.hear(1, without_second, 12) == []
    assert stepper.state.result.report == REPORT, "the watcher gets a second chance"
    assert Kill(0) not in stepper.tell(None, 13)
    assert stepper.state.result.report == without_second
    assert Kill(0) in stepper.tell(None, 13.1)


def test_gpu_that_answers_within_the_second_chance_is_not_blamed(stepper):
    stepper.tell(None, 3)
    stepper.hear(0, Asking(SECOND), 3)
    stepper.tell(None, 11)
    stepper.hear(1, PollReport(None, None, (WELL, Answer())), 12)
    assert Kill(1) in stepper.hear(0, Unchanged(), 12.5)
    assert stepper.state.unresponsive == set()


def test_fault_that_repeats_is_no_echo(stepper):
    stepper.tell(Configure(OTHER_POLL), 0)
    fault = Fault("GPU", 13, None)
    passed_on = [stepper.hear(child, Events((fault,)), 0) for child in (0, 0, 1, 1, 1)]
    assert passed_on == [[fault], [fault], [], [], [fault]]


def test_child_that_is_killed_from_outside_in_a_call_blames_no_gpu(stepper):
    stepper.tell(None, 3)
    stepper.hear(0, Asking(SECOND), 3)
    assert stepper.hear(0, Ended("SIGKILL"), 3) == [LogEnd(0, "SIGKILL"), Start(1, POLL)]


def test_successor_that_is_replaced_in_a_call_blames_no_gpu(stepper):
    stepper.tell(Configure(OTHER_POLL), 0)
    stepper.hear(1, Asking(SECOND), 0)
    assert stepper.tell(Configure(OTHER_POLL, bound_gpus=("new",)), 0) == [Kill(1)]
    assert stepper.hear(1, Ended("SIGKILL"), 0) == [Start(2, OTHER_POLL)]


def test_only_two_children_are_left_stuck_in_init(stepper):
    actions = stepper.tell(Configure(OTHER_POLL), 0)
    while stepper.due < 10 * INIT_SECONDS:
        actions += stepper.tell(None, stepper.due)
    assert [action.number for action in actions if isinstance(action, Start)] == [1, 2]
    assert [action.number for action in actions if isinstance(action, Kill)] == [1, 2]


def test_library_that_was_upgraded_before_its_module_leaves_the_watcher_at_work(stepper):
    stepper.tell(Configure(POLL, expected_gpus=3), 1)
    assert stepper.hear(1, NoDriver("mismatch", library_missing=False), 1) == [Kill(1)]
    assert (stepper.state.no_driver, stepper.state.watcher.number) == (None, 0)


def test_probes_become_rarer_while_nothing_changes(stepper):
    stepper.tell(Configure(POLL, expected_gpus=3), 1)
    pauses = []
    for number, now in enumerate((5, 100, 1000), 1):
        stepper.hear(number, Ended("exit status 1"), now)
        pauses.append(stepper.state.start_at - now)
    assert pauses == [1, 10, 30]


def test_change_of_mode_waits_for_a_child_that_never_listened_and_is_alone(stepper):
    deaf = Poll((), False, about_to_reset=("GPU-a",))
    assert stepper.tell(ChangeLayout(CHANGE, ("GPU-a",)), 0) == [Start(1, deaf)]
    assert stepper.hear(1, REPORT, 1) == []
    assert stepper.tell(None, 1.1) == [Kill(0)]
    assert stepper.hear(0, Ended("SIGKILL"), 1.2) == [Send(1, CHANGE)]
    assert stepper.hear(1, Repartitioned("done"), 2) == [Send(1, POLL)]
    assert stepper.hear(1, REPORT, 2) == [Repartitioned("done")], "it ends with the report that shows it"


def test_predecessor_that_is_stuck_in_the_kernel_holds_a_change_up_only_briefly(stepper):
    stepper.tell(ChangeLayout(CHANGE, ("GPU-a",)), 0)
    stepper.hear(1, REPORT, 0)
    stepper.tell(None, 1)
    assert (stepper.due, stepper.tell(None, stepper.due)) == (0.1 + EXIT_SECONDS, [Send(1, CHANGE)])


def test_release_waits_for_a_change_and_a_stop_does_not(stepper):
    assert stepper.tell(ChangeLayout(CHANGE), 0) == [Send(0, CHANGE)]
    assert stepper.tell(Configure(None), 1) == []
    assert step(stepper.state, Stop(), 1)[1] == [Kill(0)]
    stepper.hear(0, Repartitioned("done"), 2)
    assert stepper.tell(Configure(None), 2) == [Kill(0)]
    stepper.hear(0, Ended("SIGKILL"), 2)
    assert stepper.tell(PollNow(), 100) == []


def test_change_may_take_longer_than_a_poll_but_not_for_ever(stepper):
    stepper.tell(ChangeLayout(CHANGE), 0)
    stepper.hear(0, Asking(SECOND), 0)
    assert (stepper.tell(None, 30), stepper.due) == ([], CHANGE_SECONDS)
    assert Kill(0) in stepper.tell(None, CHANGE_SECONDS)
    assert stepper.state.outcome.result == "broken"
