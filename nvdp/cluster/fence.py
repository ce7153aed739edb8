"""The fence keeps the scheduler from sending pods for devices that are about to be withdrawn.

The kubelet reports a change to the API server up to 10 s late. So nvdp writes the counts in the Node's
status itself: 0 for a name that the reconciler has closed, and otherwise the true count as soon as it
changes. Soon after a change the count is the kubelet's alone again, so an idle daemon writes nothing.

Two side jobs do the work, so that a slow list of pods never delays a write. The reconciler states what it
wants and reads the verdict, and waits for neither job.
"""

import logging
import threading
import time
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from http import HTTPStatus
from math import inf
from typing import Literal, NamedTuple

from nvdp.cluster.own_node import ApiFailure, ApiObject, Feature, OwnNode, count_of
from nvdp.model import Claim
from nvdp.planning import fence as proof
from nvdp.support.pacing import Backoff
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)

Verdict = Literal["waiting", "drained", "unreachable"]

_FEATURE = Feature("use the fence, so a planned change may fail pods", chart_value="fence.enabled=true")
# A status update that the kubelet began before a change lands within this time, or is given up.
_MEND_SECONDS = 12.0
_LIST_AGAIN_SECONDS = 1.0
_FAILURES_UNTIL_UNREACHABLE = 4
_BUSY = (HTTPStatus.CONFLICT, HTTPStatus.TOO_MANY_REQUESTS)  # the server is there, and so is the scheduler


class _Count(NamedTuple):
    allocatable: int
    capacity: int

    def is_on(self, node: ApiObject, name: str) -> bool:
        status = node.get("status", {})
        has_capacity = self.capacity == count_of(status.get("capacity"), name)
        return has_capacity and self.allocatable == count_of(status.get("allocatable"), name)


class _Retries:
    """One job's run of failures."""

    def __init__(self) -> None:
        self._backoff = Backoff(first_seconds=0.25, longest_seconds=30.0)
        self._failures = 0
        self.due_at = 0.0

    @property
    def is_unreachable(self) -> bool:
        return self._failures >= _FAILURES_UNTIL_UNREACHABLE

    def record(self, failure: ApiFailure) -> None:
        self._failures += failure.status not in _BUSY
        self.due_at = time.monotonic() + self._backoff.next_delay()

    def reset(self) -> None:
        self._backoff.reset()
        self._failures = 0
        self.due_at = 0.0


class Fence:
    def __init__(self, own_node: OwnNode, workers: Workers) -> None:
        self._node = own_node
        self._workers = workers
        self._changed = threading.Condition()  # guards all that follows
        self._served: Mapping[str, tuple[int, int]] = {}
        self._closed: frozenset[str] = frozenset()
        self._claims: tuple[Claim, ...] = ()
        self._wanted: dict[str, _Count] = {}
        self._unwritten: set[str] = set()
        self._writing: set[str] = set()
        self._mend_until: dict[str, float] = {}  # infinite until the count has been written
        self._zero_since: dict[str, float] = {}  # of the closed names for which the Node says 0
        self._drained: set[str] = set()
        self._heartbeat_at: float | None = None  # by the wall clock, which the kubelet shares
        self._write_retries = _Retries()
        self._proof_retries = _Retries()
        own_node.on_stop(self._on_stop)
        own_node.subscribe(_FEATURE, self._on_node)
        workers.start_side_job("fence-writer", self._keep_writing)
        workers.start_side_job("fence-proof", self._keep_proving)

    def apply(
        self, counts: Mapping[str, tuple[int, int]], closed: frozenset[str], claims: tuple[Claim, ...]
    ) -> None:
        """`counts` has the (capacity, healthy) of each name to write. Any other open name is left alone."""
        with self._changed:
            if claims != self._claims:
                self._claims = claims
                if self._closed:
                    self._changed.notify_all()
            if counts != self._served or closed != self._closed:
                self._want(dict(counts), closed)

    def write_again(self) -> None:
        """Write and mend every count, changed or not."""
        with self._changed:
            self._write_soon(set(self._wanted))
            self._changed.notify_all()

    def verdict(self, names: Collection[str]) -> Verdict:
        with self._changed:
            if not self._closed.issuperset(names):
                return "waiting"  # failures from before they were closed say nothing
            if self._drained.issuperset(names):
                return "drained"
            if self._write_retries.is_unreachable or self._proof_retries.is_unreachable:
                return "unreachable"
            return "waiting"

    def flush(self, seconds: float) -> None:
        """Wait that long at most for the Node to have the counts."""
        with self._changed:
            self._changed.wait_for(
                lambda: not (self._unwritten or self._writing) or self._write_retries.is_unreachable, seconds
            )

    def _want(self, served: dict[str, tuple[int, int]], closed: frozenset[str]) -> None:
        wanted = dict.fromkeys(closed, _Count(allocatable=0, capacity=0))
        for name, (capacity, healthy) in served.items():
            wanted[name] = _Count(allocatable=0 if name in closed else healthy, capacity=capacity)
        changed = {name for name, count in wanted.items() if count != self._wanted.get(name)}
        newly_closed = closed - self._closed
        if changed or newly_closed:
            self._write_soon(changed | newly_closed)
        if newly_closed:
            self._proof_retries.reset()
        for name in self._closed - closed:
            self._mend_until[name] = time.monotonic() + _MEND_SECONDS
            self._zero_since.pop(name, None)
            self._drained.discard(name)
        self._unwritten &= wanted.keys()
        self._wanted = wanted
        self._served = served
        self._closed = closed
        self._changed.notify_all()

    def _write_soon(self, names: set[str]) -> None:
        self._unwritten |= names
        self._mend_until |= dict.fromkeys(names, inf)
        self._write_retries.reset()

    def _on_stop(self) -> None:
        with self._changed:
            self._changed.notify_all()

    def _on_node(self, node: ApiObject) -> None:
        """Write again what the kubelet has overwritten, and start the wait of a closed name anew."""
        now = time.monotonic()
        with self._changed:
            self._heartbeat_at = _heartbeat_of(node)
            for name, count in self._wanted.items():
                is_ours = name in self._closed or now < self._mend_until.get(name, 0.0)
                if is_ours and not count.is_on(node, name):
                    self._unwritten.add(name)
                    self._restart_wait(name)
                    self._changed.notify_all()

    def _restart_wait(self, name: str) -> None:
        if self._zero_since.pop(name, None) is not None:
            log.debug("the kubelet has restored the count of %s; closing it again", name)
        if name in self._drained:
            self._drained.remove(name)
            self._workers.wake("the fence")

    def _sleep_until(self, due_at: float) -> bool:
        """False if the time has come; else it sleeps until then or until any change."""
        seconds = due_at - time.monotonic()
        if seconds > 0:
            self._changed.wait(None if seconds == inf else seconds)
        return seconds > 0

    def _keep_writing(self) -> None:
        while True:
            with self._changed:
                if self._node.is_stopped:
                    return
                if self._sleep_until(self._write_retries.due_at if self._unwritten else inf):
                    continue
                self._writing = self._unwritten
                self._unwritten = set()
                counts = {name: self._wanted[name] for name in sorted(self._writing)}
            self._write(counts)

    def _write(self, counts: dict[str, _Count]) -> None:
        status = {
            "allocatable": {name: str(count.allocatable) for name, count in counts.items()},
            "capacity": {name: str(count.capacity) for name, count in counts.items()},
        }
        try:
            self._node.patch_status(_FEATURE, {"status": status})
        except ApiFailure as failure:
            with self._changed:
                self._unwritten |= counts.keys() & self._wanted.keys()
                self._writing = set()
                self._write_retries.record(failure)
                self._changed.notify_all()
            self._workers.wake("the fence")
            return
        log.debug("wrote the Node's allocatable: %s", status["allocatable"])
        with self._changed:
            now = time.monotonic()
            for name in counts.keys() - self._unwritten:
                # Mending does not extend the time, or a kubelet that disagrees would be fought for ever.
                self._mend_until[name] = min(self._mend_until[name], now + _MEND_SECONDS)
                if name in self._closed:
                    self._zero_since.setdefault(name, now)
            self._writing = set()
            self._write_retries.reset()
            self._changed.notify_all()

    def _keep_proving(self) -> None:
        pods: list[proof.BoundPod] = []
        listed_at = -inf
        while True:
            with self._changed:
                if self._node.is_stopped:
                    return
                unproven = {name: at for name, at in self._zero_since.items() if name not in self._drained}
                proven = proof.drained(unproven, pods, listed_at, self._claims)
                due_at = self._clear_at() if proven else _next_list_at(unproven.values(), listed_at)
                if self._sleep_until(max(due_at, self._proof_retries.due_at) if unproven else inf):
                    continue
            try:
                if proven:
                    self._confirm({name: unproven[name] for name in proven})
                else:
                    started_at = time.monotonic()
                    pods = self._node.pods(_FEATURE)
                    listed_at = started_at
            except ApiFailure as failure:
                with self._changed:
                    self._proof_retries.record(failure)
                self._workers.wake("the fence")

    def _clear_at(self) -> float:
        """When a withdrawal will be clear of the kubelet's next update; 0 if it is now."""
        if self._heartbeat_at is None or not self._zero_since:
            return 0.0
        now = time.monotonic()
        seconds = proof.seconds_until_clear_of_update(
            heartbeat_age=time.time() - self._heartbeat_at, zero_age=now - min(self._zero_since.values())
        )
        return now + seconds if seconds else 0.0

    def _confirm(self, zero_since: dict[str, float]) -> None:
        """Read the Node afresh, because the watch may lag behind the kubelet's update, or be broken."""
        self._on_node(self._node.get(_FEATURE))
        with self._changed:
            self._proof_retries.reset()
            if self._clear_at():
                return
            self._drained |= {name for name, at in zero_since.items() if self._zero_since.get(name) == at}
        self._workers.wake("the fence")


def _heartbeat_of(node: ApiObject) -> float | None:
    for condition in node.get("status", {}).get("conditions", ()):
        if condition["type"] == "Ready" and condition.get("lastHeartbeatTime"):
            return datetime.fromisoformat(condition["lastHeartbeatTime"]).timestamp()
    return None


def _next_list_at(zero_since: Iterable[float], listed_at: float) -> float:
    """When a name's wait ends, or, if a pod holds it up, when that pod may have failed or gone."""
    ends = (since + proof.SCHEDULER_SECONDS for since in zero_since)
    return min((end if end > listed_at else listed_at + _LIST_AGAIN_SECONDS for end in ends), default=inf)
