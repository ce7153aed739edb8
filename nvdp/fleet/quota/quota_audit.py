"""This module finds what a cluster's quotas really limit.

A quota can look strict and limit nothing: it leaves a name out, binds only some pods, or uses a key that
Kubernetes accepts and never counts.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from itertools import permutations

from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.documents import OpenNamespace
from nvdp.fleet.quota.quota import (
    ALIAS_PASSES_LIMIT,
    ANY_MODEL,
    BASE_ALONE_ADMITTED,
    CLOSED_LABEL,
    ONLY_WITH_ALIAS,
)
from nvdp.kube import scheduling
from nvdp.kube.objects import ApiNode, PodSpec, Requirement, ResourceQuota
from nvdp.support.reasons import Reason, ReasonType

INEFFECTIVE_QUOTA_KEY = ReasonType(
    "IneffectiveQuotaKey",
    "the quota {quota} has the key {key}, which counts nothing; write {instead}",
    "Kubernetes counts an extended resource only under `requests.` and its name. Change the key.",
)


class Quotas:
    def __init__(self, quotas: Iterable[ResourceQuota], names: ResourceNames) -> None:
        self._names = names
        self._by_namespace: dict[str, list[ResourceQuota]] = defaultdict(list)
        for quota in quotas:
            self._by_namespace[quota.metadata.namespace].append(quota)

    def __iter__(self) -> Iterator[ResourceQuota]:
        for namespace in sorted(self._by_namespace):
            yield from self._by_namespace[namespace]

    def of(self, namespace: str) -> list[ResourceQuota]:
        return self._by_namespace.get(namespace, [])

    def within(self, namespaces: Iterable[str]) -> "Quotas":
        return Quotas((quota for namespace in namespaces for quota in self.of(namespace)), self._names)

    def gpu_limits(self, quota: ResourceQuota) -> dict[str, int]:
        return {name: limit for name, limit in quota.limits.items() if self._names.is_gpu(name)}

    def is_closed(self, quota: ResourceQuota) -> bool:
        """Whether admission refuses the names that this quota leaves out."""
        return self._names.closes_quotas and is_labelled_closed(quota)

    def limit(self, namespace: str, name: str) -> int | None:
        """The limit that binds every pod of the namespace, or None."""
        limits = []
        for quota in self.of(namespace):
            limit = quota.limits.get(name)
            if limit is None and self.is_closed(quota):
                limits.append(0)
            elif limit is not None and not quota.scope:
                limits.append(limit)
        return min(limits, default=None)

    def ineffective_keys(self) -> list[Reason]:
        return [
            INEFFECTIVE_QUOTA_KEY(quota=quota.metadata.path, key=key, instead=f"requests.{name}")
            for quota in self
            for key, name in self._ineffective_keys(quota).items()
        ]

    def unenforced(self) -> list[Reason]:
        """Quotas by alias that a pod can get around, because no policy enforces closed quotas."""
        cure = "the quota {} needs the chart's admission.closedQuotas.enabled"
        return [
            BASE_ALONE_ADMITTED(base=base, cure=cure.format(quota.metadata.path))
            for quota in self
            if not self.is_closed(quota)
            for base in required_aliases(quota)
        ]

    def limited_namespaces(self) -> list[str]:
        """Those with a quota on CPU, memory or a GPU. One that only counts objects shows no such intent."""
        limited = {
            quota.metadata.namespace
            for quota in self
            if self.gpu_limits(quota)
            or self._ineffective_keys(quota)
            or any(re.fullmatch(r"(requests\.|limits\.)?(cpu|memory)", key) for key in quota.spec.hard)
        }
        return sorted(limited)

    def open_namespaces(self, namespaces: Iterable[str]) -> list[OpenNamespace]:
        offered = self._names.on_nodes()
        result = []
        for namespace in namespaces:
            if open_names := [name for name in offered if self._is_open(namespace, name)]:
                quotas = [
                    quota.metadata.name + (f" (scope: {quota.scope})" if quota.scope else "")
                    for quota in self.of(namespace)
                ]
                result.append(OpenNamespace(namespace, quotas, open_names))
        return result

    def _is_open(self, namespace: str, name: str) -> bool:
        base = self._names.base_of(name)
        if base and self.limit(namespace, base) == 0:
            return False
        limit = self.limit(namespace, name)
        if limit is None:
            return True
        if not base or self._needs_alias(namespace, base) or self.is_for_any_model(namespace, name):
            return False
        # A pod that asks for the base alone is charged to no alias, whichever GPU it gets.
        base_limit = self.limit(namespace, base)
        return base_limit is None or base_limit > limit

    def _needs_alias(self, namespace: str, base: str) -> bool:
        """Someone who may not read the policies has only the quota's word."""
        is_enforced = self._names.closes_quotas or not self._names.has_seen_policies
        return is_enforced and any(
            is_labelled_closed(quota) and base in required_aliases(quota) for quota in self.of(namespace)
        )

    def is_for_any_model(self, namespace: str, alias: str) -> bool:
        """Whether the alias is at 0 only to keep pods from naming it, as after `nvdp quota gpu=4`."""
        listing = [quota for quota in self.of(namespace) if alias in quota.limits or self.is_closed(quota)]
        return all(
            not quota.limits.get(alias)
            and self._names.base_of(alias) in quota.metadata.annotations.get(ANY_MODEL, "").split()
            for quota in listing
        )

    def _ineffective_keys(self, quota: ResourceQuota) -> dict[str, str]:
        """The GPU name that each such key was meant to limit."""
        meant = {key: key.removeprefix("limits.") for key in quota.spec.hard if "/" in key}
        return {
            key: name
            for key, name in meant.items()
            if not key.startswith("requests.") and self._names.is_gpu(name)
        }


def overlaps(limits: Mapping[str, int], nodes: Iterable[ApiNode], names: ResourceNames) -> list[Reason]:
    """The aliases whose limit can be passed through another, as gpu-a100=1 through gpu-large=4."""
    aliases = sorted(name for name, limit in limits.items() if limit and names.base_of(name))
    pairs = set()
    for node in nodes:
        capacity = node.status.capacity
        for alias, other in permutations(filter(capacity.get, aliases), 2):
            base = names.base_of(alias) or ""
            # Two aliases that each fit a part of a node's GPUs share none.
            share = base == names.base_of(other) and capacity[alias] + capacity[other] > capacity.get(base, 0)
            if share and (base not in limits or limits[base] > limits[alias]):
                pairs.add((alias, other))
    return [
        ALIAS_PASSES_LIMIT(alias=alias, count=limits[alias], other=other, other_count=limits[other])
        for alias, other in sorted(pairs)
    ]


def is_labelled_closed(quota: ResourceQuota) -> bool:
    return quota.metadata.labels.get(CLOSED_LABEL) == "true"


def required_aliases(quota: ResourceQuota) -> dict[str, list[str]]:
    """For each base that a closed quota admits only beside an alias, those aliases."""
    aliases = defaultdict(list)
    for pair in quota.metadata.annotations.get(ONLY_WITH_ALIAS, "").split():
        base, _, alias = pair.partition("=")
        aliases[base].append(alias)
    return aliases


def binds(quota: ResourceQuota, spec: PodSpec) -> bool:
    """Whether the pod is within the quota's scopes. Those on pod affinity and CPU requests are assumed."""
    scopes = {"NotTerminating" if spec.active_deadline_seconds is None else "Terminating": ""}
    if spec.priority_class_name:
        scopes["PriorityClass"] = spec.priority_class_name
    requirements = [Requirement("Exists", scope_name=scope) for scope in quota.spec.scopes]
    requirements += quota.spec.scope_selector.match_expressions
    return all(
        scheduling.matches(requirement, scopes)
        for requirement in requirements
        if requirement.scope_name in ("Terminating", "NotTerminating", "PriorityClass")
    )
