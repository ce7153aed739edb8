"""The publisher shows the daemon's state through Kubernetes, so that nobody needs an exec to learn it.

One side job keeps the annotation and the two conditions equal to the latest report. Another sends the
Events, so that trouble with either kind of write does not hold up the other. The reconciler only hands over
reports, and never waits.
"""

import random
import threading
import time
from collections import Counter
from collections.abc import Callable
from contextlib import suppress
from math import inf

from msgspec.structs import replace

from nvdp.cluster import events
from nvdp.cluster.events import Event, EventRecorder
from nvdp.cluster.own_node import ApiFailure, ApiObject, Feature, OwnNode
from nvdp.fleet import published
from nvdp.fleet.published import ANNOTATION, Condition, FaultHit, NodeReport, NodeStatus
from nvdp.support.pacing import Backoff, RateLimit
from nvdp.support.workers import Workers

_STATUS = Feature("publish the node's status", chart_value="status.enabled=true")
_EVENTS = Feature("publish Events", chart_value="status.enabled=true")
_GATHER_SECONDS = 0.3  # one change often takes the reconciler several passes
_START_SECONDS = 10.0  # a daemon that has no plan yet says so only after this long
_LASTING_WAIT_SECONDS = 3.0  # a shorter wait is part of any start or change, and gets no Event
_REREAD_SECONDS = 300.0  # the Node may have been edited, or deleted and registered again
_MOST_QUEUED_EVENTS = 100


class StatusPublisher:
    def __init__(self, own_node: OwnNode, workers: Workers) -> None:
        self._node = own_node
        self._started_at = time.monotonic()
        self._events = _EventQueue(own_node)
        self._status_job = _Job(own_node, self._write_status)
        self._report: NodeReport | None = None
        self._changed_at: float | None = None  # of the first report that is not on the Node
        self._seen_node: ApiObject | None = None
        self._reread_at = 0.0
        self._limit = RateLimit(burst=5, interval_seconds=10.0)
        self._is_stopping = False
        self._has_stopped = threading.Event()
        workers.start_side_job("status-publisher", self._status_job.run)
        workers.start_side_job("event-publisher", self._events.job.run)

    def publish(self, report: NodeReport) -> None:
        if report != self._report:
            self._report = report
            self._events.observe(report)
            self._status_job.wake()

    def stop(self, seconds: float) -> None:
        """Mark the annotation as stopped, and wait that long at most for the write."""
        self._is_stopping = True
        self._status_job.wake(skip_backoff=True)
        self._has_stopped.wait(seconds)

    def _write_status(self) -> float:
        """Returns when it is due again."""
        is_stopping = self._is_stopping
        if self._report is None or self._has_stopped.is_set():
            if is_stopping:
                self._has_stopped.set()
            return inf
        node = self._current_node()
        report = self._report
        patch = _patch(node, report, stopped=is_stopping)
        now = time.monotonic()
        if patch:
            self._changed_at = self._changed_at or now
            due_at = max(self._changed_at + _GATHER_SECONDS, self._limit.allowed_at)
            if report.present is None:
                due_at = max(due_at, self._started_at + _START_SECONDS)
            if now < due_at and not is_stopping:
                return due_at
            self._seen_node = None  # a patch that gets no answer may have been applied
            self._seen_node = self._node.patch_status(_STATUS, patch)
            self._limit.spend(now)
        self._changed_at = None
        if is_stopping:
            self._has_stopped.set()
        return self._reread_at

    def _current_node(self) -> ApiObject:
        if self._seen_node is None or time.monotonic() >= self._reread_at:
            self._seen_node = self._node.get(_STATUS)
            self._reread_at = time.monotonic() + _REREAD_SECONDS * random.uniform(1.0, 1.5)
            self._events.start_from(_annotation(self._seen_node))
        return self._seen_node


def _annotation(node: ApiObject) -> str:
    return str(node["metadata"].get("annotations", {}).get(ANNOTATION, ""))


def _patch(node: ApiObject, report: NodeReport, *, stopped: bool) -> ApiObject:
    """What the Node lacks of the report. Empty if nothing."""
    patch: ApiObject = {}
    text = published.encode(replace(report.status, stopped=stopped))
    if text != _annotation(node):
        patch["metadata"] = {"annotations": {ANNOTATION: text}}
    existing = {entry["type"]: entry for entry in node.get("status", {}).get("conditions", ())}
    conditions = [
        _condition(condition, existing.get(condition.type, {}))
        for condition in report.conditions
        if not condition._asdict().items() <= existing.get(condition.type, {}).items()
    ]
    if conditions:
        patch["status"] = {"conditions": conditions}
    return patch


def _condition(condition: Condition, existing: ApiObject) -> ApiObject:
    now = events.timestamp()
    since = existing.get("lastTransitionTime") if existing.get("status") == condition.status else None
    return condition._asdict() | {"lastHeartbeatTime": now, "lastTransitionTime": since or now}


class _Job:
    """Runs a step whenever it is woken or the step's own time has come, and backs off after a failure."""

    def __init__(self, own_node: OwnNode, step: Callable[[], float]) -> None:
        self._node = own_node
        self._step = step
        self._woken = threading.Event()
        self._retry_at = 0.0
        own_node.on_stop(self.wake)

    def wake(self, *, skip_backoff: bool = False) -> None:
        if skip_backoff:
            self._retry_at = 0.0
        self._woken.set()

    def run(self) -> None:
        backoff = Backoff(first_seconds=1.0, longest_seconds=60.0)
        while not self._node.is_stopped:
            due_at = self._retry_at
            if time.monotonic() >= due_at:
                try:
                    due_at = self._step()
                    backoff.reset()
                except ApiFailure:
                    self._retry_at = time.monotonic() + backoff.next_delay()
                    due_at = self._retry_at
            self._woken.wait(None if due_at == inf else max(due_at - time.monotonic(), 0.0))
            self._woken.clear()


class _EventQueue:
    """The Events that are still to be sent. Repeats fold while they wait for the rate limit."""

    def __init__(self, own_node: OwnNode) -> None:
        self._node = own_node
        self._recorder = EventRecorder(own_node, _EVENTS)
        self._node_limit = RateLimit(burst=20, interval_seconds=30.0)
        self._pod_limit = RateLimit(burst=25, interval_seconds=5.0)
        self._lock = threading.Lock()  # guards all that follows
        self._inherited: str | None = None  # the annotation as this daemon first read it
        self._report: NodeReport | None = None
        self._announced: NodeStatus | None = None
        self._queued: Counter[Event] = Counter()
        self._wait_due_at: dict[tuple[str, str], float] = {}  # infinite once it has been announced
        self._old_faults: set[str] = set()  # the UUIDs whose pods an earlier daemon has told
        self._handled_hits: set[FaultHit] = set()
        self.job = _Job(own_node, self._send)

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
            self._wait_due_at = dict.fromkeys(events.waits(before), inf)
            self._old_faults = {
                device.uuid or "" for device in before.withheld if device.state == "unhealthy"
            }
        self._announced = report.status
        self._queue(*events.node_events(before, report.status, report.present))

        lasting_at = time.monotonic() + _LASTING_WAIT_SECONDS
        self._wait_due_at = {
            key: self._wait_due_at.get(key, lasting_at) for key in events.waits(report.status)
        }
        self._old_faults &= {device.uuid for device in report.status.withheld if device in before.withheld}
        faults = {(hit.uuid, hit.message) for hit in report.hits}
        self._handled_hits = {hit for hit in self._handled_hits if (hit.uuid, hit.message) in faults}
        self.job.wake()

    def _queue(self, *new_events: Event) -> None:
        self._queued.update(new_events)
        while len(self._queued) > _MOST_QUEUED_EVENTS:
            del self._queued[next(iter(self._queued))]

    def _send(self) -> float:
        """Returns when it is due again."""
        return min(self._queue_lasting_waits(), self._send_to_node(), self._send_to_pods())

    def _queue_lasting_waits(self) -> float:
        now = time.monotonic()
        with self._lock:
            waits = events.waits(self._announced) if self._announced else {}
            lasting = [key for key, due_at in self._wait_due_at.items() if due_at <= now]
            self._queue(
                *(Event(events.WAITING, line) for line in published.summary(map(waits.__getitem__, lasting)))
            )
            self._wait_due_at |= dict.fromkeys(lasting, inf)
            return min(self._wait_due_at.values(), default=inf)

    def _send_to_node(self) -> float:
        while True:
            with self._lock:
                if not self._queued:
                    return inf
                event, repeats = next(iter(self._queued.items()))
            if time.monotonic() < self._node_limit.allowed_at:
                return self._node_limit.allowed_at
            self._recorder.send_to_node(event, repeats)
            self._node_limit.spend(time.monotonic())
            with self._lock:
                self._queued -= Counter({event: repeats})

    def _send_to_pods(self) -> float:
        with self._lock:
            hits = self._report.hits if self._report and self._announced else ()
            untold = [
                hit for hit in hits if hit.uuid not in self._old_faults and hit not in self._handled_hits
            ]
        if not untold:
            return inf
        if time.monotonic() < self._pod_limit.allowed_at:
            return self._pod_limit.allowed_at
        # An Event shows under a pod only if it has the pod's UID, and the kubelet's records outlive pods.
        live_pods = [pod for pod in self._node.pods(_EVENTS) if not pod.is_finished]
        pods = {name: pod for pod in live_pods for name in (pod.uid, pod.full_name)}
        for hit in untold:
            if time.monotonic() < self._pod_limit.allowed_at:
                return self._pod_limit.allowed_at
            handled = {hit}
            if (pod := pods.get(hit.pod)) and hit not in self._handled_hits:
                self._recorder.send_to_pod(pod, Event(events.FAULT, hit.message))
                self._pod_limit.spend(time.monotonic())
                handled = {hit._replace(pod=pod.uid), hit._replace(pod=pod.full_name)}
            with self._lock:
                self._handled_hits |= handled
        return inf


def _inherited_status(annotation: str, current: NodeStatus) -> NodeStatus:
    """What an earlier daemon has announced. On a node that had none, the MIG layouts are no news."""
    with suppress(ValueError):
        inherited = published.decode(annotation)
        # What was cut from the annotation cannot be compared, and must not be announced at each start.
        return current if inherited.omitted and inherited.boot_id == current.boot_id else inherited
    return NodeStatus(version=current.version, nvdp=current.nvdp, mig=current.mig)
