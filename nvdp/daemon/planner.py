"""Turns the kubelet's book and the other facts into the plan in force, and remembers what was served."""

from nvdp.kubelet.plan_store import PlanStore
from nvdp.model import Claim, Plan
from nvdp.planning import allocation_state, handover
from nvdp.planning.allocation_state import AllocationState
from nvdp.planning.facts import Facts, ServedAs
from nvdp.planning.plan import plan


class Planner:
    def __init__(self, desk: PlanStore, forms: dict[str, ServedAs]) -> None:
        self.forms = forms
        self._desk = desk
        self._last: tuple[Facts, bool] | None = None

    def replan(self, facts: Facts, book: AllocationState) -> Plan:
        """Gives the very same Plan object while nothing has changed."""

        def compute(grants: dict[Claim, float]) -> Plan:
            known = facts._replace(holders=allocation_state.holders(book, grants, self.forms))
            if (known, book.complete) == self._last:
                return self._desk.plan
            result, self._last = plan(known), (known, book.complete)
            self.forms = handover.forms_after(result.offers, known.holders, complete=book.complete)
            return result

        return self._desk.replan(book, compute)
