"""This module holds what the last pass saw. Reports read only that, so they never wait for the driver."""

from typing import NamedTuple

from nvdp.fleet.top.node_use import UseReport
from nvdp.model import EMPTY, FailedCheck, Plan, Reading
from nvdp.planning.facts import Holders
from nvdp.planning.faults.fault import Fault
from nvdp.support.reasons import Reason


class ConfigStatus(NamedTuple):
    path: str | None = None
    key: str | None = None
    hash: str = ""
    problems: tuple[str, ...] = ()  # why the file on disk is not the config in force
    applied: int = 0
    rejected: int = 0


class FenceStatus(NamedTuple):
    closed: frozenset[str] = frozenset()  # the names that are held at 0 now
    outcomes: dict[str, int] = EMPTY  # how many fences ended with each verdict


class View(NamedTuple):
    plan: Plan | None = None
    config: ConfigStatus = ConfigStatus()
    registered: frozenset[str] = frozenset()
    faults: dict[str, Fault] = EMPTY  # by GPU or slice UUID
    readings: dict[str, Reading] = EMPTY  # of the last poll, by GPU UUID
    holders: Holders = Holders()
    unmonitored: frozenset[str] = frozenset()
    xid_counts: dict[tuple[str, int], int] = EMPTY  # by GPU UUID and XID
    application_xids: dict[tuple[str, int], int] = EMPTY  # those that a program caused, by GPU or slice
    driver_problem: str | None = None
    waiting_for: str | None = None  # what keeps the daemon from serving at all
    warnings: tuple[Reason, ...] = ()  # those that are not the plan's own
    released_until: float | None = None  # by the monotonic clock; health is not watched until then
    fence: FenceStatus | None = None  # None: it is off
    api_errors: dict[str, int] = EMPTY  # by HTTP status, or "unreachable"
    failed_checks: tuple[FailedCheck, ...] = ()  # their reasons are among the warnings
    use: UseReport = UseReport()  # of the latest sample, which may be newer than the pass

    def why_not_ready(self) -> str | None:
        """Waiting for a holder, another plugin or a driver is no reason: a rollout must get past those."""
        if self.plan is None:
            return f"waiting for {self.waiting_for or 'the first plan'}"
        expected = [name for name, resource in self.plan.resources.items() if not resource.contested]
        missing = [name for name in expected if name not in self.registered]
        return f"not registered with the kubelet: {', '.join(missing)}" if missing else None
