"""This module declares what the supervision step takes and gives: its state, its inputs and its actions."""

from math import inf
from typing import NamedTuple, Self

from nvdp.hardware.driver.child_state import HANG_SECONDS, ChildState
from nvdp.hardware.driver.messages import (
    ChildMessage,
    Fault,
    NoDriver,
    Poll,
    PollReport,
    Position,
    Repartition,
    Repartitioned,
    Request,
)


class Configure(NamedTuple):
    """Says what is wanted. It is repeated, and only a difference has an effect."""

    poll: Poll | None  # None: no child. That is put off while a MIG layout is being changed.
    bound_gpus: tuple[str, ...] = ()  # the kernel's list
    expected_gpus: int = 0  # while the driver lists fewer, probes look for the others


class PollNow(NamedTuple):
    """Brings the next poll forward."""


class ChangeLayout(NamedTuple):
    request: Repartition
    # The GPUs whose MIG mode this change or the next ones alter. One child can then make every change.
    about_to_reset: tuple[str, ...] = ()


class Stop(NamedTuple):
    """Ends every child, even one that is changing a MIG layout."""


class Ended(NamedTuple):
    cause: str
    is_crash: bool = False
    is_gone: bool = True  # otherwise only its output has closed, and another Ended follows


class NotStarted(NamedTuple):
    error: OSError


class FromChild(NamedTuple):
    number: int
    message: ChildMessage | Ended | NotStarted


Input = Configure | PollNow | ChangeLayout | Stop | FromChild


class Start(NamedTuple):
    number: int
    poll: Poll  # its first request


class Send(NamedTuple):
    number: int
    request: Request


class Kill(NamedTuple):
    number: int


class LogEnd(NamedTuple):
    number: int
    cause: str


# A Fault or a Repartitioned is to be passed on. The latter comes with the first report after the change.
Action = Start | Send | Kill | LogEnd | Fault | Repartitioned


class PollResult(NamedTuple):
    report: PollReport
    asked_at: float


class HeardFault(NamedTuple):
    fault: Fault
    at: float
    hearers: frozenset[int]  # the children's numbers


class Supervision(NamedTuple):
    poll_seconds: float
    wanted: Configure = Configure(None)
    children: tuple[ChildState, ...] = ()  # oldest first, until each process is gone
    start_count: int = 0
    probe_count: int = 0
    suspects: frozenset[Position] = frozenset()  # they hung or crashed a child since the last report
    recent_faults: tuple[HeardFault, ...] = ()

    result: PollResult | None = None  # a new object after each poll
    no_driver: NoDriver | None = None
    trouble: str | None = None  # why the last child brought no report, if no GPU is to blame
    start_error: OSError | None = None

    change: ChangeLayout | None = None
    change_deadline: float = inf
    outcome: Repartitioned | None = None  # of the last change, until a report shows the GPU after it

    poll_at: float = -inf
    start_at: float = -inf  # no child starts sooner
    answered_at: float = -inf
    steady_at: float = -inf  # since then, the same GPUs have answered

    actions: tuple[Action, ...] = ()  # of the step under way

    @property
    def watcher(self) -> ChildState | None:
        """The oldest child that is not retired. So retiring it puts its successor in its place."""
        return next((child for child in self.children if not child.is_retired), None)

    @property
    def successor(self) -> ChildState | None:
        serving = [child for child in self.children if not child.is_retired]
        return serving[1] if serving[1:] else None

    @property
    def retired(self) -> list[ChildState]:
        return [child for child in self.children if child.is_retired]

    @property
    def unresponsive(self) -> frozenset[Position]:
        return self.result.report.skipped() if self.result else frozenset()

    @property
    def stuck_on(self) -> frozenset[Position]:
        """The GPUs that a retired child still has a call to."""
        return frozenset(position for child in self.retired for position in child.hung_on)

    @property
    def is_repartitioning(self) -> bool:
        return bool(self.watcher and isinstance(self.watcher.pending, Repartition))

    @property
    def stalled_at(self) -> float:
        """When reports will have been missing for longer than one hung GPU explains."""
        is_expected = self.wanted.poll is None or self.no_driver or self.is_repartitioning
        return inf if is_expected else self.answered_at + self.poll_seconds + 2 * HANG_SECONDS

    def with_child(self, child: ChildState) -> Self:
        children = (child if other.number == child.number else other for other in self.children)
        return self._replace(children=tuple(children))

    def without_child(self, child: ChildState) -> Self:
        return self._replace(children=tuple(other for other in self.children if other.number != child.number))

    def retiring(self, child: ChildState | None, kill_at: float) -> Self:
        return self.with_child(child._replace(kill_at=kill_at)) if child else self

    def doing(self, action: Action) -> Self:
        return self._replace(actions=(*self.actions, action))
