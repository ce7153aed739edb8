"""This module turns the daemon's reports into Events on the Node and on pods, within a budget of writes."""

import threading
from collections import Counter
from contextlib import suppress

from msgspec.structs import replace

from nvdp.kube import published
from nvdp.kube.client import events
from nvdp.kube.client.events import Announcement, EventRecorder
from nvdp.kube.client.own_node import Feature
from nvdp.kube.client.watches import Watches
from nvdp.kube.published import FaultHit, NodeReport, NodeStatus
from nvdp.support.pacing import Backoff, RateLimit
from nvdp.support.workers import NEVER, Workers

_EVENTS = Feature("publish Events", chart_value="status.enabled=true")
_BACKOFF = Backoff(first_seconds=1.0, longest_seconds=60.0)
_LASTING_WAIT_SECONDS = 3.0  # a shorter wait is part of any start or change, and gets no Event
_MOST_QUEUED_EVENTS = 100


class EventQueue:
    """The Events that are still to be sent. Repeats fold while they wait for the rate limit."""

    def __init__(self, watches: Watches, workers: Workers) -> None:
        self._watches = watches
        self._clock = workers.clock
        self._recorder = EventRecorder(watches.own_node, _EVENTS)
        self._node_limit = RateLimit(burst=20, interval_seconds=30.0)
        self._pod_limit = RateLimit(burst=25, interval_seconds=5.0)
        self._lock = threading.Lock()  # guards all that follows
        self._inherited: str | None = None  # the annotation as this daemon first read it
        self._report: NodeReport | None = None
        self._announced: NodeStatus | None = None
        self._queued: Counter[Announcement] = Counter()
        self._wait_due_at: dict[tuple[str, str], float] = {}  # infinite once it has been announced
        self._old_faults: set[str] = set()  # the UUIDs whose pods an earlier daemon has told
        self._handled_hits: set[FaultHit] = set()
        self._job = workers.side_job("event-publisher", self._send, _BACKOFF)
        watches.follow_pods(_EVENTS, lambda _: None)

    def start_from(self, annotation: str) -> None:
        with self._lock:
            if self._inherited is None:
                self._inherited = annotation
                self._queue_changes()

    def observe(self, report: NodeReport) -> None:
        with self._lock:
            self._report = report
            self._queue_changes()

    def _queue_changes(self) -> None:
        report = self._report
        if report is None or report.present is None or self._inherited is None:
            return
        before = self._announced
        if before is None:
            before = _inherited_status(self._inherited, report.status)
            self._wait_due_at = dict.fromkeys(events.waits(before), NEVER)
            self._old_faults = {
                device.uuid or "" for device in before.withheld if device.state == "unhealthy"
            }
        self._announced = after = report.status_after(before)
        present = report.present | _slices_gone_with_their_faults(before, after, report.present)
        self._queue(*events.node_events(_with_every_fault(before), _with_every_fault(after), present))

        lasting_at = self._clock() + _LASTING_WAIT_SECONDS
        self._wait_due_at = {
            key: self._wait_due_at.get(key, lasting_at) for key in events.waits(report.status)
        }
        self._old_faults &= {device.uuid for device in report.status.withheld if device in before.withheld}
        faults = {(hit.uuid, hit.message) for hit in report.hits}
        self._handled_hits = {hit for hit in self._handled_hits if (hit.uuid, hit.message) in faults}
        self._job.wake()

    def _queue(self, *new_events: Announcement) -> None:
        self._queued.update(new_events)
        while len(self._queued) > _MOST_QUEUED_EVENTS:
            del self._queued[next(iter(self._queued))]

    def _send(self, now: float) -> float:
        return min(self._queue_lasting_waits(now), self._send_to_node(), self._send_to_pods())

    def _queue_lasting_waits(self, now: float) -> float:
        with self._lock:
            waits = events.waits(self._announced) if self._announced else {}
            lasting = [key for key, due_at in self._wait_due_at.items() if due_at <= now]
            self._queue(
                *(
                    Announcement(events.WAITING, line)
                    for line in published.summary(map(waits.__getitem__, lasting))
                )
            )
            self._wait_due_at |= dict.fromkeys(lasting, NEVER)
            return min(self._wait_due_at.values(), default=NEVER)

    def _send_to_node(self) -> float:
        while True:
            with self._lock:
                if not self._queued:
                    return NEVER
                event, repeats = next(iter(self._queued.items()))
            if self._clock() < self._node_limit.allowed_at:
                return self._node_limit.allowed_at
            self._recorder.send_to_node(event, repeats)
            self._node_limit.spend(self._clock())
            with self._lock:
                self._queued -= Counter({event: repeats})

    def _send_to_pods(self) -> float:
        with self._lock:
            hits = self._report.hits if self._report and self._announced else ()
            untold = [
                hit for hit in hits if hit.uuid not in self._old_faults and hit not in self._handled_hits
            ]
        if not untold:
            return NEVER
        if self._clock() < self._pod_limit.allowed_at:
            return self._pod_limit.allowed_at
        # An Event shows under a pod only if it has the pod's UID, and the kubelet's records outlive pods.
        live_pods = [pod for pod in self._watches.pods(_EVENTS) if not pod.has_ended]
        pods = {name: pod for pod in live_pods for name in (pod.metadata.uid, pod.metadata.path)}
        for hit in untold:
            if self._clock() < self._pod_limit.allowed_at:
                return self._pod_limit.allowed_at
            handled = {hit}
            if (pod := pods.get(hit.pod)) and hit not in self._handled_hits:
                self._recorder.send_to_pod(pod, Announcement(events.FAULT, hit.message))
                self._pod_limit.spend(self._clock())
                handled = {hit._replace(pod=pod.metadata.uid), hit._replace(pod=pod.metadata.path)}
            with self._lock:
                self._handled_hits |= handled
        return NEVER


def _with_every_fault(status: NodeStatus) -> NodeStatus:
    return replace(status, withheld=(*status.withheld, *status.failing, *status.earlier_faults))


def _slices_gone_with_their_faults(
    before: NodeStatus, after: NodeStatus, present: frozenset[str]
) -> set[str]:
    """A reboot or a reset destroys a faulty slice, so only its GPU can show that the fault has ended."""
    well = present - {device.index.partition(":")[0] for device in after.faults()}
    slices = ((device.uuid, *device.index.partition(":")) for device in before.faults())
    return {uuid for uuid, gpu, is_slice, _ in slices if uuid and is_slice and gpu in well}


def _inherited_status(annotation: str, current: NodeStatus) -> NodeStatus:
    """What an earlier daemon has announced. On a node that had none, the MIG layouts are no news."""
    with suppress(ValueError):
        inherited = published.decode(annotation)
        # What was cut from the annotation cannot be compared, and must not be announced at each start.
        return current if inherited.omitted and inherited.boot_id == current.boot_id else inherited
    return NodeStatus(version=current.version, nvdp=current.nvdp, mig=current.mig)
