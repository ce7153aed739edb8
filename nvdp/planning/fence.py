"""This module decides when a fenced node is drained, which is when a withdrawal can fail no pod.

The fence tells the scheduler that the node has none of a resource. The scheduler may still bind pods for a
moment, and the kubelet may be slow to admit those that are bound. So the proof has two parts: the Node has
said 0 for SCHEDULER_SECONDS without a break, and every pod that is bound after that time has been admitted.

Each status update of the kubelet restores the count for a moment. Pods that are sent then do no harm before
the withdrawal, but fail if the two coincide. So the withdrawal also keeps clear of the kubelet's next update.
"""

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nvdp.model import Claim

SCHEDULER_SECONDS = 1.0
# By default the kubelet pauses 10 s between updates, plus up to 4% of jitter. An update takes time too.
_SHORTEST_PERIOD_SECONDS = 10.0
_LONGEST_PERIOD_SECONDS = 10.5
_HEARTBEAT_ROUNDING_SECONDS = 1.0
_WITHDRAWAL_SECONDS = 1.0  # from the verdict until the kubelet has the new list


class ContainerRequest(NamedTuple):
    name: str
    counts: Mapping[str, int]  # by resource name
    is_plain_init: bool = False  # an init container that is no sidecar


class BoundPod(NamedTuple):
    """A pod that the API server shows on this node."""

    namespace: str
    name: str
    uid: str
    containers: tuple[ContainerRequest, ...] = ()
    is_finished: bool = False  # it succeeded, failed or was turned away
    is_being_deleted: bool = False
    is_acknowledged: bool = False  # it has a start time, which the kubelet sets only after admission

    @property
    def full_name(self) -> str:
        return f"{self.namespace}/{self.name}"


def drained(
    zero_since: Mapping[str, float], pods: Iterable[BoundPod], listed_at: float, claims: Sequence[Claim]
) -> frozenset[str]:
    """The resource names that can be withdrawn now.

    `zero_since` has, for each fenced name, the time since which the Node has said 0. When the kubelet's
    status update restores a count, that time starts again, and so an earlier list of pods proves nothing.
    """
    awaited = {name for pod in pods for name in awaited_resources(pod, claims)}
    settled = {name for name, since in zero_since.items() if listed_at >= since + SCHEDULER_SECONDS}
    return frozenset(settled - awaited)


def seconds_until_clear_of_update(heartbeat_age: float, zero_age: float) -> float:
    """How long a withdrawal must wait so that no status update of the kubelet can coincide with it.

    The Node's heartbeat dates the last update that wrote anything, and the later ones can be reckoned from
    it, ever less exactly. While a count is held at 0 every update writes, which makes the heartbeat new. If
    none has come for a whole period, the kubelet is down or has other timings, and waiting gains nothing.
    """
    periods = (heartbeat_age + _WITHDRAWAL_SECONDS) // _SHORTEST_PERIOD_SECONDS
    if periods < 1:
        return 0.0
    until_latest_update = periods * _LONGEST_PERIOD_SECONDS + _HEARTBEAT_ROUNDING_SECONDS - heartbeat_age
    return max(min(until_latest_update, _LONGEST_PERIOD_SECONDS + _WITHDRAWAL_SECONDS - zero_age), 0.0)


def awaited_resources(pod: BoundPod, claims: Sequence[Claim]) -> set[str]:
    """The resource names whose withdrawal would fail this pod, since the kubelet has yet to admit it."""
    if pod.is_finished or pod.is_being_deleted or pod.is_acknowledged:
        return set()
    own_claims = [claim for claim in claims if _is_held_by(claim, pod)]
    return {
        resource
        for container in pod.containers
        for resource, count in container.counts.items()
        if len(_devices(container, resource, own_claims)) < count
    }


def _is_held_by(claim: Claim, pod: BoundPod) -> bool:
    # A UID tells a StatefulSet's new pod from the old one of the same name.
    return claim.pod_uid == pod.uid if claim.pod_uid else claim.listed and claim.holder == pod.full_name


def _devices(container: ContainerRequest, resource: str, own_claims: list[Claim]) -> set[str]:
    # Later containers reuse a plain init container's devices, which then go by their names.
    return {
        claim.device_id
        for claim in own_claims
        if claim.resource == resource and (container.is_plain_init or claim.container == container.name)
    }
