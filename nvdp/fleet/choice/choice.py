"""This module chooses one of a pod's permitted models: one that it can reach, has quota for and finds free.

The controller calls it for each new pod, and `explain`, `quota` and `plan --cluster` call it to foresee that.
"""

from collections.abc import Mapping, Sequence
from enum import IntEnum
from typing import NamedTuple

from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.choice import model_names, quota_rules
from nvdp.fleet.choice.groups import Siblings
from nvdp.fleet.choice.supply import MODEL_OUT_OF_REACH, Room, Supply
from nvdp.kube import scheduling
from nvdp.kube.objects import NodeSelector, PodSpec, ResourceQuota
from nvdp.support.reasons import Reason, ReasonType

MODEL_BUSY = ReasonType(
    "ModelBusy",
    "{name} {state}",
    "The pod could run on that model, but not now. A pod is given a model that is free, if it has one.",
)
MODEL_ON_NO_NODE = ReasonType(
    "ModelOnNoNode",
    "no node has {name} now",
    "An autoscaler may add such a node, so a pod gets this model when it can get no other. If none will "
    "come, check the name.",
)
_UNKNOWN_GROUP = 256  # pods; a group of unknown size goes where there is most room


class Standing(IntEnum):
    """The best first."""

    FREE = 0
    CONTESTED = 1  # cards are free, but perhaps not for this pod
    BUSY = 2
    UNSEEN = 3  # the user may not read the nodes
    ON_NO_NODE = 4
    OVER_QUOTA = 5
    OUT_OF_REACH = 6


class Candidate(NamedTuple):
    name: str  # an alias, or a real name
    device: str  # the alias's base, or that real name
    spec: PodSpec  # the pod with this model


class Verdict(NamedTuple):
    candidate: Candidate
    standing: Standing
    why_not: Reason | None = None  # unless it is free or unseen
    holds_all: bool = False  # its nodes and the quotas are large enough for the pod's whole group
    places: int = 0  # how many of the group could start now
    preference: int = 0
    queue: float = 0.0  # for a model with no room now

    @property
    def name(self) -> str:
        return self.candidate.name


class Surroundings(NamedTuple):
    names: ResourceNames
    quotas: Sequence[ResourceQuota]  # those that count the pod
    supply: Supply | None
    volumes: Mapping[str, NodeSelector]  # by the claim's name


def choose(
    candidates: Sequence[Candidate], around: Surroundings, siblings: Siblings, *, is_pods_order: bool
) -> tuple[Verdict | None, list[Verdict]]:
    """The best of them, which is None if all are out of reach, and the verdict on each.

    With every quota full one is still chosen: the API server then refuses the pod, by counts that are exact.
    """
    pods = siblings.size or (1 if is_pods_order else _UNKNOWN_GROUP)
    pods = 1 if siblings.models else pods
    verdicts = [_judge(each, around, pods, each.name in siblings.passed_over) for each in candidates]

    def rank(verdict: Verdict) -> tuple[float, ...]:
        return (
            verdict.name not in siblings.models,
            max(verdict.standing, Standing.BUSY),
            not verdict.holds_all,
            -verdict.places,
            verdict.standing,
            0 if is_pods_order else -verdict.preference,
            verdict.queue if siblings.is_group and not is_pods_order else 0,
        )

    reachable = (verdict for verdict in verdicts if verdict.standing is not Standing.OUT_OF_REACH)
    return min(reachable, key=rank, default=None), verdicts


def _judge(candidate: Candidate, around: Surroundings, pods: int, is_passed_over: bool) -> Verdict:
    name, _, spec = candidate
    names, quotas, supply, _ = around
    closed = (reason for quota in quotas for reason in quota_rules.closed_to(spec, quota, names))
    if reason := next((each for each in closed if each.facts.get("name") in (name, candidate.device)), None):
        return Verdict(candidate, Standing.OUT_OF_REACH, reason)
    room = _room(candidate, around, pods)
    if isinstance(room, Reason):
        return Verdict(candidate, Standing.OUT_OF_REACH, room)

    quota_ever = quota_now = pods
    requests = spec.requests()
    for quota in quotas:
        limits = quota.limits
        for each in sorted({name, candidate.device} & limits.keys(), key=lambda each: each != name):
            quota_ever = min(quota_ever, limits[each] // requests[each])
            quota_now = min(quota_now, (limits[each] - quota.used(each)) // requests[each])
            if quota_now <= 0:
                full = quota_rules.exceeded(quota, each, requests[each], f"a pod with {name}")
                return Verdict(candidate, Standing.OVER_QUOTA, full, holds_all=quota_ever == pods)
    if supply is None:
        return Verdict(candidate, Standing.UNSEEN, None, quota_ever == pods, quota_now)
    if room is None:
        return Verdict(candidate, Standing.ON_NO_NODE, MODEL_ON_NO_NODE(name=name), quota_ever == pods)

    places = 0 if is_passed_over else min(room.now, quota_now)
    if places == pods:
        standing, state = Standing.FREE, ""
    elif places:
        standing, state = Standing.CONTESTED, f"has room for only {places} of the pods that work together"
    elif not room.now_if_first:
        standing, state = Standing.BUSY, "has no node with room for it now"
    elif is_passed_over:
        standing, state = Standing.CONTESTED, "has free cards, but the scheduler placed no such pod on them"
    else:
        standing, state = Standing.CONTESTED, "has no more free cards than earlier pods are about to take"
    why_not = MODEL_BUSY(name=name, state=state) if state else None
    holds_all = min(room.ever, quota_ever) == pods
    preference, queue = supply.preference(spec, room.nodes), 0.0 if places else supply.queue(name)
    return Verdict(candidate, standing, why_not, holds_all, places, preference, queue)


def _room(candidate: Candidate, around: Surroundings, pods: int) -> Room | Reason | None:
    """None if no node with the model is seen, and one could run the pod for all that is known."""
    name, device, spec = candidate
    supply = around.supply
    if supply and supply.offers(name):
        return supply.room(spec, name, device, pods, around.volumes)
    if not model_names.allows(spec, name) or (supply and model_names.names_hosts(spec)):
        lack = f"meets its node selector and affinity ({scheduling.describe_selector(spec)})"
        return MODEL_OUT_OF_REACH(name=name, lack=lack)
    return None
