"""This module deletes the GPU pods that a kubelet has rejected, once nothing needs them.

After a reboot the kubelet fails every GPU pod that it admits before the plugin is up. Controllers replace
those pods, but most leave the failed ones lying until the cluster has 12,500 of them.
"""

import logging
from collections.abc import Mapping

from prometheus_client import Counter

from nvdp.controller.parts import ControllerParts
from nvdp.controller.recovery.facts import NodeFacts
from nvdp.features.switches import DELETE_REJECTED_PODS
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.kube.client.api import PODS, ApiFailure
from nvdp.kube.objects import Pod
from nvdp.support.pacing import Backoff
from nvdp.support.workers import NEVER, TryAgain

log = logging.getLogger(__name__)

_PURPOSE = DELETE_REJECTED_PODS.purpose("delete the pods that a kubelet rejected")
_BACKOFF = Backoff(first_seconds=1.0, longest_seconds=60.0)
_LOOK_SECONDS = 1.0  # nothing says when the Lease or the watches come back
# The first two ignore a failed pod, and a Job keeps a finalizer on one until it has counted it. A StatefulSet
# or a DaemonSet deletes its own, and any other controller may yet have to read the failure.
_KNOWN_CONTROLLERS = ("ReplicaSet", "ReplicationController", "Job")


def lacked_names(pod: Pod) -> list[str]:
    """The extended resources for which the pod may have been rejected, unless its owner still needs it."""
    metadata, owner = pod.metadata, pod.metadata.controller
    if pod.status.phase != "Failed" or metadata.deletion_timestamp or metadata.finalizers:
        return []
    if owner is None or not owner.is_builtin(*_KNOWN_CONTROLLERS):
        return []
    # The second comes from a kubelet whose count is too low, as when it starts without its checkpoint.
    reason = pod.status.reason
    return [name for name in pod.spec.requests() if reason in ("UnexpectedAdmissionError", f"OutOf{name}")]


class RejectedPods:
    def __init__(self, parts: ControllerParts, nodes: Mapping[str, NodeFacts]) -> None:
        self._parts = parts
        self._nodes = nodes
        self._is_gpu = ResourceNames().is_gpu
        self._rejected: dict[str, Pod] = {}  # by "namespace/name", under the watches' lock
        self._deleted: set[str] = set()  # the UIDs that the watch may still show
        about = "Rejected pods that this replica has deleted."
        self._count = Counter("nvdp_controller_rejected_pods_deleted", about, registry=parts.metrics)
        self._job = parts.workers.side_job("rejected-pods", self._delete, _BACKOFF)

    def put_pod(self, path: str, pod: Pod | None) -> None:
        self._rejected.pop(path, None)
        if pod and lacked_names(pod):
            self._rejected[path] = pod
            self.wake()

    def wake(self) -> None:
        self._job.wake()

    def _lacked_a_gpu(self, pod: Pod) -> bool:
        served = self._nodes.get(pod.spec.node_name or "", NodeFacts()).names
        return any(name in served or self._is_gpu(name) for name in lacked_names(pod))

    def _delete(self, now: float) -> float:
        parts = self._parts
        with parts.watches.lock:
            rejected = list(self._rejected.values())
        due = {pod.metadata.uid: pod.metadata for pod in rejected if self._lacked_a_gpu(pod)}
        self._deleted &= due.keys()
        for uid in sorted(due.keys() - self._deleted):
            if not (parts.election.is_leader and parts.watches.is_current):
                return now + _LOOK_SECONDS
            try:
                is_done = parts.client.api(_PURPOSE).delete(PODS, due[uid])
            except ApiFailure:
                continue  # one pod that a policy protects must not keep the others
            self._deleted.add(uid)
            if is_done:
                self._count.inc()
                log.info("deleted %s, which the kubelet had rejected", due[uid].path)
        if due.keys() - self._deleted:
            raise TryAgain
        return NEVER
