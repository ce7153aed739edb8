"""This module evicts the pods of a faulty GPU when their schedule says so, and tells each pod what it did.

One job evicts and another sends the Events, so that trouble with an Event keeps no pod on a dead GPU.
"""

import logging
import threading

from nvdp.features.recovery import eviction_schedule
from nvdp.features.recovery.eviction_schedule import AffectedPod, FaultReport
from nvdp.kube.client import events
from nvdp.kube.client.events import Announcement, EventRecorder
from nvdp.kube.client.own_node import ApiFailure, Feature, PodOutcome
from nvdp.kube.client.watches import Watches
from nvdp.kube.objects import ApiNode, Pod
from nvdp.support.errors import one_line
from nvdp.support.pacing import Backoff
from nvdp.support.workers import NEVER, Workers

log = logging.getLogger(__name__)

_FEATURE = Feature("evict the pods of a faulty GPU", chart_value="recovery.evict=true")
_BACKOFF = Backoff(first_seconds=1.0, longest_seconds=30.0)
_MOST_UNSENT_EVENTS = 256


class Evictor:
    def __init__(self, watches: Watches, workers: Workers, grace_seconds: float) -> None:
        self._watches = watches
        self._grace_seconds = grace_seconds
        self._recorder = EventRecorder(watches.own_node, _FEATURE)
        self._report = FaultReport()
        self._node: ApiNode | None = None
        self._affected: dict[str, AffectedPod] = {}
        self._told: dict[str, str] = {}  # the reason of each pod's last Event, by its UID
        self._lock = threading.Lock()
        self._unsent: dict[str, tuple[Pod, Announcement]] = {}  # by UID, so only the latest word waits
        self._event_job = workers.side_job("eviction-events", self._send_events, _BACKOFF)
        self._job = workers.side_job("evictor", self._evict_due, _BACKOFF)
        watches.follow_node(_FEATURE, self._on_node)
        watches.follow_pods(_FEATURE, lambda _: self._job.wake())

    def follow(self, report: FaultReport) -> None:
        if report != self._report:
            self._report = report
            self._job.wake()

    def _on_node(self, node: ApiNode, _is_news: bool) -> None:
        self._node = node
        self._job.wake()

    def _evict_due(self, now: float) -> float:
        report = self._report
        pods = self._watches.pods(_FEATURE) if report.claims else ()
        allocatable = self._node.status.allocatable if self._node else None
        step = eviction_schedule.step(self._affected, report, pods, allocatable, self._grace_seconds, now)
        self._affected = step.affected
        self._told = {uid: reason for uid, reason in self._told.items() if uid in step.affected}
        for pod, event in step.spared:
            self._tell(pod, event)
        for entry in step.evictions:
            self._evict(entry.pod, entry.fault)
        return step.due_at

    def _evict(self, pod: Pod, fault: str) -> None:
        """A refusal concerns this pod alone, and the schedule has it tried again."""
        try:
            outcome = self._watches.own_node.evict_pod(_FEATURE, pod)
        except ApiFailure as failure:
            outcome = PodOutcome(is_done=False, refusal=str(failure))
        if outcome.is_done:
            self._tell(pod, Announcement(events.EVICTED, f"nvdp has evicted this pod, because its {fault}"))
        elif outcome.refusal is not None:
            message = f"nvdp cannot evict this pod yet, and keeps trying ({outcome.refusal}). Its {fault}"
            self._tell(pod, Announcement(events.EVICTION_BLOCKED, message))

    def _tell(self, pod: Pod, event: Announcement) -> None:
        uid = pod.metadata.uid
        if self._told.get(uid) == event.reason:
            return
        self._told[uid] = event.reason
        log.warning("%s: %s", pod.metadata.path, one_line(event.message))
        with self._lock:
            self._unsent[uid] = pod, event
            if len(self._unsent) > _MOST_UNSENT_EVENTS:
                del self._unsent[next(iter(self._unsent))]
        self._event_job.wake()

    def _send_events(self, _now: float) -> float:
        with self._lock:
            unsent = dict(self._unsent)
        for uid, (pod, event) in unsent.items():
            self._recorder.send_to_pod(pod, event)
            with self._lock:
                if self._unsent.get(uid) == (pod, event):
                    del self._unsent[uid]
        return NEVER
