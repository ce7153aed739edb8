"""The scheduler sees a withdrawal up to 10 s late, and every pod that it sends meanwhile fails.

So a planned change waits here until the names that it takes devices from are at 0 on the Node, and every pod
that was already sent has its devices. The gate holds the time limit; cluster/fence.py does the writing.
"""

import logging
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Protocol

from nvdp.model import Claim, Plan, Resource
from nvdp.reporting.view import FenceStatus
from nvdp.support.reasons import ReasonType

log = logging.getLogger(__name__)

FENCE_TIMED_OUT = ReasonType(
    "FenceTimedOut",
    "the fence has not drained {names} in {seconds} s; the change goes ahead, and may fail pods",
    "The API server or the kubelet was too slow. Pods that the scheduler has just sent may fail admission, "
    "and their controllers replace them. If it recurs, raise `--fence-timeout` and the pod's grace period.",
)
FENCE_UNREACHABLE = ReasonType(
    "FenceUnreachable",
    "the API server does not let the fence drain {names}; the change goes ahead, and may fail pods",
    "An earlier warning, ApiUnavailable or ApiForbidden, gives the cause and the fix.",
)


class Fence(Protocol):
    def apply(
        self, counts: Mapping[str, tuple[int, int]], closed: frozenset[str], claims: tuple[Claim, ...]
    ) -> None: ...

    def write_again(self) -> None: ...

    def verdict(self, names: frozenset[str]) -> str:
        """One of "waiting", "drained" and "unreachable"."""


def losing_devices(before: Plan, after: Plan) -> frozenset[str]:
    """The names under which a pod that the scheduler sends now could fail after this change."""
    return frozenset(
        name
        for name, resource in before.resources.items()
        if not _offered_ids(resource) <= _offered_ids(after.resources.get(name) or Resource(name))
    )


def _offered_ids(resource: Resource) -> set[str]:
    return {device.id for device in resource.devices() if device.healthy} if resource.healthy else set()


def _listed(names: frozenset[str]) -> str:
    return ", ".join(sorted(names))


class FenceGate:
    def __init__(self, fence: Callable[[], Fence | None], seconds: float) -> None:
        """`fence` gives None while the client for the API server is being loaded."""
        self._fence = fence
        self._seconds = seconds
        self._closed_at: dict[str, float] = {}
        self._reopening: frozenset[str] = frozenset()  # closed until the kubelet has their new lists
        self._outcomes: Counter[str] = Counter()
        self._kubelet_run: str | None = None

    @property
    def status(self) -> FenceStatus:
        return FenceStatus(frozenset(self._closed_at), dict(self._outcomes))

    @property
    def due(self) -> float | None:
        """When the change that waits goes ahead in any case. A later change does not put that off."""
        return min(self._closed_at.values()) + self._seconds if self._closed_at else None

    def may_withdraw(self, names: frozenset[str], now: float) -> bool:
        """Hold just these names at 0, and say whether the change that takes their devices may be made."""
        if new := names - self._closed_at.keys():
            log.info("fence: holding %s at 0 until the pods on their way have arrived", _listed(new))
        self._closed_at = {name: self._closed_at.get(name, now) for name in names}
        if self.due is None:
            return True
        fence = self._fence()
        outcome = fence.verdict(names) if fence else "waiting"
        if outcome == "waiting" and now < self.due:
            return False
        if outcome == "drained":
            log.info("fence: no pod is on its way, so the change goes ahead")
        elif outcome == "unreachable":
            log.warning("%s", FENCE_UNREACHABLE(names=_listed(names)))
        else:
            outcome = "timeout"
            log.warning("%s", FENCE_TIMED_OUT(names=_listed(names), seconds=f"{self._seconds:g}"))
        self._outcomes[outcome] += 1
        self._reopening |= names
        self._closed_at = {}
        return True

    def write_counts(
        self,
        plan: Plan,
        delivered: Mapping[str, Resource],
        claims: tuple[Claim, ...],
        own_names: frozenset[str],
    ) -> None:
        """A count falls as soon as the plan says so, but rises only once the kubelet has the devices.

        `own_names` were served in this boot, and no other plugin has taken them over.
        """
        # A retired name loses its capacity too: a kubelet that has lost its checkpoint no longer knows the
        # name, and would make that capacity allocatable for good.
        counts = dict.fromkeys(own_names - plan.resources.keys(), (0, 0))
        undelivered = set()
        for name, resource in plan.resources.items():
            known = delivered.get(name)
            if known is None or known.listing != resource.listing:
                undelivered.add(name)
            if not resource.contested:
                counts[name] = resource.capacity, min(resource.healthy, known.healthy if known else 0)
        self._reopening &= undelivered
        if fence := self._fence():
            fence.apply(counts, self._reopening.union(self._closed_at), claims)

    def follow_kubelet(self, run: str | None) -> None:
        """A kubelet that comes back without its checkpoint never clears a retired name's count."""
        if run is None or run == self._kubelet_run:
            return
        if self._kubelet_run and (fence := self._fence()):
            fence.write_again()
        self._kubelet_run = run
