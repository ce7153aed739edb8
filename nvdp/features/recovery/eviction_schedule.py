"""This module decides which pods are evicted from a faulty GPU, and when. It does no I/O.

The lower count must be on the Node first. Otherwise the scheduler sends the replacement straight back, and
the kubelet rejects it, many times over for a StatefulSet.
"""

from collections.abc import Iterable, Mapping
from math import inf
from typing import NamedTuple

from nvdp.kube.bound_pods import is_held_by
from nvdp.kube.objects import Pod
from nvdp.kube.scheduling import SCHEDULER_SECONDS
from nvdp.model import EMPTY, Claim

EVICT_ANNOTATION = "nvdp.local/evict"
RETRY_SECONDS = 5.0  # as for `kubectl drain`


class FaultReport(NamedTuple):
    """What the reconciler's last pass says."""

    claims: Mapping[Claim, str] = EMPTY  # those on faulty devices, each with its fault
    healthy: Mapping[str, int] = EMPTY  # each name's true count


class AffectedPod(NamedTuple):
    pod: Pod
    fault: str
    faulty_since: float
    counted_since: float = inf  # from when the Node has had the lower count
    retry_at: float = -inf


class EvictionStep(NamedTuple):
    affected: dict[str, AffectedPod]  # by UID; the state for the next step
    evictions: list[AffectedPod]
    spared: list[tuple[Pod, str]]
    due_at: float


def step(
    before: Mapping[str, AffectedPod],
    report: FaultReport,
    pods: Iterable[Pod],
    allocatable: Mapping[str, int] | None,
    grace_seconds: float,
    now: float,
) -> EvictionStep:
    """`allocatable` is the Node's, and None until that has been read."""
    affected = {}
    evictions = []
    spared = []
    due_at = inf
    for pod in pods:
        if pod.has_ended or pod.metadata.deletion_timestamp:
            continue
        requests = pod.spec.requests()
        claims = [claim for claim in report.claims if claim.resource in requests and is_held_by(claim, pod)]
        if not claims:
            continue
        fault = report.claims[claims[0]]
        entry = before.get(pod.metadata.uid) or AffectedPod(pod, fault, faulty_since=now)
        names = {claim.resource for claim in claims} | (requests.keys() & report.healthy.keys())
        is_counted = allocatable is not None and has_lower_counts(allocatable, report.healthy, names)
        counted_since = min(entry.counted_since, now) if is_counted else inf
        entry = entry._replace(pod=pod, fault=fault, counted_since=counted_since)

        why_spared = _why_spared(pod)
        act_at = entry.faulty_since + grace_seconds
        if not why_spared:
            act_at = max(act_at, counted_since + SCHEDULER_SECONDS, entry.retry_at)
        if now < act_at:
            due_at = min(due_at, act_at)
        elif why_spared:
            message = f"nvdp does not evict this pod, because {why_spared}. Its {fault}"
            spared.append((pod, message))
        else:
            evictions.append(entry)
            entry = entry._replace(retry_at=now + RETRY_SECONDS)
            due_at = min(due_at, entry.retry_at)
        affected[pod.metadata.uid] = entry
    return EvictionStep(affected, evictions, spared, due_at)


def has_lower_counts(
    allocatable: Mapping[str, int], healthy: Mapping[str, int], names: Iterable[str]
) -> bool:
    """Whether the Node offers no more of these names than the plan does."""
    return all(allocatable.get(name, 0) <= healthy.get(name, 0) for name in names)


def is_static(pod: Pod) -> bool:
    """An eviction removes only the mirror of such a pod, and its containers run on."""
    controller = pod.metadata.controller
    return controller is not None and controller.kind == "Node"


def _why_spared(pod: Pod) -> str | None:
    if pod.metadata.annotations.get(EVICT_ANNOTATION, "").strip().lower() == "false":
        return f'it has the annotation {EVICT_ANNOTATION}: "false"'
    if is_static(pod):
        return "it is a static pod"
    return None if pod.metadata.controller else "no controller would replace it"
