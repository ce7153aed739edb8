"""This module counts what the cluster's pods take: of nodes, of quotas, and as the model of their group.

A pod that has just been given a model counts at once, before any watch shows it. Otherwise a whole burst
would be sent to the one card that was free.
"""

from collections import Counter
from collections.abc import Hashable
from functools import lru_cache
from typing import NamedTuple, TypeVar, cast

from nvdp.fleet.choice import groups, scopes
from nvdp.fleet.choice.admission import with_used
from nvdp.fleet.choice.scopes import Scopes
from nvdp.fleet.choice.supply import Demand, Supply
from nvdp.kube.objects import Pod, ResourceQuota

_EXPECTED_SECONDS = 3.0  # a pod that has not appeared by then was refused after the webhook
_MOST_EXPECTED = 5000

_Value = TypeVar("_Value", bound=Hashable)
_Outer = TypeVar("_Outer")


class _Entry(NamedTuple):
    demand: Demand | None
    namespace: str = ""
    scopes: Scopes = ()
    devices: tuple[tuple[str, int], ...] = ()
    group: str | None = None


class Ledger:
    def __init__(self) -> None:
        self.supply = Supply()
        self._entries: dict[str, _Entry] = {}  # by a pod's path, or an expected one's request
        self._expected: dict[str, float] = {}  # until when, the earliest first
        self._by_namespace: dict[str, Counter[tuple[Scopes, str]]] = {}
        self._by_group: dict[tuple[str, str], Counter[str]] = {}

    def put(self, key: str, pod: Pod | None) -> None:
        old, new = self._entries.get(key), _entry_of(pod) if pod else None
        if old == new:
            return
        if old:
            self._count(self._entries.pop(key), -1)
        if new:
            self._entries[key] = new
            self._count(new, 1)

    def node_of(self, key: str) -> str | None:
        entry = self._entries.get(key)
        return entry.demand.node if entry and entry.demand else None

    def expect(self, request: str, pod: Pod, now: float) -> None:
        self._expected[request] = now + _EXPECTED_SECONDS
        self.put(f"request {request}", pod)

    def settle(self, request: str) -> None:
        if self._expected.pop(request, None) is not None:
            self.put(f"request {request}", None)

    def expire(self, now: float) -> None:
        while self._expected:
            request, until = next(iter(self._expected.items()))
            if now < until and len(self._expected) < _MOST_EXPECTED:
                return
            self.settle(request)

    def charged(self, quota: ResourceQuota) -> ResourceQuota:
        """The quota's own count may lag behind the pods, or they behind it, so the higher one holds."""
        counted: Counter[str] = Counter()
        for (pod_scopes, name), count in self._by_namespace.get(quota.metadata.namespace, {}).items():
            if not quota.scope or scopes.counts(quota, pod_scopes):
                counted[name] += count
        higher = {name: count for name, count in counted.items() if count > quota.used(name)}
        return with_used(quota, higher) if higher else quota

    def names_of_group(self, namespace: str, group: str) -> frozenset[str]:
        return frozenset(self._by_group.get((namespace, group), ()))

    def _count(self, entry: _Entry, times: int) -> None:
        if entry.demand:
            self.supply.take(entry.demand, times)
        for name, count in entry.devices:
            _add(self._by_namespace, entry.namespace, (entry.scopes, name), count * times)
            if entry.group:
                _add(self._by_group, (entry.namespace, entry.group), name, times)


def _entry_of(pod: Pod) -> _Entry | None:
    if pod.has_ended:
        return None
    demand = Demand.of(pod)
    if demand:
        demand = demand._replace(node=_shared(demand.node), size=_shared(demand.size))
    devices = () if pod.metadata.deletion_timestamp else tuple(pod.spec.requests().items())
    if not devices:
        return _Entry(demand) if demand else None
    return _Entry(
        demand,
        _shared(pod.metadata.namespace),
        _shared(scopes.scopes_of(pod.spec)),
        _shared(devices),
        _shared(groups.group_of(pod.metadata)),
    )


@lru_cache(maxsize=16384)
def _same(value: Hashable) -> Hashable:
    return value


def _shared(value: _Value) -> _Value:
    """One copy of a value that many pods have."""
    return cast("_Value", _same(value))


def _add(totals: dict[_Outer, Counter[_Value]], outer: _Outer, inner: _Value, count: int) -> None:
    counts = totals.setdefault(outer, Counter())
    counts[inner] += count
    if not counts[inner]:
        del counts[inner]
        if not counts:
            del totals[outer]
