"""This module answers GetPreferredAllocation for a base that has partial aliases.

It finds the pod that is being admitted, and chooses its cards. If one of them carries an alias that the pod
did not ask for, the scheduler must first stop counting on that card. So the call pauses the aliases, which is
a state of the fence, and waits. The kubelet admits one pod at a time, so it rejects none meanwhile.

The call only states what it wants and reads what has been done. The reconciler sends the lists and the fence
writes the Node, so the wait holds no lock and delays no fault.
"""

import logging
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from math import inf
from typing import NamedTuple, Protocol

from nvdp.kube.bound_pods import awaited_tokens, is_held_by, unserved_needs
from nvdp.kube.objects import Pod
from nvdp.kubelet.plan_store import PlanStore
from nvdp.model import Claim, Resource
from nvdp.planning.facts import PodWatch
from nvdp.planning.holders.allocation_state import AllocationState, KubeletSnapshot, Listing
from nvdp.planning.matching import Cards, Need, match
from nvdp.support.reasons import Reason, ReasonType
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)

PODS_UNSEEN = ReasonType(
    "PodsUnseen",
    "the free tokens of {aliases} are withdrawn, because {cause}",
    "On a node with two models, nvdp must see each pod to choose its card. Pods that ask for the base alone "
    "are served as ever. The aliases return by themselves. Without the chart, nvdp needs `watch` on pods.",
)
WAIT_CUT_SHORT = ReasonType(
    "AliasWaitCutShort",
    "the Node has not shown {aliases} at 0; the pod gets its card anyway, and a pod on its way may fail",
    "The API server was too slow, or refused the write. A pod that the scheduler has just sent for that "
    "model may fail admission, and its controller replaces it.",
)

_LONGEST_SEARCH_SECONDS = 1.5  # the watch may show a pod later than the kubelet's does
_LONGEST_WAIT_SECONDS = 5.0
_LIST_SECONDS = 0.05  # from sending a device list until the kubelet goes by it
_BURST_SECONDS = 1.0  # the aliases stay paused this long for the next pod, so that one wait covers a burst
_VERDICT_SECONDS = 0.2  # from the answer until the kubelet has admitted the pod
_GRACE_SECONDS = 5.0  # a watch that is being renewed withdraws nothing
_RECORD_SECONDS = 2.0  # the kubelet has recorded an allocation by then, unless the admission failed


class Scheduler(Protocol):
    """What the fence knows of it."""

    def bound_pods(self) -> tuple[Pod, ...] | None:
        """In the order of their arrival. None while there is no watch."""

    def is_stopped(self, paused: frozenset[str]) -> bool | None:
        """Whether it has stopped sending pods for these names. None if it cannot be told to."""


class _Pause(NamedTuple):
    base: str = ""
    until: float = -inf  # infinite while a call waits


class _Admission(NamedTuple):
    """One reading of the kubelet, which stands still during the call."""

    listed: frozenset[str] = frozenset()
    claims: tuple[Claim, ...] = ()

    @classmethod
    def of(cls, snapshot: KubeletSnapshot) -> "_Admission":
        listing = snapshot.listing or Listing()
        recorded = snapshot.recorded or ()
        # Only the checkpoint tells a pod from an earlier one of its name, but an older write can land last.
        keys = {(claim.key, claim.container) for claim in recorded}
        return cls(
            listing.pods, (*recorded, *(c for c in listing.claims if (c.key, c.container) not in keys))
        )


class Steering:
    def __init__(
        self,
        plans: PlanStore,
        scheduler: Scheduler,
        read_kubelet: Callable[[], KubeletSnapshot],
        workers: Workers,
    ) -> None:
        self._plans = plans
        self._scheduler = scheduler
        self._read_kubelet = read_kubelet
        self._workers = workers
        self._clock = workers.clock
        self._started_at = workers.clock()
        self._pause = _Pause()
        self._answered_at = -inf
        self._blind_at = -inf  # from when the free tokens are withdrawn; infinite while all is seen
        self._cause = ""
        self._delivered: tuple[PodWatch, float] = PodWatch(), inf  # whose tokens the kubelet has, since when

    def steer(
        self, base: str, available: Sequence[str], required: Sequence[str], size: int
    ) -> Generator[None, None, list[str]]:
        """Yields while it waits, and returns the answer. Raises NoCardFits."""
        carriers = self._plans.plan.partial_aliases(base)
        unknown = Need("that is being admitted", size - len(required))
        admission, pod = yield from self._find_pod(base, carriers, unknown.size)
        held = {claim.device_id for claim in admission.claims if self._is_live(claim, base, admission)}
        unheld = [each for each in available if each not in held and each not in required]
        cards = Cards(base, carriers, unheld, required)
        need, *later = unserved_needs(pod, base, carriers, admission.claims) if pod else [unknown]

        def choose() -> list[str]:
            rivals = [
                other for other in self._live_pods() if not pod or other.metadata.uid != pod.metadata.uid
            ]
            needs = [
                each for rival in rivals for each in unserved_needs(rival, base, carriers, admission.claims)
            ]
            resource = self._plans.plan.resources.get(base) or Resource(base)
            offered = cards._replace(free=list(filter(resource.offers_now, unheld)))
            return match(offered, need, [*later, *needs], self._plans.chooser(base).choose)

        chosen = choose()
        try:
            if not self._is_blind() and any(map(cards.alias_of, chosen[need.tokens :])):
                yield from self._stop_scheduler(base)
                chosen = choose()
            covered = dict.fromkeys(chosen[: need.tokens], need.aliases)
            self._plans.book(base, dict.fromkeys(chosen, frozenset[str]()) | covered)
        finally:
            self._answered_at = self._clock()
            if self._pause.until == inf:
                self._pause = _Pause(base, self._answered_at + _BURST_SECONDS)
            self._workers.wake("a choice of cards")
        return [*required, *chosen]

    def is_admitting(self) -> bool:
        """Whether the kubelet is still admitting a pod that has had to wait."""
        answered_at = self._pause.until - _BURST_SECONDS
        return self._clock() < answered_at + _VERDICT_SECONDS

    def observe(self, state: AllocationState) -> PodWatch:
        """What the next plan must know. The reconciler calls this, and then `follow`."""
        if self._scheduler.bound_pods() is None:
            self._cause = "nvdp has no watch of this node's pods"
        elif state.snapshot.listing is None or not state.complete:
            self._cause = state.snapshot.blind_spot or "the kubelet has not said who holds the devices"
        else:
            self._cause = ""
        self._blind_at = min(self._blind_at, self._clock() + _GRACE_SECONDS) if self._cause else inf
        return self._pod_watch()

    def follow(self, planned: PodWatch, delivered: Mapping[str, Resource]) -> None:
        resources = self._plans.plan.resources
        is_delivered = all(
            alias in delivered and alias in resources and delivered[alias].tokens == resources[alias].tokens
            for alias in planned.awaited
        )
        known, since = self._delivered
        self._delivered = (
            planned,
            min(since if known == planned else inf, self._clock()) if is_delivered else inf,
        )

    def unbacked_claims(self) -> list[Claim]:
        """The claims that keep a token from the scheduler, though the watch shows no pod for them."""
        pods = self._scheduler.bound_pods()
        taken = self._plans.plan.taken
        if pods is None or not taken:
            return []
        live = {name for pod in pods if not pod.has_ended for name in (pod.metadata.uid, pod.metadata.path)}
        is_recording = self._clock() < self._answered_at + _RECORD_SECONDS
        return [
            claim
            for claim in taken
            if claim in self._plans.holders.processes
            or (
                not live & {claim.pod_uid, claim.holder}
                and (claim.pod_uid or claim.listed or not is_recording)
            )
        ]

    def warnings(self) -> list[Reason]:
        aliases = [name for name, resource in self._plans.plan.resources.items() if resource.carriers]
        is_lasting = self._is_blind() and self._clock() > self._started_at + _GRACE_SECONDS
        return [PODS_UNSEEN(aliases=aliases, cause=self._cause)] if aliases and is_lasting else []

    def _find_pod(
        self, base: str, carriers: Iterable[str], count: int
    ) -> Generator[None, None, tuple[_Admission, Pod | None]]:
        """It is the one that PodResources lists, that asks for the base, and that has not been served.

        A static pod has no spec to find, and counts as one that names no model.
        """
        give_up_at = self._clock() + _LONGEST_SEARCH_SECONDS
        admission = _Admission()
        while not self._is_blind():
            if not admission.listed:
                admission = _Admission.of(self._read_kubelet())
            pods = self._scheduler.bound_pods()
            # An earlier one may have been rejected a moment ago, so the latest comes first.
            for pod in reversed(pods or ()):
                needs = unserved_needs(pod, base, set(carriers), admission.claims)
                if pod.metadata.path in admission.listed and needs and needs[0].size == count:
                    return admission, pod
            if self._clock() >= give_up_at:
                if pods is None or not admission.listed:
                    self._blind_at = -inf
                break
            yield
        return admission, None

    def _stop_scheduler(self, base: str) -> Generator[None, None, None]:
        """Until the Node has said 0 for long enough, and the kubelet has the tokens of late pods."""
        give_up_at = self._clock() + _LONGEST_WAIT_SECONDS
        self._pause = _Pause(base, inf)
        self._workers.wake("a choice of cards")
        while True:
            wanted = self._pod_watch()
            is_stopped = self._scheduler.is_stopped(frozenset(wanted.awaited))
            delivered, since = self._delivered
            has_tokens = delivered == wanted and self._clock() >= since + _LIST_SECONDS
            if has_tokens and is_stopped:
                return
            if self._clock() >= give_up_at or (has_tokens and is_stopped is None):
                log.warning("%s", WAIT_CUT_SHORT(aliases=list(wanted.awaited)))
                return
            yield

    def _pod_watch(self) -> PodWatch:
        base, until = self._pause
        aliases = self._plans.plan.partial_aliases(base) if self._clock() < until else {}
        pods = self._live_pods()
        claims = self._plans.holders.claims
        # Only a pod that names no model makes the next call wait.
        needs = (need for pod in pods for need in unserved_needs(pod, base, aliases, claims))
        if aliases and until < inf and all(need.tokens == need.size for need in needs):
            aliases = {}
        return PodWatch(self._is_blind(), {alias: awaited_tokens(pods, alias, claims) for alias in aliases})

    def _is_blind(self) -> bool:
        return self._clock() >= self._blind_at

    def _live_pods(self) -> list[Pod]:
        return [pod for pod in self._scheduler.bound_pods() or () if not pod.has_ended]

    def _is_live(self, claim: Claim, base: str, admission: _Admission) -> bool:
        """The kubelet can list a held device as available, after a fault of its own."""
        if claim.resource != base:
            return False
        return claim.listed or any(
            is_held_by(claim, pod) and pod.metadata.path in admission.listed for pod in self._live_pods()
        )
