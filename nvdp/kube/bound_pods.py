"""This module says which resources a pod that is bound to the node has yet to get from the kubelet."""

from collections.abc import Collection, Sequence

from nvdp.kube.objects import Container, Pod
from nvdp.model import Claim
from nvdp.planning.matching import Need


def awaited_resources(pod: Pod, claims: Sequence[Claim]) -> set[str]:
    """The names whose withdrawal would fail this pod."""
    # The kubelet gives a pod its start time only after admission.
    if pod.has_ended or pod.metadata.deletion_timestamp or pod.status.start_time:
        return set()
    own_claims = [claim for claim in claims if is_held_by(claim, pod)]

    def devices(container: Container, resource: str) -> set[str]:
        # Later containers reuse a plain init container's devices, which then go by their names.
        is_reused = _is_plain_init(container, pod)
        claims = (claim for claim in own_claims if is_reused or claim.container == container.name)
        return {claim.device_id for claim in claims if claim.resource == resource}

    return {
        resource
        for container in pod.spec.all_containers
        for resource, count in container.requests().items()
        if len(devices(container, resource)) < count
    }


def is_held_by(claim: Claim, pod: Pod) -> bool:
    # A UID tells a StatefulSet's new pod from the old one of the same name.
    if claim.pod_uid:
        return claim.pod_uid == pod.metadata.uid
    return claim.listed and claim.holder == pod.metadata.path


def unserved_needs(pod: Pod, base: str, aliases: Collection[str], claims: Sequence[Claim]) -> list[Need]:
    """What the kubelet has yet to ask for this pod, in its order. `aliases` are the partial ones."""
    if pod.has_ended or pod.status.start_time:
        return []
    containers = pod.spec.all_containers
    served = {claim.container for claim in claims if claim.resource == base and is_held_by(claim, pod)}
    tokens = pod.spec.requests()
    needs: list[Need] = []
    reusable = 0
    for position, container in enumerate(containers):
        asked = container.requests()[base]
        count = max(asked - reusable, 0)
        # The kubelet gives a plain init container's devices to later containers, without asking which.
        is_reused = _is_plain_init(container, pod)
        reusable = max(reusable, asked) if is_reused else max(reusable - asked, 0)
        users = containers[position:] if is_reused else [container]
        named = frozenset(name for user in users for name in user.requests() if name in aliases)
        covered = min([count, *(tokens[alias] for alias in named)]) if named else 0
        tokens.subtract(dict.fromkeys(named, covered))
        if container.name in served:
            needs.clear()
        elif count:
            needs.append(Need(container.name, count, named, covered))
    return needs


def _is_plain_init(container: Container, pod: Pod) -> bool:
    return container.restart_policy != "Always" and container in pod.spec.init_containers
