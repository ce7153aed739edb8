"""This module announces what changes between the daemon's reports, in Events on the Node and on pods."""

import threading

from nvdp.features.status import node_events
from nvdp.features.status.node_events import FAULT, WAITING
from nvdp.kube.client.api import PODS
from nvdp.kube.client.events import Target
from nvdp.kube.client.own_node import OwnNode
from nvdp.kube.published import FaultHit, NodeReport, NodeStatus, summary
from nvdp.kube.purpose import Purpose
from nvdp.support.pacing import Backoff
from nvdp.support.workers import NEVER, Workers

_EVENTS = Purpose("publish Events", chart_value="status.enabled=true")
_BACKOFF = Backoff(first_seconds=1.0, longest_seconds=60.0)
_LASTING_WAIT_SECONDS = 3.0  # a shorter wait is part of any start or change, and gets no Event


class Announcer:
    def __init__(self, own_node: OwnNode, workers: Workers) -> None:
        self._node = own_node
        self._events = own_node.events
        self._clock = workers.clock
        self._lock = threading.Lock()  # guards all that follows
        self._inherited: str | None = None  # the annotation as this daemon first read it
        self._report: NodeReport | None = None
        self._announced: NodeStatus | None = None
        self._wait_due_at: dict[tuple[str, str], float] = {}  # infinite once it has been announced
        self._old_faults: set[str] = set()  # the UUIDs whose pods an earlier daemon has told
        self._handled_hits: set[FaultHit] = set()
        self._job = workers.side_job("announcer", self._announce_due, _BACKOFF)
        own_node.follow_pods(_EVENTS, lambda _: None)

    def start_from(self, annotation: str) -> None:
        with self._lock:
            if self._inherited is None:
                self._inherited = annotation
                self._announce_changes()

    def observe(self, report: NodeReport) -> None:
        with self._lock:
            self._report = report
            self._announce_changes()

    def _announce_changes(self) -> None:
        report = self._report
        if report is None or report.present is None or self._inherited is None:
            return
        before = self._announced
        if before is None:
            before = node_events.inherited_status(self._inherited, report.status)
            self._wait_due_at = dict.fromkeys(node_events.waits(before), NEVER)
            self._old_faults = {
                device.uuid or "" for device in before.withheld if device.state == "unhealthy"
            }
        self._announced = report.status_after(before)
        for event in node_events.node_events(before, self._announced, report.present):
            self._events.add(Target.node(self._node.name), *event, warning=event.is_warning)

        lasting_at = self._clock() + _LASTING_WAIT_SECONDS
        self._wait_due_at = {
            key: self._wait_due_at.get(key, lasting_at) for key in node_events.waits(report.status)
        }
        self._old_faults &= {device.uuid for device in report.status.withheld if device in before.withheld}
        faults = {(hit.uuid, hit.message) for hit in report.hits}
        self._handled_hits = {hit for hit in self._handled_hits if (hit.uuid, hit.message) in faults}
        self._job.wake()

    def _announce_due(self, now: float) -> float:
        due_at = self._announce_lasting_waits(now)
        self._tell_pods()
        return due_at

    def _announce_lasting_waits(self, now: float) -> float:
        with self._lock:
            waits = node_events.waits(self._announced) if self._announced else {}
            lasting = [key for key, due_at in self._wait_due_at.items() if due_at <= now]
            for line in summary(map(waits.__getitem__, lasting)):
                self._events.add(Target.node(self._node.name), WAITING, line, warning=False)
            self._wait_due_at |= dict.fromkeys(lasting, NEVER)
            return min(self._wait_due_at.values(), default=NEVER)

    def _tell_pods(self) -> None:
        with self._lock:
            hits = self._report.hits if self._report and self._announced else ()
            untold = [
                hit for hit in hits if hit.uuid not in self._old_faults and hit not in self._handled_hits
            ]
        if not untold:
            return
        # An Event shows under a pod only if it has the pod's UID, and the kubelet's records outlive pods.
        live_pods = [pod.metadata for pod in self._node.pods(_EVENTS) if not pod.has_ended]
        pods = {name: pod for pod in live_pods for name in (pod.uid, pod.path)}
        with self._lock:
            for hit in untold:
                if (pod := pods.get(hit.pod)) and hit not in self._handled_hits:
                    self._events.add(Target.of(PODS, pod), FAULT, hit.message, topic=hit.uuid)
                    self._handled_hits |= {hit._replace(pod=pod.uid), hit._replace(pod=pod.path)}
                self._handled_hits.add(hit)
