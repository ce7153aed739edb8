"""This module decides which waiting pods to delete, so that their replacements get a model that is free.

A pod's resources cannot be changed, so that is the only way to move one. It does no I/O.
"""

from collections.abc import Iterator
from math import inf
from typing import NamedTuple

from msgspec.structs import replace

from nvdp.controller.webhook.cluster_state import ClusterState, OwnerHistory
from nvdp.fleet.choice import pod_marks
from nvdp.fleet.choice.choice import Standing, Verdict
from nvdp.kube.objects import Pod, PodStatus

FREE_SECONDS = 5.0  # for which the other model must be free, since a pod that waits for it comes first
PASSED_OVER_SECONDS = 12.0  # the scheduler tries a pod again within 10 s of a card's becoming free
_REMEMBERED_SECONDS = 300.0
_LONGEST_PAUSE_SECONDS = 600.0

Line = tuple[str, ...]  # pods that wait for the same thing: their owner's UID, models and volumes


class Wait(NamedTuple):
    own_free_since: float = inf
    other_free_since: float = inf


class Move(NamedTuple):
    pod: Pod
    old: str
    new: str


def lines(pods: list[Pod]) -> dict[Line, list[Pod]]:
    """The oldest first."""
    found: dict[Line, list[Pod]] = {}
    for pod in sorted(pods, key=lambda pod: pod.metadata.creation_timestamp):
        owner = pod.metadata.controller
        assert owner
        found.setdefault(
            (owner.uid, *pod_marks.given(pod.metadata).models, *pod.spec.claim_names), []
        ).append(pod)
    return found


def step(state: ClusterState, pods: list[Pod], wait: Wait, most: int, now: float) -> tuple[Wait, list[Move]]:
    """For one line. Each move counts as made at once, so that no two pods are moved for one card."""
    owner = pods[0].metadata.controller
    assert owner
    state.ledger.expire(now)
    history = state.histories.get(owner.uid) or OwnerHistory()
    own, other = _verdicts(state, pods[0], history, now)
    is_own_free = own is not None and own.standing is Standing.FREE
    own_free_since = min(wait.own_free_since, now) if is_own_free else inf
    # Something that nvdp does not weigh keeps it off, such as its affinity to other pods. Every replica of
    # the controller notes that before the leader acts on it, or the replacement would get that model again.
    is_passed_over = now >= own_free_since + PASSED_OVER_SECONDS
    if own and is_passed_over:
        history.passed_over[own.name] = now + _REMEMBERED_SECONDS
        state.histories[owner.uid] = history
    would_move = other is not None and (is_passed_over or not is_own_free)
    wait = Wait(own_free_since, min(wait.other_free_since, now) if would_move else inf)
    if now < max(wait.other_free_since + FREE_SECONDS, history.next_round_at):
        return wait, []

    moves = list(_moves(state, pods[:most], history, now))
    if moves:
        history.next_round_at = now + min(FREE_SECONDS * 2**history.rounds, _LONGEST_PAUSE_SECONDS)
        history.rounds = min(history.rounds + 1, 16)
        state.histories[owner.uid] = history
    return wait, moves


def forget(state: ClusterState, now: float) -> None:
    state.histories = {
        uid: history
        for uid, history in state.histories.items()
        if now < max([history.next_round_at + _LONGEST_PAUSE_SECONDS, *history.passed_over.values()])
    }


def _moves(state: ClusterState, pods: list[Pod], history: OwnerHistory, now: float) -> Iterator[Move]:
    for pod in pods:
        _, other = _verdicts(state, pod, history, now)
        if other is None:
            return
        state.ledger.expect(_held_for(pod), replace(pod, spec=other.candidate.spec, status=PodStatus()), now)
        yield Move(pod, ", ".join(pod_marks.given(pod.metadata).models), other.name)


def release(state: ClusterState, moves: list[Move]) -> None:
    """Before the pods are deleted, or their replacements would find the cards taken."""
    for move in moves:
        state.ledger.settle(_held_for(move.pod))


def _held_for(pod: Pod) -> str:
    return f"after {pod.metadata.uid}"


def _verdicts(
    state: ClusterState, pod: Pod, history: OwnerHistory, now: float
) -> tuple[Verdict | None, Verdict | None]:
    """On the model that the pod has, and on the first other that is free."""
    models = pod_marks.given(pod.metadata).models
    verdicts = [
        each for choice in state.admission(pod).reconsider(pod).choices[:1] for each in choice.verdicts
    ]
    free = (each for each in verdicts if each.standing is Standing.FREE and each.name not in models)
    other = next((each for each in free if now >= history.passed_over.get(each.name, 0)), None)
    return next((each for each in verdicts if each.name in models), None), other
