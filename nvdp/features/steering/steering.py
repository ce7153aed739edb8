"""This module answers GetPreferredAllocation for a base that has partial aliases.

If a chosen card carries an alias that the pod did not ask for, the scheduler must first stop counting on that
card. So the call pauses the aliases, which is a state of the fence, and waits. The kubelet admits one pod at
a time, so it rejects none meanwhile.

The call only states what it wants and reads what has been done. The reconciler sends the lists and the fence
writes the Node, so the wait holds no lock and delays no fault.
"""

import logging
from collections.abc import Generator, Mapping, Sequence
from math import inf
from typing import NamedTuple, Protocol

from nvdp.features.steering import admission
from nvdp.features.steering.admission import Admission, Choice, Request
from nvdp.kube.objects import Pod
from nvdp.kubelet.plan_store import PlanStore
from nvdp.kubelet.watcher import KubeletWatcher
from nvdp.model import Claim, Resource
from nvdp.planning.facts import PodWatch
from nvdp.planning.holders.allocation_state import AllocationState
from nvdp.support.reasons import Reason, ReasonType
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)

PODS_UNSEEN = ReasonType(
    "PodsUnseen",
    "the free tokens of {aliases} are withdrawn, because {cause}",
    "On a node with two models, nvdp must see each pod and write its Node's counts to choose the pod's card. "
    "Pods that ask for the base alone are served as ever, and the aliases return by themselves. An earlier "
    "warning, ApiUnavailable or ApiForbidden, gives the fix.",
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


class Steering:
    def __init__(
        self, plans: PlanStore, scheduler: Scheduler, kubelet: KubeletWatcher, workers: Workers
    ) -> None:
        self._plans = plans
        self._scheduler = scheduler
        self._kubelet = kubelet
        self._workers = workers
        self._clock = workers.clock
        self._warn_at = workers.clock() + _GRACE_SECONDS
        self._pause = _Pause()
        self._recorded_at = -inf
        self._blind_at = -inf  # from when the free tokens are withdrawn; infinite while all is seen
        self._cause = ""
        self._delivered: tuple[PodWatch, float] = PodWatch(), inf  # whose tokens the kubelet has, since when

    @property
    def due_times(self) -> tuple[float, ...]:
        """When the answers to the reconciler change by time alone."""
        return self._warn_at, self._blind_at, self._pause.until, self._recorded_at

    def steer(
        self, base: str, available: Sequence[str], required: Sequence[str], size: int
    ) -> Generator[None, None, list[str]]:
        """Yields while it waits, and returns the answer. Raises NoCardFits."""
        try:
            found = yield from self._find_pod(Request(base, available, required, size))
            choice = self._choose(found)
            if choice.takes_a_token and not self._is_blind():
                yield from self._stop_scheduler(base)
                choice = self._choose(found)
            self._plans.book(base, choice.covered, choice.freed)
        finally:
            self._recorded_at = self._clock() + _RECORD_SECONDS
            if self._pause.until == inf:
                self._pause = _Pause(base, self._clock() + _BURST_SECONDS)
            self._workers.wake("a choice of cards")
        return [*required, *choice.covered]

    def observe(self, state: AllocationState, *, is_writable: bool) -> PodWatch:
        """What the next plan must know. The reconciler calls this, and then `follow`."""
        if self._scheduler.bound_pods() is None:
            self._cause = "nvdp has no watch of this node's pods"
        elif not is_writable:
            self._cause = "nvdp cannot write this Node's counts"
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
        since = min(since if known == planned else inf, self._clock())
        self._delivered = planned, since if is_delivered else inf

    def unbacked_claims(self) -> list[Claim]:
        pods = self._scheduler.bound_pods()
        if pods is None or not self._plans.plan.taken:
            return []
        is_recording = self._clock() < self._recorded_at
        return admission.unbacked(self._plans.plan, self._plans.holders, pods, is_recording=is_recording)

    def warnings(self) -> list[Reason]:
        aliases = [name for name, resource in self._plans.plan.resources.items() if resource.carriers]
        is_lasting = self._is_blind() and self._clock() >= self._warn_at
        return [PODS_UNSEEN(aliases=aliases, cause=self._cause)] if aliases and is_lasting else []

    def _find_pod(self, request: Request) -> Generator[None, None, Admission]:
        give_up_at = self._clock() + _LONGEST_SEARCH_SECONDS
        found = Admission(request, self._plans.plan.partial_aliases(request.base))
        while not self._is_blind():
            if not found.listed:
                found = found.reading(self._kubelet.read_now())
            pods = self._scheduler.bound_pods()
            found = found.finding_pod(pods or ())
            if found.pod:
                break
            if self._clock() >= give_up_at:
                if pods is None or not found.listed:
                    self._blind_at = -inf
                break
            yield from self._wait()
        return found

    def _choose(self, found: Admission) -> Choice:
        choose = self._plans.chooser(found.request.base).choose
        return found.choice(self._plans.plan, self._scheduler.bound_pods() or (), choose)

    def _stop_scheduler(self, base: str) -> Generator[None, None, None]:
        """Until the Node has said 0 for long enough, and the kubelet has the tokens of late pods."""
        give_up_at = self._clock() + _LONGEST_WAIT_SECONDS
        self._pause = _Pause(base, inf)
        self._workers.wake("a pod that waits for its card")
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
            yield from self._wait()

    def _wait(self) -> Generator[None, None, None]:
        # PodResources makes the kubelet drop the devices of pods that have ended, but an admission that is
        # under way still counts those pods. If the Node has the name at 0, it then finds no room.
        self._kubelet.hold_off(_VERDICT_SECONDS)
        yield

    def _pod_watch(self) -> PodWatch:
        base, until = self._pause
        aliases = self._plans.plan.partial_aliases(base) if self._clock() < until else {}
        pods = self._scheduler.bound_pods() or ()
        claims = self._plans.holders.claims
        if aliases and until < inf and not admission.awaits_any_card(pods, base, aliases, claims):
            aliases = {}
        awaited = {alias: admission.awaited_tokens(pods, alias, claims) for alias in aliases}
        return PodWatch(self._is_blind(), awaited)

    def _is_blind(self) -> bool:
        return self._clock() >= self._blind_at
