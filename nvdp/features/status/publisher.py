"""This module shows the daemon's state through Kubernetes, so that nobody needs an exec to learn it.

One side job keeps the annotation and the two conditions equal to the latest report. Another sends the
Events, so that trouble with either kind of write does not hold up the other. The reconciler only hands over
reports, and never waits.
"""

import random
import threading
import time

from msgspec.structs import replace

from nvdp.features.feature import Feature, Host
from nvdp.features.status.announcer import Announcer
from nvdp.features.status.node_report import report_of
from nvdp.features.status.report import Condition, NodeReport
from nvdp.features.switches import STATUS
from nvdp.kube import published
from nvdp.kube.client.api import ApiFailure, ApiObject
from nvdp.kube.client.events import timestamp
from nvdp.kube.client.own_node import OwnNode
from nvdp.kube.objects import ApiCondition, ApiNode
from nvdp.kube.published import ANNOTATION, NodeStatus
from nvdp.reporting.view import View
from nvdp.support.pacing import Backoff, RateLimit
from nvdp.support.workers import NEVER, Workers

_STATUS = STATUS.purpose("publish the node's status")
_CONDITIONS = STATUS.purpose("publish the node's conditions")
_BACKOFF = Backoff(first_seconds=1.0, longest_seconds=60.0)
_GATHER_SECONDS = 0.3  # one change often takes the reconciler several passes
_START_SECONDS = 10.0  # a daemon that has no plan yet says so only after this long
_REREAD_SECONDS = 300.0  # the Node may have been edited, or deleted and registered again


class StatusFeature(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self._publisher = StatusPublisher(host.own_node, host.workers)

    def follow(self, view: View) -> None:
        host = self.host
        self._publisher.publish(report_of(view, host.boot_id, host.flags, host.own_node.watched_pods))

    def stop(self, seconds: float) -> None:
        self._publisher.stop(seconds)


class StatusPublisher:
    def __init__(self, own_node: OwnNode, workers: Workers) -> None:
        self._node = own_node
        self._started_at = workers.clock()
        self._announcer = Announcer(own_node, workers)
        self._report: NodeReport | None = None
        self._changed_at: float | None = None  # of the first report that is not on the Node
        self._seen_node: ApiNode | None = None
        self._reread_at = 0.0
        self._limit = RateLimit(burst=5, interval_seconds=10.0)
        # The controller evicts unless it hears within the grace that a cause has ended.
        self._urgent_limit = RateLimit(burst=10, interval_seconds=2.0)
        self._is_refused = False  # the last write got an answer, and that was no
        self._is_stopping = False
        self._has_stopped = threading.Event()
        self._job = workers.side_job("status-publisher", self._write_status, _BACKOFF)

    def publish(self, report: NodeReport) -> None:
        if report != self._report:
            has_new_condition = self._report is not None and report.conditions != self._report.conditions
            self._report = report
            self._announcer.observe(report)
            self._job.wake(skip_backoff=self._is_refused and has_new_condition)

    def stop(self, seconds: float) -> None:
        """Mark the annotation as stopped, and wait that long at most for the write."""
        self._is_stopping = True
        self._job.wake(skip_backoff=True)
        self._has_stopped.wait(seconds)

    def _write_status(self, now: float) -> float:
        is_stopping = self._is_stopping
        if self._report is None or self._has_stopped.is_set():
            if is_stopping:
                self._has_stopped.set()
            return NEVER
        node = self._current_node(now)
        report = self._report
        before = _published(node)
        status = replace(report.dated_after(before, time.time()), stopped=is_stopping)
        if patch := _patch(node, status, report.conditions):
            limit = self._limit if _grounds(status) == _grounds(before) else self._urgent_limit
            self._changed_at = self._changed_at or now
            due_at = max(self._changed_at + _GATHER_SECONDS, limit.allowed_at)
            if report.present is None:
                due_at = max(due_at, self._started_at + _START_SECONDS)
            if now < due_at and not is_stopping:
                return due_at
            self._seen_node = None  # a patch that gets no answer may have been applied
            self._seen_node = self._write(patch, limit, now)
        self._changed_at = None
        if is_stopping:
            self._has_stopped.set()
        return self._reread_at

    def _write(self, patch: ApiObject, limit: RateLimit, now: float) -> ApiNode:
        """A policy, or the limit on a Node's annotations, may refuse the annotation alone."""
        self._is_refused = False
        try:
            node = self._node.patch_status(_STATUS, patch)
        except ApiFailure as failure:
            self._is_refused = failure.status is not None and not failure.is_busy
            if self._is_refused and patch.keys() == {"metadata", "status"}:
                self._node.patch_status(_CONDITIONS, {"status": patch["status"]})
                limit.spend(now)
            raise
        limit.spend(now)
        return node

    def _current_node(self, now: float) -> ApiNode:
        if self._seen_node is None or now >= self._reread_at:
            self._seen_node = self._node.get(_STATUS)
            self._reread_at = now + _REREAD_SECONDS * random.uniform(1.0, 1.5)
            self._announcer.start_from(_annotation(self._seen_node))
        return self._seen_node


def _annotation(node: ApiNode) -> str:
    return node.metadata.annotations.get(ANNOTATION, "")


def _published(node: ApiNode) -> NodeStatus:
    try:
        return published.decode(_annotation(node))
    except ValueError:
        return NodeStatus(version=published.VERSION, nvdp="")


def _grounds(status: NodeStatus) -> tuple[set[str], set[str]]:
    """What the controller evicts for."""
    return {card.index for card in status.broken}, {each.pod_uid for each in status.over_share}


def _patch(node: ApiNode, status: NodeStatus, wanted: tuple[Condition, ...]) -> ApiObject:
    """What the Node lacks of these. Empty if nothing."""
    patch: ApiObject = {}
    text = published.encode(status)
    if text != _annotation(node):
        patch["metadata"] = {"annotations": {ANNOTATION: text}}
    existing = {entry.type: entry for entry in node.status.conditions}
    current = {
        Condition(entry.type, entry.status, entry.reason, entry.message) for entry in existing.values()
    }
    conditions = [
        _condition(condition, existing.get(condition.type))
        for condition in wanted
        if condition not in current
    ]
    if conditions:
        patch["status"] = {"conditions": conditions}
    return patch


def _condition(condition: Condition, existing: ApiCondition | None) -> ApiObject:
    now = timestamp()
    since = existing.last_transition_time if existing and existing.status == condition.status else None
    return condition._asdict() | {"lastHeartbeatTime": now, "lastTransitionTime": since or now}
