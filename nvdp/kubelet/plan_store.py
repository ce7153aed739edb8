"""Where Allocate and a new plan meet. One lock makes each see the other whole."""

import threading
import time
from collections.abc import Callable, Iterable, Sequence

from nvdp.model import Claim, Plan
from nvdp.planning import allocation, allocation_state


class PlanStore:
    def __init__(self, clock: Callable[[], float] = time.monotonic) -> None:
        self.plan = Plan()
        self._grants: dict[Claim, float] = {}
        self._lock, self._clock = threading.Lock(), clock

    def allocate(self, resource: str, requests: Iterable[Sequence[str]]) -> list[allocation.Allocation]:
        with self._lock:
            answers = [allocation.allocate(self.plan, resource, device_ids) for device_ids in requests]
            now = self._clock()
            self._grants.update((claim, now) for answer in answers for claim in answer.claims)
        return answers

    def replan(
        self, book: allocation_state.AllocationState, compute: Callable[[dict[Claim, float]], Plan]
    ) -> Plan:
        """`compute` gets the grants that the book lacks. It must be pure: admission waits for it."""
        with self._lock:
            self._grants = allocation_state.unsettled(self._grants, book)
            self.plan = compute(self._grants)
            return self.plan
