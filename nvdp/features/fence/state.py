"""This is the fence's state machine. Each method takes a fact and the time, and returns the next state.

The kubelet reports a change to the API server up to 10 s late, so nvdp writes the Node's counts itself: 0
for a closed name, and otherwise the true count as soon as it changes. Soon after a change the count is the
kubelet's alone again, so an idle daemon writes nothing.

The closed names are drained once the Node has said 0 for SCHEDULER_SECONDS without a break, and every pod
that is bound after that time has been admitted. Each status update of the kubelet restores the count for a
moment. Pods that are sent then do no harm before the withdrawal, but fail if the two coincide, so the
withdrawal also keeps clear of the kubelet's next update.

A paused name is at 0 for an admission that is about to take one of its cards. That needs only the first
part of the proof, since the kubelet admits no other pod meanwhile.
"""

from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, field, replace
from enum import StrEnum
from math import inf
from typing import NamedTuple, Self

from nvdp.features.fence.status_updates import seconds_until_clear_of_update
from nvdp.kube.bound_pods import awaited_resources
from nvdp.kube.objects import Pod
from nvdp.kube.scheduling import SCHEDULER_SECONDS
from nvdp.model import Claim, Plan, Resource

# A status update that the kubelet began before a change lands within this time, or is given up.
_MEND_SECONDS = 12.0
_CONFIRM_AGAIN_SECONDS = 1.0
_FAILURES_UNTIL_UNREACHABLE = 4


class Count(NamedTuple):
    capacity: int = 0
    allocatable: int = 0


class Verdict(StrEnum):
    DRAINED = "drained"
    TIMEOUT = "timeout"
    UNREACHABLE = "unreachable"


class Serving(NamedTuple):
    """What one pass of the reconciler has left the kubelet with."""

    plan: Plan
    delivered: Mapping[str, Resource]  # each resource as the kubelet was last told of it
    own_names: frozenset[str]  # served in this boot, and taken over by no other plugin
    claims: tuple[Claim, ...]
    kubelet_run: str | None
    is_ending: bool = False  # the daemon is about to exit
    paused: frozenset[str] = frozenset()  # the aliases for whose count an admission waits


class NodeReading(NamedTuple):
    counts: Mapping[str, Count]
    heartbeat: str = ""  # changes with each status update that the kubelet writes
    heartbeat_age: float = 0.0


class _Name(NamedTuple):
    served: Count = Count()  # the true count
    closed_at: float | None = None
    is_reopening: bool = False  # it was drained, and stays at 0 until the kubelet has its new list
    is_paused: bool = False  # an admission waits until the scheduler has stopped counting on it
    is_overcounted: bool = False  # the kubelet counts devices that are listed only to readmit their pods
    is_unwritten: bool = False
    mend_until: float = inf  # infinite until the Node has had the count
    zero_since: float | None = None  # while it is closed or paused, and the Node says 0

    @property
    def is_closed(self) -> bool:
        return self.closed_at is not None

    @property
    def is_timed(self) -> bool:
        return self.is_closed or self.is_paused

    @property
    def wanted(self) -> Count:
        return Count(self.served.capacity) if self.is_timed or self.is_reopening else self.served


@dataclass(frozen=True)
class FenceState:
    limit_seconds: float
    names: Mapping[str, _Name] = field(default_factory=dict)
    on_node: Mapping[str, Count] = field(default_factory=dict)  # as last read or written
    heartbeat: str = ""
    heartbeat_at: float | None = None
    kubelet_run: str | None = None
    claims: tuple[Claim, ...] = ()
    pods: tuple[Pod, ...] | None = None  # as the watch shows them; None while there is no watch
    confirm_after: float = -inf
    is_drained: bool = False
    write_failures: int = 0
    read_failures: int = 0
    is_writable: bool = False  # from a write that succeeds until `cannot_write`

    @property
    def closed(self) -> frozenset[str]:
        return frozenset(name for name, entry in self.names.items() if entry.is_closed)

    @property
    def deadline(self) -> float:
        """When the change that waits goes ahead in any case. A later change does not put that off."""
        times = (entry.closed_at for entry in self.names.values() if entry.closed_at is not None)
        return min(times, default=inf) + self.limit_seconds

    @property
    def wanted(self) -> dict[str, Count]:
        return {name: entry.wanted for name, entry in self.names.items()}

    @property
    def unwritten(self) -> dict[str, Count]:
        return {name: entry.wanted for name, entry in sorted(self.names.items()) if entry.is_unwritten}

    @property
    def cannot_write(self) -> bool:
        return self.write_failures >= _FAILURES_UNTIL_UNREACHABLE

    def verdict(self, now: float) -> Verdict | None:
        """None while the change must wait."""
        if self.is_drained:
            return Verdict.DRAINED
        if self.cannot_write or self.read_failures >= _FAILURES_UNTIL_UNREACHABLE:
            return Verdict.UNREACHABLE
        return Verdict.TIMEOUT if now >= self.deadline else None

    def is_stopped(self, paused: frozenset[str], now: float) -> bool | None:
        """Whether the scheduler has stopped sending pods for these names. None if it cannot be told to."""
        times = (self.names.get(name, _Name()).zero_since for name in paused)
        if all(since is not None and now >= since + SCHEDULER_SECONDS for since in times):
            return True
        return None if self.cannot_write else False

    def confirm_at(self, now: float) -> float:
        """When to read the pods and the Node afresh, since a watch may lag, be broken or be forbidden."""
        if self.is_drained or self._awaits(self.pods or ()):
            return inf
        return max(self._settled_at(), self._clear_at(now), self.confirm_after)

    def closing(self, losing: frozenset[str], now: float) -> Self:
        """Just these names are closed."""
        if losing == self.closed:
            return self
        names = dict(self.names)
        for name in self.closed - losing:
            names[name] = names[name]._replace(closed_at=None)
        for name in losing - self.closed:
            entry = names.get(name, _Name())
            names[name] = entry._replace(closed_at=now, is_reopening=False)
        state = self._wanting(names)
        if losing <= self.closed:
            return replace(state, is_drained=self.is_drained and bool(losing))
        return replace(state, is_drained=False, confirm_after=-inf, write_failures=0, read_failures=0)

    def passed(self) -> Self:
        """The change has gone ahead."""
        reopening = {
            name: self.names[name]._replace(closed_at=None, is_reopening=True) for name in self.closed
        }
        return replace(self._wanting({**self.names, **reopening}), is_drained=False)

    def serving(self, serving: Serving) -> Self:
        """A count falls as soon as the plan says so, but rises only once the kubelet has the devices."""
        resources = serving.plan.resources
        forgotten = {claim.key for claim in serving.claims if claim.forgotten}
        names = {}
        for name in resources.keys() | serving.own_names:
            resource = resources.get(name)
            known = serving.delivered.get(name)
            if resource and resource.contested:
                continue
            # For a name that it does not have from a plugin, the kubelet makes any capacity allocatable for
            # good. So such a name has none, whether it is retired or has never been registered.
            count = Count()
            if resource and known:
                allocatable = min(_allocatable(resource, forgotten), _allocatable(known, forgotten))
                count = Count(max(resource.capacity, allocatable), allocatable)
            is_delivered = resource is None or (known is not None and known.listing == resource.listing)
            entry = self.names.get(name, _Name())
            is_reopening = entry.is_reopening and (serving.is_ending or not is_delivered)
            names[name] = entry._replace(
                served=count,
                is_reopening=is_reopening,
                is_paused=name in serving.paused,
                is_overcounted=bool(known and known.readmitted),
            )
        # A kubelet that comes back without its checkpoint never clears a retired name's count.
        kubelet_run = serving.kubelet_run or self.kubelet_run
        state = self._wanting(names, again=self.kubelet_run not in (None, kubelet_run))
        return replace(state, claims=serving.claims, kubelet_run=kubelet_run)

    def writing(self) -> Self:
        """A write of `unwritten` begins."""
        names = {name: entry._replace(is_unwritten=False) for name, entry in self.names.items()}
        return replace(self, names=names, on_node={**self.on_node, **self.unwritten})

    def wrote(self, written: Iterable[str], now: float) -> Self:
        names = dict(self.names)
        for name in names.keys() & written:
            entry = names[name]
            if not entry.is_unwritten:
                is_newly_zero = entry.is_timed and entry.zero_since is None
                names[name] = _on_node(entry, now)._replace(
                    zero_since=now if is_newly_zero else entry.zero_since
                )
        return replace(self, names=names, write_failures=0, is_writable=True)

    def write_failed(self, written: Iterable[str], *, is_busy: bool) -> Self:
        """A server that is only busy is still there, and so is the scheduler."""
        again = {name: self.names[name]._replace(is_unwritten=True) for name in self.names.keys() & written}
        state = replace(
            self, names={**self.names, **again}, write_failures=self.write_failures + (not is_busy)
        )
        return replace(state, is_writable=self.is_writable and not state.cannot_write)

    def read_failed(self, *, is_busy: bool) -> Self:
        return replace(self, read_failures=self.read_failures + (not is_busy))

    def seeing_pods(self, pods: tuple[Pod, ...] | None) -> Self:
        return replace(self, pods=pods)

    def seeing_node(self, node: NodeReading, now: float) -> Self:
        """What the kubelet has overwritten is written again, and the wait of a closed name starts anew."""
        names = dict(self.names)
        is_drained = self.is_drained
        for name, entry in self.names.items():
            if node.counts.get(name, Count()) == entry.wanted:
                names[name] = _on_node(entry, now)
            elif entry.is_timed or entry.is_reopening or entry.is_overcounted or now < entry.mend_until:
                names[name] = entry._replace(is_unwritten=True, zero_since=None)
                is_drained = is_drained and not entry.is_closed
        # The heartbeat is dated by this clock, because the wall clock can jump.
        heartbeat_at = self.heartbeat_at if node.heartbeat == self.heartbeat else now - node.heartbeat_age
        return replace(
            self,
            names=names,
            on_node=node.counts,
            heartbeat=node.heartbeat,
            heartbeat_at=heartbeat_at,
            is_drained=is_drained,
        )

    def confirmed(self, pods: Iterable[Pod], listed_at: float, node: NodeReading, now: float) -> Self:
        """The pods have been listed, and then the Node has been read."""
        state = self.seeing_node(node, now)
        is_drained = (
            state._settled_at() <= listed_at and state._clear_at(now) <= now and not state._awaits(pods)
        )
        return replace(
            state, is_drained=is_drained, read_failures=0, confirm_after=now + _CONFIRM_AGAIN_SECONDS
        )

    def _wanting(self, names: dict[str, _Name], *, again: bool = False) -> Self:
        for name, entry in names.items():
            before = self.names.get(name)
            if again or before is None or entry.wanted != before.wanted:
                is_absent = entry.wanted == Count() == self.on_node.get(name, Count())
                entry = entry._replace(is_unwritten=entry.is_unwritten or not is_absent, mend_until=inf)
            if not entry.is_timed:
                entry = entry._replace(zero_since=None)
            elif before is None or not before.is_timed:
                entry = entry._replace(is_unwritten=True)  # the write starts the wait
            names[name] = entry
        return replace(self, names=names)

    def _awaits(self, pods: Iterable[Pod]) -> bool:
        closed = self.closed
        return bool(closed) and any(awaited_resources(pod, self.claims) & closed for pod in pods)

    def _zero_times(self) -> list[float]:
        entries = (entry for entry in self.names.values() if entry.is_closed)
        return [inf if entry.zero_since is None else entry.zero_since for entry in entries] or [inf]

    def _settled_at(self) -> float:
        """From when the scheduler sends no more pods for the closed names."""
        return max(self._zero_times()) + SCHEDULER_SECONDS

    def _clear_at(self, now: float) -> float:
        if self.heartbeat_at is None:
            return now
        return now + seconds_until_clear_of_update(now - self.heartbeat_at, now - min(self._zero_times()))


def _allocatable(resource: Resource, forgotten: Set[tuple[str, str]]) -> int:
    """A restarted kubelet rejects a running pod that fits neither its checkpoint nor the Node's count."""
    return resource.healthy + sum((resource.name, device.id) in forgotten for device in resource.readmitted)


def _on_node(entry: _Name, now: float) -> _Name:
    # Mending does not extend the time, or a kubelet that disagrees would be fought for ever.
    return entry._replace(mend_until=min(entry.mend_until, now + _MEND_SECONDS))
