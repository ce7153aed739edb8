"""This module decides which pods are evicted, which are left, and when. It does no I/O.

Every replica of the controller runs this step and only the leader acts on it, so a new leader has the same
state. Times are the controller's own, except that a pod's age is by the API server's clock.
"""

from collections.abc import Callable, Iterator, Mapping
from enum import Enum, StrEnum
from math import inf
from typing import NamedTuple

from nvdp.controller.recovery import brake
from nvdp.controller.recovery.brake import Outbreak
from nvdp.controller.recovery.facts import NodeFacts, PodFacts, Workload
from nvdp.kube.scheduling import SCHEDULER_SECONDS
from nvdp.model import EMPTY

_BRAKE_LIFT_SECONDS = 15.0  # GPUs that recover together are not all reported at one moment
_SOON_SECONDS = 600.0
_MOST_FAULTS_IN_A_ROW = 3
_REMEMBERED_SECONDS = 6 * 3600.0  # a replacement may wait long for a GPU
_CLOCK_ERROR_SECONDS = 2.0


class Ground(StrEnum):
    """The values label a metric."""

    FAULT = "fault"
    OVER_SHARE = "overShare"


class Action(Enum):
    EVICT = "evict"
    SPARE = "spare"
    HOLD = "hold"  # until the brake lifts


class Policy(NamedTuple):
    grounds: frozenset[Ground]
    grace_seconds: float


class Fleet(NamedTuple):
    troubled: Mapping[str, NodeFacts]  # by the Node's name
    cards: int  # of every node
    pod: Callable[[str], PodFacts | None]  # by UID; None once it is over or going


class Verdict(NamedTuple):
    pod: PodFacts
    action: Action
    ground: Ground
    trouble: str  # completes "its ..."
    why_not: str = ""  # completes "because ...", unless the pod is evicted


class _Case(NamedTuple):
    """One pod that its node has named."""

    ground: Ground
    workload: Workload | None
    seen_at: float
    faults_in_a_row: int  # its own, and those of the pods that it has replaced
    grace_from: float = inf
    counted_at: float = inf  # from when the Node has had the lower count


class _Departure(NamedTuple):
    """A pod that left a faulty GPU."""

    case: _Case
    at: float


class Evictions(NamedTuple):
    cases: Mapping[str, _Case] = EMPTY  # by the pod's UID
    departures: tuple[_Departure, ...] = ()
    outbreak: Outbreak | None = None  # while it is set, the brake is on
    brake_lifts_at: float = inf


def step(
    before: Evictions, fleet: Fleet, policy: Policy, now: float, unix_time: float
) -> tuple[Evictions, list[Verdict], float]:
    """Gives the next state, a verdict for each pod whose time has come, and when it is next due."""
    outbreak, lifts_at = _brake(before, fleet, now)
    departures = _departures(before, fleet, now)
    by_workload: dict[Workload | None, list[_Departure]] = {}
    for departure in departures:
        by_workload.setdefault(departure.case.workload, []).append(departure)

    cases = {}
    verdicts = []
    due_at = lifts_at
    for pod, ground, trouble, node in _named_pods(fleet, policy):
        case = before.cases.get(pod.uid)
        if case is None or case.ground is not ground:
            earlier = by_workload.get(pod.workload, []) if ground is Ground.FAULT else []
            case = _Case(ground, pod.workload, now, 1 + _faults_before(pod, earlier, now, unix_time))
        is_counted = node.overcounted.isdisjoint(pod.names)
        cases[pod.uid] = case = case._replace(
            grace_from=min(case.grace_from, now), counted_at=min(case.counted_at, now) if is_counted else inf
        )

        why_spared = pod.why_spared or _why_suspected(case)
        act_at = now  # a node names a pod that is over its share only once that has lasted
        if ground is Ground.FAULT:
            act_at = case.grace_from + policy.grace_seconds
            if not (why_spared or outbreak):
                act_at = max(act_at, case.counted_at + SCHEDULER_SECONDS)
        if now < act_at:
            due_at = min(due_at, act_at)
        elif why_spared:
            verdicts.append(Verdict(pod, Action.SPARE, ground, trouble, why_spared))
        elif outbreak:
            verdicts.append(Verdict(pod, Action.HOLD, ground, trouble, str(outbreak)))
        else:
            verdicts.append(Verdict(pod, Action.EVICT, ground, trouble))
    return Evictions(cases, departures, outbreak, lifts_at), verdicts, due_at


def unseeing(state: Evictions) -> Evictions:
    """For a controller whose watches are down. A cause may end meanwhile, so each grace starts anew."""
    cases = {uid: case._replace(grace_from=inf, counted_at=inf) for uid, case in state.cases.items()}
    return state._replace(cases=cases, brake_lifts_at=inf)


def _brake(before: Evictions, fleet: Fleet, now: float) -> tuple[Outbreak | None, float]:
    if outbreak := brake.outbreak(fleet.troubled, fleet.cards):
        return outbreak, inf
    lifts_at = min(before.brake_lifts_at, now + _BRAKE_LIFT_SECONDS)
    return (before.outbreak, lifts_at) if before.outbreak and now < lifts_at else (None, inf)


def _named_pods(fleet: Fleet, policy: Policy) -> Iterator[tuple[PodFacts, Ground, str, NodeFacts]]:
    """A node is believed only about GPU pods that are bound to it, so its token can remove no other."""
    for name, node in fleet.troubled.items():
        troubles = {
            uid: (ground, trouble)
            for ground, named in ((Ground.OVER_SHARE, node.excesses), (Ground.FAULT, node.faults))
            if ground in policy.grounds
            for uid, trouble in named.items()
        }
        for uid, (ground, trouble) in troubles.items():
            pod = fleet.pod(uid)
            if pod and pod.node == name:
                yield pod, ground, trouble, node


def _departures(before: Evictions, fleet: Fleet, now: float) -> tuple[_Departure, ...]:
    """A pod that the fault has killed counts as much as one that was evicted."""
    remembered = (each for each in before.departures if now < each.at + _REMEMBERED_SECONDS)
    new = (
        _Departure(case, now)
        for uid, case in before.cases.items()
        if case.ground is Ground.FAULT and case.workload and not fleet.pod(uid)
    )
    return (*remembered, *new)


def _faults_before(pod: PodFacts, departures: list[_Departure], now: float, unix_time: float) -> int:
    """Nothing links a pod to the one that it replaces, so that is any that left as this one was made."""
    if unix_time - pod.started_at > _SOON_SECONDS:
        return 0
    created_at = now - (unix_time - pod.created_at)
    replaced = (
        each.case.faults_in_a_row
        for each in departures
        if each.case.seen_at - _CLOCK_ERROR_SECONDS <= created_at <= each.at + _SOON_SECONDS
    )
    return max(replaced, default=0)


def _why_suspected(case: _Case) -> str | None:
    if case.workload is None or case.faults_in_a_row < _MOST_FAULTS_IN_A_ROW:
        return None
    return (
        f"{case.faults_in_a_row} pods of {case.workload.kind} {case.workload.name} in a row have met a "
        "fault, so the workload may be the cause; delete the pod to move it anyway"
    )
