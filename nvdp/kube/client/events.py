"""This is the one queue of Kubernetes Events. It sends them in the background, and sparingly.

An Event's name is a hash of what it says, so a repeat raises the count of the first one, even if another
process sent that. Repeats also fold while they wait for a rate limit or for the API server.
"""

import threading
import time
from collections import Counter, defaultdict
from hashlib import sha256
from typing import Any, NamedTuple, TypeVar

import msgspec

from nvdp.kube.client.api import Api, ApiObject, Kind
from nvdp.kube.client.failures import ApiFailure
from nvdp.kube.objects import Metadata
from nvdp.support.pacing import Backoff, RateLimit
from nvdp.support.workers import NEVER, Workers

_BACKOFF = Backoff(first_seconds=1.0, longest_seconds=60.0)
_MOST_MESSAGE_CHARACTERS = 1000
_MOST_KEPT = 1000  # of the queued Events, and of the counts and limits of sent ones
_NO_NAMESPACE = ("NotFound", "NamespaceTerminating")

_Key = TypeVar("_Key")


class _Counted(msgspec.Struct):
    count: int = 0


_EVENTS = Kind("Event", "events", _Counted)


class Target(NamedTuple):
    """What an Event is about. `kubectl describe` finds it by the UID."""

    api_version: str
    kind: str
    name: str
    uid: str
    namespace: str = ""

    @classmethod
    def of(cls, kind: Kind[Any], metadata: Metadata) -> "Target":
        return cls(kind.api_version, kind.name, metadata.name, metadata.uid, metadata.namespace)

    @classmethod
    def node(cls, name: str) -> "Target":
        """As the kubelet does, it gives the name for the UID."""
        return cls("v1", "Node", name, name)


class _Event(NamedTuple):
    target: Target
    reason: str
    message: str
    is_warning: bool
    topic: str


class EventQueue:
    """Each kind of target has its own budget: `burst` Events at once, and then one in each interval."""

    def __init__(
        self, api: Api, workers: Workers, instance: str, burst: int = 25, interval_seconds: float = 5.0
    ) -> None:
        self._api = api
        self._clock = workers.clock
        self._instance = instance  # the daemon's Node, or the controller's pod
        self._kind_limits: dict[str, RateLimit] = defaultdict(lambda: RateLimit(burst, interval_seconds))
        self._target_limits: dict[Target, RateLimit] = {}
        self._counts: dict[str, int] = {}  # by the Event's name
        self._lock = threading.Lock()
        self._queued: Counter[_Event] = Counter()
        self._job = workers.side_job("events", self._send_due, _BACKOFF)

    def add(
        self, target: Target, reason: str, message: str, *, warning: bool = True, topic: str = ""
    ) -> None:
        """It never blocks. Of a target's unsent Events with one `topic`, only the latest is sent."""
        event = _Event(target, reason, message[:_MOST_MESSAGE_CHARACTERS], warning, topic)
        with self._lock:
            for older in list(self._queued) if topic else ():
                if (older.topic, older.target) == (topic, target) and older != event:
                    del self._queued[older]
            self._queued[event] += 1
            _trim(self._queued)
        self._job.wake()

    def _send_due(self, _now: float) -> float:
        with self._lock:
            queued = list(self._queued.items())
        due_at = NEVER
        refused: dict[Target, ApiFailure] = {}
        for event, repeats in queued:
            target = event.target
            own_limit = self._target_limits.get(target) or RateLimit(burst=20, interval_seconds=30.0)
            limits = own_limit, self._kind_limits[target.kind]
            if (allowed_at := max(limit.allowed_at for limit in limits)) > self._clock():
                due_at = min(due_at, allowed_at)
                continue
            if target in refused:
                continue
            try:
                self._send(event, repeats)
            except ApiFailure as failure:
                if failure.status not in (403, 422) or len(refused) >= 3:
                    raise
                refused[target] = failure  # a policy may refuse just this one, which must not keep the rest
                with self._lock:
                    self._queued[event] = self._queued.pop(event, repeats)
                continue
            for limit in limits:
                limit.spend(self._clock())
            self._target_limits[target] = self._target_limits.pop(target, own_limit)
            _trim(self._target_limits)
            with self._lock:
                self._queued -= Counter({event: repeats})
        if refused:
            raise refused.popitem()[1]
        return due_at

    def _send(self, event: _Event, repeats: int) -> None:
        target = event.target
        namespace = target.namespace or "default"
        subject = target.uid or f"{target.kind}/{target.name}"
        name = "nvdp." + sha256(repr((subject, event.reason, event.message)).encode()).hexdigest()[:24]
        now = timestamp()

        def patch(**fields: int) -> int:
            """Gives the count, which is 0 if the Event has expired."""
            try:
                body = {"lastTimestamp": now, **fields}
                return self._api.patch(_EVENTS, name, body, namespace=namespace, expect=_NO_NAMESPACE).count
            except ApiFailure as failure:
                if failure.answer.reasons.isdisjoint(_NO_NAMESPACE):
                    raise
                return 0

        count = self._counts.pop(name, 0)
        if not (count and patch(count=count + repeats)):
            count = 0
            body = self._body(name, event) | {"count": repeats, "firstTimestamp": now, "lastTimestamp": now}
            try:
                self._api.create(_EVENTS, namespace, body, expect=("AlreadyExists", *_NO_NAMESPACE))
            except ApiFailure as failure:
                if failure.answer.reason == "AlreadyExists":
                    count = patch()  # nvdp has no right to get it
                    patch(count=count + repeats)
                elif failure.answer.reasons.isdisjoint(_NO_NAMESPACE):
                    raise
        self._counts[name] = count + repeats
        _trim(self._counts)

    def _body(self, name: str, event: _Event) -> ApiObject:
        keys = ("apiVersion", "kind", "name", "uid", "namespace")
        # By this label the chart's policy finds the Events that it must hold to the daemon's own pods.
        labels = {"nvdp.local/about": "pod"} if event.target.kind == "Pod" else {}
        return {
            "metadata": {"name": name, "labels": labels},
            "involvedObject": {key: value for key, value in zip(keys, event.target, strict=True) if value},
            "type": "Warning" if event.is_warning else "Normal",
            "reason": event.reason,
            "message": event.message,
            "source": {"component": "nvdp", "host": self._instance},
            "reportingComponent": "nvdp",
            "reportingInstance": self._instance,
        }


def timestamp() -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())


def _trim(entries: dict[_Key, Any]) -> None:
    if len(entries) > _MOST_KEPT:
        del entries[next(iter(entries))]
