"""This module announces what changes between the daemon's reports, in Events on the Node and on pods."""

import threading

from nvdp.features.status import node_events
from nvdp.features.status.node_events import WAITING
from nvdp.features.status.report import NodeReport, PodNotice
from nvdp.features.switches import STATUS
from nvdp.kube.client.api import PODS
from nvdp.kube.client.events import EventQueue, Target
from nvdp.kube.client.own_node import OwnNode
from nvdp.kube.published import NodeStatus, summary
from nvdp.support.pacing import Backoff
from nvdp.support.workers import NEVER, Workers

_EVENTS = STATUS.purpose("publish Events")
_BACKOFF = Backoff(first_seconds=1.0, longest_seconds=60.0)
_LASTING_WAIT_SECONDS = 3.0  # a shorter wait is part of any start or change, and gets no Event


class Announcer:
    def __init__(self, own_node: OwnNode, workers: Workers) -> None:
        self._node = own_node
        self._events = EventQueue(own_node.client.api(_EVENTS), workers, own_node.name)
        self._clock = workers.clock
        self._lock = threading.Lock()  # guards all that follows
        self._inherited: str | None = None  # the annotation as this daemon first read it
        self._report: NodeReport | None = None
        self._announced: NodeStatus | None = None
        self._wait_due_at: dict[tuple[str, str], float] = {}  # infinite once it has been announced
        self._old_faults: set[str] = set()  # the UUIDs whose pods an earlier daemon has told
        self._told: set[PodNotice] = set()
        self._xid_times: dict[tuple[str, int], int] = {}
        self._xid_notices: set[PodNotice] = set()  # for the pods that held the GPU when the XID came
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
            for each in report.application_xids:
                if each.times > self._xid_times.get((each.uuid, each.xid), 0):
                    self._xid_notices.update(each.notices)
            self._xid_times = {(each.uuid, each.xid): each.times for each in report.application_xids}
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
                device.uuid for device in before.withheld if device.uuid and device.state == "unhealthy"
            }
        self._announced = report.status_after(before)
        for event in node_events.node_events(before, self._announced, report.present):
            self._events.add(Target.node(self._node.name), *event, warning=event.is_warning)

        lasting_at = self._clock() + _LASTING_WAIT_SECONDS
        self._wait_due_at = {
            key: self._wait_due_at.get(key, lasting_at) for key in node_events.waits(report.status)
        }
        self._old_faults &= {device.uuid for device in report.status.withheld if device in before.withheld}
        self._told = _still_due(self._told, report.notices)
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
            notices = self._report.notices if self._report and self._announced else ()
            untold = [
                each for each in notices if each.uuid not in self._old_faults and each not in self._told
            ]
            if not (untold or self._xid_notices):
                return
        # An Event shows under a pod only if it has the pod's UID, and the kubelet's records outlive pods.
        live_pods = [pod.metadata for pod in self._node.pods(_EVENTS) if not pod.has_ended]
        pods = {name: pod for pod in live_pods for name in (pod.uid, pod.path)}
        with self._lock:
            for notice in (*untold, *self._xid_notices):
                if (pod := pods.get(notice.pod)) and notice not in self._told:
                    self._events.add(Target.of(PODS, pod), notice.reason, notice.message, topic=notice.uuid)
                    if notice.uuid:  # the checkpoint may come to give the UID of a pod that was told by name
                        self._told |= {notice._replace(pod=pod.uid), notice._replace(pod=pod.path)}
            self._told.update(untold)
            self._xid_notices.clear()


def _still_due(told: set[PodNotice], notices: tuple[PodNotice, ...]) -> set[PodNotice]:
    """What is told of a fault is kept while the fault lasts, whatever its pods are called meanwhile."""
    faults = {(notice.uuid, notice.message) for notice in notices if notice.uuid}
    return {notice for notice in told if (notice.uuid, notice.message) in faults} | (told & set(notices))
