"""This module keeps what the daemon knows of one NVML child, from the messages that the two exchange."""

from math import inf
from typing import NamedTuple, Self

from nvdp.hardware.driver.messages import Asking, Poll, PollReport, Position, Reply, Request

HANG_SECONDS = 8.0  # for the calls on one GPU
INIT_SECONDS = 120.0  # nvmlInit brings up each GPU in turn, unless persistence mode is on


class ChildState(NamedTuple):
    number: int  # children are numbered as they start
    poll: Poll
    pending: Request | None = None
    asked_at: float = -inf
    heard_at: float = -inf
    asking: Position | None = None  # the GPU that it is in a call to
    report: PollReport | None = None  # its latest
    needs_successor: bool = False
    is_outdated: bool = False  # the driver that it opened has changed or gone
    kill_at: float = inf  # set once it is retired
    is_killed: bool = False  # a process that is stuck in the kernel outlives that, with every GPU open

    def asked(self, request: Request, now: float) -> Self:
        return self._replace(pending=request, asking=None, asked_at=now, heard_at=now)

    def heard(self, message: Asking | Reply, now: float) -> Self:
        if isinstance(message, Asking):
            return self._replace(asking=message.position, heard_at=now)
        report = message if isinstance(message, PollReport) else self.report
        return self._replace(pending=None, asking=None, report=report, heard_at=now)

    @property
    def is_retired(self) -> bool:
        return self.kill_at < inf

    @property
    def overdue_at(self) -> float:
        """When its poll counts as hung."""
        if not isinstance(self.pending, Poll):
            return inf
        is_in_init = self.report is None and self.asking is None
        return self.heard_at + (INIT_SECONDS if is_in_init else HANG_SECONDS)

    @property
    def hung_on(self) -> frozenset[Position]:
        """The GPUs to which it has a call that has not returned."""
        passed_over = self.report.skipped() - set(self.poll.skipped) if self.report else frozenset()
        return passed_over | {self.asking} if self.asking else passed_over
