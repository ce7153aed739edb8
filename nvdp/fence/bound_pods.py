"""This module says which resources a pod that is bound to the node has yet to get from the kubelet."""

from collections.abc import Sequence

from nvdp.fleet.objects import Pod
from nvdp.model import Claim


def awaited_resources(pod: Pod, claims: Sequence[Claim]) -> set[str]:
    """The names whose withdrawal would fail this pod."""
    # The kubelet gives a pod its start time only after admission.
    if pod.has_ended or pod.metadata.deletion_timestamp or pod.status.start_time:
        return set()
    own_claims = [claim for claim in claims if is_held_by(claim, pod)]
    # Later containers reuse a plain init container's devices, which then go by their names.
    plain_inits = [
        container for container in pod.spec.init_containers if container.restart_policy != "Always"
    ]
    return {
        resource
        for container in pod.spec.all_containers
        for resource, count in container.requests().items()
        if count
        > len(
            {
                claim.device_id
                for claim in own_claims
                if claim.resource == resource
                and (claim.container == container.name or container in plain_inits)
            }
        )
    }


def is_held_by(claim: Claim, pod: Pod) -> bool:
    # A UID tells a StatefulSet's new pod from the old one of the same name.
    if claim.pod_uid:
        return claim.pod_uid == pod.metadata.uid
    return claim.listed and claim.holder == pod.metadata.path
