"""This module connects the fence's state machine to the API server and to the reconciler.

One job writes the counts and another confirms a drain, so that a slow list of pods never delays a write.
The reconciler waits for neither.
"""

import logging
import threading
import time
from collections import Counter
from collections.abc import Callable

from nvdp.features.feature import Feature, Host
from nvdp.features.fence.state import Count, FenceState, NodeReading, Serving, Verdict
from nvdp.features.switches import FENCE
from nvdp.kube.client.api import ApiFailure
from nvdp.kube.client.own_node import OwnNode
from nvdp.kube.objects import ApiNode, Pod
from nvdp.reporting.view import FenceStatus
from nvdp.support.pacing import Backoff
from nvdp.support.reasons import ReasonType
from nvdp.support.workers import NEVER, Workers

log = logging.getLogger(__name__)

FENCE_TIMED_OUT = ReasonType(
    "FenceTimedOut",
    "the fence has not drained {names} in {seconds} s; the change goes ahead, and may fail pods",
    "The API server or the kubelet was too slow. Pods that the scheduler has just sent may fail admission, "
    "and their controllers replace them. If it recurs, raise `--fence-timeout` and the pod's grace period.",
)
FENCE_UNREACHABLE = ReasonType(
    "FenceUnreachable",
    "the API server does not let the fence drain {names}; the change goes ahead, and may fail pods",
    "An earlier warning, ApiUnavailable or ApiForbidden, gives the cause and the fix.",
)

_PURPOSE = FENCE.purpose("use the fence, so a planned change may fail pods")
_BACKOFF = Backoff(first_seconds=0.25, longest_seconds=30.0)


class FenceFeature(Feature):
    def __init__(self, host: Host) -> None:
        super().__init__(host)
        self.fence = NodeFence(host.own_node, host.workers, host.fence_seconds)

    def stop(self, seconds: float) -> None:
        self.fence.flush(seconds)


class NodeFence:
    def __init__(self, own_node: OwnNode, workers: Workers, limit_seconds: float) -> None:
        self.state = FenceState(limit_seconds)
        self._node = own_node
        self._workers = workers
        self._changed = threading.Condition()
        self._is_writing = False
        self._is_steering = False
        self._outcomes: Counter[str] = Counter()
        self._writer = workers.side_job("fence-writer", self._write, _BACKOFF)
        self._confirmer = workers.side_job("fence-proof", self._confirm, _BACKOFF)
        own_node.follow_node(_PURPOSE, self._on_node)
        own_node.follow_pods(_PURPOSE, self._on_pods)

    @property
    def status(self) -> FenceStatus:
        return FenceStatus(self.state.closed, dict(self._outcomes))

    def may_withdraw(self, losing: frozenset[str]) -> bool:
        """Hold just these names at 0, and say whether the change that takes their devices may be made."""
        now = self._workers.clock()
        with self._changed:
            if new := losing - self.state.closed:
                log.info("fence: holding %s at 0 until the pods on their way have arrived", _listed(new))
            self._step(lambda state: state.closing(losing, now))
            verdict = self.state.verdict(now) if losing else None
            if verdict:
                self._step(FenceState.passed)
                self._outcomes[verdict] += 1
        if verdict is Verdict.DRAINED:
            log.info("fence: no pod is on its way, so the change goes ahead")
        elif verdict is Verdict.UNREACHABLE:
            log.warning("%s", FENCE_UNREACHABLE(names=_listed(losing)))
        elif verdict is Verdict.TIMEOUT:
            log.warning("%s", FENCE_TIMED_OUT(names=_listed(losing), seconds=f"{self.state.limit_seconds:g}"))
        return bool(verdict) or not losing

    def follow(self, serving: Serving) -> None:
        self._is_steering = any(resource.is_steered for resource in serving.plan.resources.values())
        self._step(lambda state: state.serving(serving))

    def bound_pods(self) -> tuple[Pod, ...] | None:
        return self.state.pods

    def is_stopped(self, paused: frozenset[str]) -> bool | None:
        return self.state.is_stopped(paused, self._workers.clock())

    def flush(self, seconds: float) -> None:
        """Wait that long at most for the Node to have the counts."""
        with self._changed:
            self._changed.wait_for(
                lambda: not (self.state.unwritten or self._is_writing) or self.state.cannot_write, seconds
            )

    def _step(self, step: Callable[[FenceState], FenceState]) -> None:
        """Move the state on, and wake whoever has work in the new one."""
        with self._changed:
            before = self.state
            after = self.state = step(before)
            self._changed.notify_all()
        is_newly_closed = not after.closed <= before.closed
        if after.unwritten:
            self._writer.wake(skip_backoff=is_newly_closed or after.wanted != before.wanted)
        if after.is_writable != before.is_writable:
            self._workers.wake("a write of the Node")
        if after.closed:
            self._confirmer.wake(skip_backoff=is_newly_closed)
            now = self._workers.clock()
            if after.verdict(now) and not before.verdict(now):
                self._workers.wake("the fence")

    def _on_node(self, node: ApiNode, is_news: bool) -> None:
        self._step(lambda state: state.seeing_node(_reading(node, is_news=is_news), self._workers.clock()))

    def _on_pods(self, pods: tuple[Pod, ...] | None) -> None:
        self._step(lambda state: state.seeing_pods(pods))
        if self._is_steering:
            self._workers.wake("the node's pods")

    def _write(self, _now: float) -> float:
        with self._changed:
            counts = self.state.unwritten
            if not counts:
                return NEVER
            self._is_writing = True
            self._step(FenceState.writing)
        status = {
            "allocatable": {name: str(count.allocatable) for name, count in counts.items()},
            "capacity": {name: str(count.capacity) for name, count in counts.items()},
        }
        try:
            self._node.patch_status(_PURPOSE, {"status": status})
        except ApiFailure as failure:
            is_busy = failure.is_busy
            self._end_write(lambda state: state.write_failed(counts, is_busy=is_busy))
            raise
        log.debug("wrote the Node's allocatable: %s", status["allocatable"])
        self._end_write(lambda state: state.wrote(counts, self._workers.clock()))
        return NEVER

    def _end_write(self, step: Callable[[FenceState], FenceState]) -> None:
        with self._changed:
            self._is_writing = False
            self._step(step)

    def _confirm(self, now: float) -> float:
        if (due_at := self.state.confirm_at(now)) > now:
            return due_at
        try:
            pods = self._node.list_pods(_PURPOSE)
            node = _reading(self._node.get(_PURPOSE), is_news=False)
        except ApiFailure as failure:
            is_busy = failure.is_busy
            self._step(lambda state: state.read_failed(is_busy=is_busy))
            raise
        self._step(lambda state: state.confirmed(pods, now, node, self._workers.clock()))
        return NEVER


def _listed(names: frozenset[str]) -> str:
    return ", ".join(sorted(names))


def _reading(node: ApiNode, *, is_news: bool) -> NodeReading:
    """`is_news` says that the watch has just brought this change, so a new heartbeat is of this moment."""
    capacity = node.status.capacity
    allocatable = node.status.allocatable
    counts = {name: Count(capacity.get(name, 0), allocatable.get(name, 0)) for name in capacity | allocatable}
    beats = (entry.last_heartbeat_time for entry in node.status.conditions if entry.type == "Ready")
    heartbeat = next(beats, None)
    if heartbeat is None:
        return NodeReading(counts)
    # After a jump of the wall clock, either way, the heartbeat looks old, and the fence awaits the next.
    return NodeReading(counts, str(heartbeat), 0.0 if is_news else abs(time.time() - heartbeat.timestamp()))
