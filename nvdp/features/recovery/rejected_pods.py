"""This module deletes the GPU pods of its node that the kubelet has rejected, once nothing needs them.

After a reboot the kubelet fails every GPU pod that it admits before the plugin is up. Controllers replace
those pods, but most leave the failed ones lying until the cluster has 12,500 of them.
"""

import logging
from collections.abc import Collection

from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.kube.client.api import PODS, ApiFailure
from nvdp.kube.client.own_node import BoundPod, OwnNode
from nvdp.kube.purpose import Purpose
from nvdp.support.pacing import Backoff
from nvdp.support.workers import NEVER, TryAgain, Workers

log = logging.getLogger(__name__)

_PURPOSE = Purpose("delete the pods that the kubelet rejected", chart_value="recovery.deleteRejected=true")
_BACKOFF = Backoff(first_seconds=1.0, longest_seconds=60.0)
# The first two ignore a failed pod, and a Job keeps a finalizer on one until it has counted it. A StatefulSet
# or a DaemonSet deletes its own, and any other controller may yet have to read the failure.
_KNOWN_CONTROLLERS = ("ReplicaSet", "ReplicationController", "Job")


def may_delete(pod: BoundPod, own_names: Collection[str]) -> bool:
    metadata = pod.metadata
    if pod.status.phase != "Failed" or metadata.deletion_timestamp or metadata.finalizers:
        return False
    is_gpu = ResourceNames().is_gpu
    gpus = [name for name in pod.spec.requests() if name in own_names or is_gpu(name)]
    # The second comes from a kubelet whose count is too low, as when it starts without its checkpoint.
    is_rejected = any(pod.status.reason in ("UnexpectedAdmissionError", f"OutOf{name}") for name in gpus)
    return is_rejected and metadata.controller is not None and metadata.controller.kind in _KNOWN_CONTROLLERS


class RejectedPods:
    def __init__(self, own_node: OwnNode, workers: Workers) -> None:
        self._node = own_node
        self._own_names = frozenset[str]()
        self._deleted: set[str] = set()  # the UIDs that the watch may still show
        self._job = workers.side_job("rejected-pods", self._delete, _BACKOFF)
        own_node.follow_pods(_PURPOSE, lambda _: self._job.wake())

    def follow(self, own_names: frozenset[str]) -> None:
        if own_names != self._own_names:
            self._own_names = own_names
            self._job.wake()

    def _delete(self, _now: float) -> float:
        due = {
            pod.metadata.uid: pod
            for pod in self._node.pods(_PURPOSE)
            if isinstance(pod, BoundPod) and may_delete(pod, self._own_names)
        }
        self._deleted &= due.keys()
        for uid in sorted(due.keys() - self._deleted):
            try:
                is_done = self._node.client.api(_PURPOSE).delete(PODS, due[uid].metadata)
            except ApiFailure:
                continue  # one pod that a policy protects must not keep the others
            self._deleted.add(uid)
            if is_done:
                log.info("deleted %s, which the kubelet had rejected", due[uid].metadata.path)
        if due.keys() - self._deleted:
            raise TryAgain
        return NEVER
