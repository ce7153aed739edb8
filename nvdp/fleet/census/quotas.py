"""This module says what a cluster's ResourceQuotas allow each namespace of each GPU name."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from nvdp.fleet.census.quota_marks import ANY_MODEL, is_labelled_closed
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.kube.objects import ResourceQuota


class Quotas:
    def __init__(self, quotas: Iterable[ResourceQuota], names: ResourceNames) -> None:
        self.names = names
        self._by_namespace: dict[str, list[ResourceQuota]] = defaultdict(list)
        for quota in quotas:
            self._by_namespace[quota.metadata.namespace].append(quota)

    def __iter__(self) -> Iterator[ResourceQuota]:
        for namespace in sorted(self._by_namespace):
            yield from self._by_namespace[namespace]

    def of(self, namespace: str) -> list[ResourceQuota]:
        return self._by_namespace.get(namespace, [])

    def within(self, namespaces: Iterable[str]) -> "Quotas":
        return Quotas((quota for namespace in namespaces for quota in self.of(namespace)), self.names)

    def gpu_limits(self, quota: ResourceQuota) -> dict[str, int]:
        return {name: limit for name, limit in quota.limits.items() if self.names.is_gpu(name)}

    def is_closed(self, quota: ResourceQuota) -> bool:
        """Whether admission refuses the names that this quota leaves out."""
        return self.names.closes_quotas and is_labelled_closed(quota)

    def limit(self, namespace: str, name: str) -> int | None:
        """The limit that binds every pod of the namespace, or None."""
        unscoped = (quota for quota in self.of(namespace) if not quota.scope)
        limits = [q.limits.get(name, 0) for q in unscoped if name in q.limits or self.is_closed(q)]
        return min(limits, default=None)

    def is_for_any_model(self, namespace: str, alias: str) -> bool:
        """Whether the alias is at 0 only to keep pods from naming it, as after `nvdp quota gpu=4`."""
        unscoped = (quota for quota in self.of(namespace) if not quota.scope)
        listing = [quota for quota in unscoped if alias in quota.limits or self.is_closed(quota)]
        return all(
            not quota.limits.get(alias)
            and self.names.base_of(alias) in quota.metadata.annotations.get(ANY_MODEL, "").split()
            for quota in listing
        )
