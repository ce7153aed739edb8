"""This module works out which pod the kubelet is admitting, and which cards it may have. It does no I/O.

The kubelet's call names no pod. So the pod is found from what the kubelet lists and the API server shows.
"""

from collections.abc import Collection, Iterable, Sequence
from typing import NamedTuple, Self

from nvdp.kube.bound_pods import is_held_by, unserved_needs
from nvdp.kube.objects import Pod
from nvdp.model import Claim, Plan, Resource
from nvdp.planning.facts import Holders
from nvdp.planning.holders.allocation_state import KubeletSnapshot, Listing
from nvdp.planning.matching import Cards, Choose, Need, match


class Request(NamedTuple):
    """One call of GetPreferredAllocation."""

    base: str
    available: Sequence[str]
    required: Sequence[str]
    size: int


class Choice(NamedTuple):
    covered: dict[str, frozenset[str]]  # each new device, with the aliases of which the pod has a token
    takes_a_token: bool  # a card carries an alias that the pod did not ask for
    freed: dict[
        str, frozenset[str]
    ]  # free cards for which the plan still keeps a token back, with that alias


class Admission(NamedTuple):
    """A request, and one reading of the kubelet, which stands still during the call."""

    request: Request
    carriers: dict[str, frozenset[str]]  # of the base's partial aliases
    listed: frozenset[str] = frozenset()
    claims: tuple[Claim, ...] = ()
    pod: Pod | None = None  # a static pod has no spec to find, and counts as one that names no model

    def reading(self, snapshot: KubeletSnapshot) -> Self:
        listing = snapshot.listing or Listing()
        recorded = snapshot.recorded or ()
        # Only the checkpoint tells a pod from an earlier one of its name, but an older write can land last.
        keys = {(claim.key, claim.container) for claim in recorded}
        unrecorded = (claim for claim in listing.claims if (claim.key, claim.container) not in keys)
        return self._replace(listed=listing.pods, claims=(*recorded, *unrecorded))

    def finding_pod(self, pods: Sequence[Pod]) -> Self:
        """It is the one that PodResources lists, that asks for the base, and that has not been served."""
        # An earlier one may have been rejected a moment ago, so the latest comes first.
        for pod in reversed(pods):
            needs = self._needs(pod)
            if pod.metadata.path in self.listed and needs and needs[0].size == self._size:
                return self._replace(pod=pod)
        return self

    def choice(self, plan: Plan, pods: Sequence[Pod], choose: Choose) -> Choice:
        """It leaves the other bound pods their cards. Raises NoCardFits."""
        base, available, required, _ = self.request
        resource = plan.resources.get(base) or Resource(base)
        taken = {*required, *self._held(pods)}
        free = [each for each in available if each not in taken and resource.offers_now(each)]
        cards = Cards(base, self.carriers, free, required)
        need, *later = self._needs(self.pod) if self.pod else [Need("that is being admitted", self._size)]
        rivals = (pod for pod in pods if not self.pod or pod.metadata.uid != self.pod.metadata.uid)
        chosen = match(cards, need, [*later, *(each for pod in rivals for each in self._needs(pod))], choose)
        covered = dict.fromkeys(chosen, frozenset[str]()) | dict.fromkeys(chosen[: need.tokens], need.aliases)
        # The choice has counted on these for the other pods, though nvdp has yet to see their holders end.
        stale = {claim.device_id for claim in plan.taken if claim.resource == base}.intersection(free)
        freed = {each: frozenset(filter(None, [cards.alias_of(each)])) for each in stale}
        return Choice(covered, any(map(cards.alias_of, chosen[need.tokens :])), freed)

    @property
    def _size(self) -> int:
        return self.request.size - len(self.request.required)

    def _needs(self, pod: Pod) -> list[Need]:
        return unserved_needs(pod, self.request.base, self.carriers, self.claims)

    def _held(self, pods: Sequence[Pod]) -> set[str]:
        """The kubelet can list a held device as available, after a fault of its own."""
        live = [pod for pod in pods if not pod.has_ended and pod.metadata.path in self.listed]
        return {
            claim.device_id
            for claim in self.claims
            if claim.resource == self.request.base
            and (claim.listed or any(is_held_by(claim, pod) for pod in live))
        }


def awaits_any_card(
    pods: Iterable[Pod], base: str, aliases: Collection[str], claims: Sequence[Claim]
) -> bool:
    """Whether a bound pod that names no model has yet to be admitted."""
    return any(need.tokens < need.size for pod in pods for need in unserved_needs(pod, base, aliases, claims))


def awaited_tokens(pods: Iterable[Pod], alias: str, claims: Sequence[Claim]) -> int:
    """How many more of the alias's tokens the kubelet needs, to admit these pods."""
    tokens = [claim for claim in claims if claim.resource == alias]
    return sum(
        max(pod.spec.requests()[alias] - sum(is_held_by(token, pod) for token in tokens), 0)
        for pod in pods
        if not (pod.has_ended or pod.status.start_time)
    )


def unbacked(plan: Plan, holders: Holders, pods: Iterable[Pod], *, is_recording: bool) -> list[Claim]:
    """The claims that keep a token from the scheduler, though no bound pod stands for them.

    `is_recording` says that the kubelet may not yet have recorded its last allocation.
    """
    live = {name for pod in pods if not pod.has_ended for name in (pod.metadata.uid, pod.metadata.path)}
    return [
        claim
        for claim in plan.taken
        if claim in holders.processes
        or (not live & {claim.pod_uid, claim.holder} and (claim.pod_uid or claim.listed or not is_recording))
    ]
