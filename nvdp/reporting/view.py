"""The daemon's last word on everything. Reports read this, and never ask the driver or the kubelet."""

from typing import NamedTuple

from nvdp.model import Plan
from nvdp.support.records import EMPTY


class ConfigStatus(NamedTuple):
    path: str | None = None
    key: str | None = None
    hash: str = ""
    problems: tuple[str, ...] = ()  # why the file on disk is not the config in force
    applied: int = 0
    rejected: int = 0


class View(NamedTuple):
    plan: Plan | None = None
    config: ConfigStatus = ConfigStatus()
    registered: frozenset[str] = frozenset()
    faults: dict[str, str] = EMPTY
    unmonitored: frozenset[str] = frozenset()
    xid_counts: dict[tuple[str, int], int] = EMPTY  # by GPU UUID and XID
    driver_problem: str | None = None
    waiting_for: str | None = None  # what keeps the daemon from serving at all

    def why_not_ready(self) -> str | None:
        """Waiting for a holder, another plugin or a driver is no reason: a rollout must get past those."""
        if self.plan is None:
            return f"waiting for {self.waiting_for or 'the first plan'}"
        missing = [
            r.name for r in self.plan.resources.values() if not r.contested and r.name not in self.registered
        ]
        return f"not registered with the kubelet: {', '.join(missing)}" if missing else None
