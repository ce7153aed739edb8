"""This module evicts the pods of a faulty GPU when their schedule says so, and tells each pod what it did.

One job evicts and another sends the Events, so that trouble with an Event keeps no pod on a dead GPU.
"""

import logging

from nvdp.features.recovery import eviction_schedule
from nvdp.features.recovery.eviction_schedule import AffectedPod, FaultReport
from nvdp.kube.client.api import PODS, ApiFailure
from nvdp.kube.client.events import Target
from nvdp.kube.client.own_node import OwnNode
from nvdp.kube.objects import ApiNode, Pod
from nvdp.kube.purpose import Purpose
from nvdp.support.errors import one_line
from nvdp.support.pacing import Backoff
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)

_PURPOSE = Purpose("evict the pods of a faulty GPU", chart_value="recovery.evict=true")
_BACKOFF = Backoff(first_seconds=1.0, longest_seconds=30.0)


class Evictor:
    def __init__(self, own_node: OwnNode, workers: Workers, grace_seconds: float) -> None:
        self._own = own_node
        self._grace_seconds = grace_seconds
        self._events = own_node.events
        self._report = FaultReport()
        self._node: ApiNode | None = None
        self._affected: dict[str, AffectedPod] = {}
        self._told: dict[str, str] = {}  # the reason of each pod's last Event, by its UID
        self._job = workers.side_job("evictor", self._evict_due, _BACKOFF)
        own_node.follow_node(_PURPOSE, self._on_node)
        own_node.follow_pods(_PURPOSE, lambda _: self._job.wake())

    def follow(self, report: FaultReport) -> None:
        if report != self._report:
            self._report = report
            self._job.wake()

    def _on_node(self, node: ApiNode, _is_news: bool) -> None:
        self._node = node
        self._job.wake()

    def _evict_due(self, now: float) -> float:
        report = self._report
        pods = self._own.pods(_PURPOSE) if report.claims else ()
        allocatable = self._node.status.allocatable if self._node else None
        step = eviction_schedule.step(self._affected, report, pods, allocatable, self._grace_seconds, now)
        self._affected = step.affected
        self._told = {uid: reason for uid, reason in self._told.items() if uid in step.affected}
        for pod, message in step.spared:
            self._tell(pod, "GpuEvictionSkipped", message)
        for entry in step.evictions:
            self._evict(entry.pod, entry.fault)
        return step.due_at

    def _evict(self, pod: Pod, fault: str) -> None:
        """A refusal concerns this pod alone, and the schedule has it tried again."""
        try:
            refusal = self._own.client.api(_PURPOSE).evict(pod, {"nvdp.local/eviction": "true"})
        except ApiFailure as failure:
            refusal = failure.answer.message
        if refusal is None:
            self._tell(pod, "GpuEvicted", f"nvdp has evicted this pod, because its {fault}")
        else:
            message = f"nvdp cannot evict this pod yet, and keeps trying ({refusal}). Its {fault}"
            self._tell(pod, "GpuEvictionBlocked", message)

    def _tell(self, pod: Pod, reason: str, message: str) -> None:
        if self._told.get(pod.metadata.uid) != reason:
            self._told[pod.metadata.uid] = reason
            log.warning("%s: %s", pod.metadata.path, one_line(message))
            self._events.add(Target.of(PODS, pod.metadata), reason, message)
