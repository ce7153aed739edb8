"""This module holds the plan in force, so that Allocate and a new plan each see the other whole.

One lock orders the two. A device that Allocate has just given away is a pending allocation to the next
plan, and a device that a plan has just withdrawn is refused by the next Allocate.
"""

import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from nvdp.model import Claim, Plan, Resource, State
from nvdp.planning import allocation
from nvdp.planning.facts import Facts, Holders, ServedAs
from nvdp.planning.holders import allocation_state, processes
from nvdp.planning.holders.allocation_state import AllocationState, PendingAllocations
from nvdp.planning.holders.processes import DeviceUse, ProcessListing
from nvdp.planning.preference import Chooser
from nvdp.planning.steps import handover
from nvdp.planning.tokens import covered_devices
from nvdp.planning.withdrawals import Decision, Gate, decide

_NO_LISTING = ProcessListing()


@dataclass(frozen=True)
class History:
    """What one plan leaves for the next. A restart of nvdp keeps it."""

    served: dict[str, ServedAs] = field(default_factory=dict)
    uses: dict[str, DeviceUse] = field(default_factory=dict)
    overridden: frozenset[Claim] = frozenset()  # claims that an operator has said not to wait for
    names: frozenset[str] = frozenset()  # every resource that has been served in this boot
    # As in Holders, for the steered bases. It is not stored, since the claims tell it once admission is over.
    covered: dict[tuple[str, str], frozenset[str]] = field(default_factory=dict)


class _Proposal(NamedTuple):
    decision: Decision
    holders: Holders
    history: History
    pending: PendingAllocations
    inputs: object


class PlanStore:
    def __init__(self, history: History | None = None, clock: Callable[[], float] = time.monotonic) -> None:
        self.plan = Plan()
        self.losing = frozenset[str]()  # the names that a waiting plan would take devices from
        self.holders = Holders()
        self.history = history or History()
        self._clock = clock
        self._lock = threading.Lock()
        self._pending: PendingAllocations = {}
        self._just_allocated: PendingAllocations = {}  # since the last plan began
        self._last_allocated: list[Claim] = []
        self._state: AllocationState | None = None
        self._held: dict[tuple[str, str], Claim] = {}
        self._planned_from: object = None
        self._choosers: dict[str, Chooser] = {}

    def chooser(self, resource: str) -> Chooser:
        """It takes no lock, since a choice books nothing."""
        return self._choosers.get(resource) or Chooser(Resource(resource))

    def allocate(self, resource: str, requests: Iterable[Sequence[str]]) -> list[allocation.Allocation]:
        with self._lock:
            answers = [allocation.allocate(self.plan, resource, device_ids) for device_ids in requests]
            now = self._clock()
            for answer in answers:
                self._just_allocated.update(dict.fromkeys(answer.claims, now))
                # A replica that is given twice only crowds a shared card, which is not worth a second choice.
                self._last_allocated = [claim for claim in answer.claims if "::" not in claim.device_id]
        return answers

    def claims_on(self, resource: str, device_ids: Collection[str]) -> list[Claim]:
        """What nvdp believes to hold these devices. It takes no lock."""
        claims = [claim for device_id in device_ids if (claim := self._held.get((resource, device_id)))]
        # The kubelet's record of any earlier allocation has been read by the time of the next but one.
        return claims + [
            claim
            for claim in self._last_allocated
            if claim.resource == resource
            and claim.device_id in device_ids
            and (claim in self._just_allocated or claim in self._pending)
        ]

    def book(self, base: str, covered: dict[str, frozenset[str]], freed: dict[str, frozenset[str]]) -> None:
        """Count the `covered` devices as allocated from now, each with its pod's tokens.

        An old claim on a `freed` one no longer keeps a token of those aliases back.
        """
        with self._lock:
            for device_id in covered:
                with suppress(allocation.BadRequest, allocation.Withheld):  # Allocate will say so
                    claims = allocation.allocate(self.plan, base, [device_id]).claims
                    self._just_allocated.update(dict.fromkeys(claims, self._clock()))
            chosen = {(base, device_id): aliases for device_id, aliases in (freed | covered).items()}
            self.history = replace(self.history, covered=self.history.covered | chosen)

    def replan(
        self,
        facts: Facts,
        state: AllocationState,
        listing: ProcessListing = _NO_LISTING,
        gate: Gate | None = None,
    ) -> Plan:
        """Gives the very same Plan while nothing has changed.

        Admission goes on meanwhile. An allocation that the new plan would have granted too counts as coming
        after it. Any other makes the plan stale, and then admission waits while it is made again.
        """
        before = self.plan
        with self._lock:
            self._pending |= self._just_allocated
            self._just_allocated = {}
            history = self.history
        proposal = self._propose(facts, state, listing, gate, history, self._pending)
        with self._lock:
            is_granted = all(_would_grant(proposal.decision.plan, claim) for claim in self._just_allocated)
            if not is_granted or self.history is not history:
                proposal = self._propose(
                    facts, state, listing, gate, self.history, self._pending | self._just_allocated
                )
                self._just_allocated = {}
            self.plan, self.losing = proposal.decision
            self.holders = proposal.holders
            self.history = proposal.history
            self._pending = proposal.pending
            self._planned_from = proposal.inputs
            self._state = state
        if self.plan is not before:
            lingering = self.holders.processes
            recorded = (claim for claim in self.holders.claims if claim.listed or claim.pod_uid)
            self._held = {claim.key: claim for claim in recorded if lingering.get(claim, True)}
            packed = self.plan.delivery.packed
            resources = self.plan.resources.values()
            self._choosers = {resource.name: Chooser(resource, packed=packed) for resource in resources}
        return self.plan

    def _propose(
        self,
        facts: Facts,
        state: AllocationState,
        listing: ProcessListing,
        gate: Gate | None,
        history: History,
        pending: PendingAllocations,
    ) -> _Proposal:
        """It changes nothing and does no I/O."""
        pending = allocation_state.still_pending(pending, state)
        holders = allocation_state.holders(state, pending, history.served)
        overridden = history.overridden.intersection(holders.claims)
        claims = tuple(claim for claim in holders.claims if claim not in overridden)
        uses = history.uses
        if state.complete:
            uses = processes.track(uses, claims, listing, self._clock())
        lingering = processes.lingering(uses)
        holders = holders._replace(claims=(*claims, *lingering), processes=lingering)
        if facts.settings.flags.mixed_aliases:
            # The claims mislead while a pod has only its device or only its token, so what is known stands.
            surveyed = covered_devices(holders.claims).items()
            holders = holders._replace(
                covered={key: history.covered.get(key, found) for key, found in surveyed}
            )

        facts = facts._replace(holders=holders)
        decision = Decision(self.plan, self.losing)
        served = history.served
        # Settings that differ only in their warnings or line numbers are equal, so compare identity.
        inputs = facts, id(facts.settings), gate, state.complete
        if inputs != self._planned_from:
            decision = decide(self.plan, facts, gate)
            served = handover.served_after(decision.plan.offers, holders, complete=state.complete)
        names = history.names.union(
            name for name, own in decision.plan.resources.items() if not own.contested
        )
        steered = {name for name, resource in decision.plan.resources.items() if resource.is_steered}
        covered = {key: aliases for key, aliases in holders.covered.items() if key[0] in steered}
        return _Proposal(
            decision, holders, History(served, uses, overridden, names, covered), pending, inputs
        )

    def override(self, gpus: set[str]) -> tuple[list[Claim], list[Claim]]:
        """Stop waiting for what holds these GPUs, unless the kubelet may still list its pod.

        Gives the claims that no longer count, and those that still do.
        """
        with self._lock:
            waiting = [
                offer
                for offer in self.plan.offers
                if offer.unit.parent in gpus and offer.state is State.WAITING
            ]
            claims = sorted(
                {claim for offer in waiting for claim in offer.holders}, key=lambda claim: claim.key
            )
            pending = self._pending | self._just_allocated
            state = self._state
            running = [
                claim
                for claim in claims
                if claim in pending or (state and allocation_state.may_be_listed(claim, state))
            ]
            dropped = [claim for claim in claims if claim not in running]
            uuids = {unit.uuid for unit in self.plan.node.units() if unit.parent in gpus} if dropped else ()
            uses = {uuid: use for uuid, use in self.history.uses.items() if uuid not in uuids}
            self.history = replace(self.history, uses=uses, overridden=self.history.overridden.union(dropped))
            return dropped, running


def _would_grant(planned: Plan, claim: Claim) -> bool:
    try:
        return allocation.allocate(planned, claim.resource, [claim.device_id]).claims == [claim]
    except (allocation.BadRequest, allocation.Withheld):
        return False
