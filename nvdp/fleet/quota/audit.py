"""This module finds what a cluster's quotas really limit.

A quota can look strict and limit nothing: it leaves a name out, binds only some pods, or uses a key that
Kubernetes accepts and never counts.
"""

import re
from collections.abc import Iterable, Mapping
from itertools import compress, permutations, product

from msgspec.structs import replace

from nvdp.fleet.census.quota_marks import is_labelled_closed, required_aliases
from nvdp.fleet.census.quotas import Quotas
from nvdp.fleet.census.resource_names import ResourceNames, nearest
from nvdp.fleet.choice import scopes
from nvdp.fleet.quota.document import OpenNamespace
from nvdp.fleet.quota.limits import BASE_ALONE_ADMITTED
from nvdp.kube.objects import ApiNode, QuotaSpec, ResourceQuota
from nvdp.support.reasons import Reason, ReasonType

INEFFECTIVE_QUOTA_KEY = ReasonType(
    "IneffectiveQuotaKey",
    "the quota {quota} has the key {key}, which counts nothing; write {instead}",
    "Kubernetes counts an extended resource only under `requests.` and its name. Change the key.",
)
QUOTA_NAME_NOT_OFFERED = ReasonType(
    "QuotaNameNotOffered",
    "the quota {quota} gives {count} of {name}, which no node offers{hint}",
    "If the name is misspelt, the GPUs that were meant are not given by this quota. It is fine for a model "
    "that is yet to come, or whose nodes are scaled to zero.",
)
ALIAS_PASSES_LIMIT = ReasonType(
    "AliasPassesLimit",
    "through {other}={other_count} a namespace can hold more than {alias}={count}, since they share GPUs",
    "A pod is charged only to the aliases that it names. Give counts to aliases that share no GPU.",
)


def ineffective_keys(quotas: Quotas) -> list[Reason]:
    return [
        INEFFECTIVE_QUOTA_KEY(quota=quota.metadata.path, key=key, instead=f"requests.{name}")
        for quota in quotas
        for key, name in _ineffective_keys(quotas, quota).items()
    ]


def unoffered_names(quotas: Quotas) -> list[Reason]:
    """A name that says "gpu" counts under any domain, so that a misspelt domain is found too."""
    offered = quotas.names.on_nodes()
    reasons = []
    for quota in quotas if offered else ():
        for name, count in quota.limits.items():
            if count and (quotas.names.is_gpu(name) or "gpu" in name) and not quotas.names.is_on_a_node(name):
                hint = f"; the nearest name is {guess}" if (guess := nearest(name, offered)) else ""
                reasons.append(
                    QUOTA_NAME_NOT_OFFERED(quota=quota.metadata.path, name=name, count=count, hint=hint)
                )
    return reasons


def unenforced(quotas: Quotas) -> list[Reason]:
    """Quotas by alias that a pod can get around, because no policy enforces closed quotas."""
    cure = "the quota {} needs the chart's policy admission.closedQuotas, which this cluster lacks"
    return [
        BASE_ALONE_ADMITTED(base=base, cure=cure.format(quota.metadata.path))
        for quota in quotas
        if not quotas.is_closed(quota)
        for base in required_aliases(quota)
    ]


def limited_namespaces(quotas: Quotas) -> list[str]:
    """Those with a quota on CPU, memory or a GPU. One that only counts objects shows no such intent."""
    limited = {
        quota.metadata.namespace
        for quota in quotas
        if quotas.gpu_limits(quota)
        or _ineffective_keys(quotas, quota)
        or any(re.fullmatch(r"(requests\.|limits\.)?(cpu|memory)", key) for key in quota.spec.hard)
    }
    return sorted(limited)


def open_namespaces(quotas: Quotas, namespaces: Iterable[str]) -> list[OpenNamespace]:
    offered = quotas.names.on_nodes()
    result = []
    for namespace in namespaces:
        views = [Quotas(counting, quotas.names) for counting in _by_kind_of_pod(quotas.of(namespace))]
        if open_names := [name for name in offered if any(_is_open(v, namespace, name) for v in views)]:
            titles = [
                quota.metadata.name + (f" (scope: {quota.scope})" if quota.scope else "")
                for quota in quotas.of(namespace)
            ]
            result.append(OpenNamespace(namespace, titles, open_names))
    return result


def _by_kind_of_pod(quotas: list[ResourceQuota]) -> list[list[ResourceQuota]]:
    """For each kind of pod that their scopes tell apart, the quotas that count it, without those scopes."""
    rules = (rule for quota in quotas for rule in quota.spec.scope_selector.match_expressions)
    classes = {"any other", *(value for rule in rules for value in rule.values)}
    kinds = product(
        [("Terminating", ""), ("NotTerminating", "")],
        [("BestEffort", ""), ("NotBestEffort", "")],
        [None, ("CrossNamespacePodAffinity", "")],
        [None, *(("PriorityClass", name) for name in classes)],
    )
    verdicts = {tuple(scopes.counts(quota, tuple(filter(None, kind))) for quota in quotas) for kind in kinds}
    unscoped = [replace(quota, spec=QuotaSpec(quota.spec.hard)) for quota in quotas]
    return [list(compress(unscoped, counting)) for counting in verdicts]


def _is_open(quotas: Quotas, namespace: str, name: str) -> bool:
    base = quotas.names.base_of(name)
    if base and quotas.limit(namespace, base) == 0:
        return False
    limit = quotas.limit(namespace, name)
    if limit is None:
        return True
    if not base or _needs_alias(quotas, namespace, base) or quotas.is_for_any_model(namespace, name):
        return False
    # A pod that asks for the base alone is charged to no alias, whichever GPU it gets.
    base_limit = quotas.limit(namespace, base)
    return base_limit is None or base_limit > limit


def _needs_alias(quotas: Quotas, namespace: str, base: str) -> bool:
    """Someone who may not read the policies has only the quota's word."""
    is_enforced = quotas.names.closes_quotas or not quotas.names.has_seen_policies
    return is_enforced and any(
        is_labelled_closed(quota) and base in required_aliases(quota) for quota in quotas.of(namespace)
    )


def _ineffective_keys(quotas: Quotas, quota: ResourceQuota) -> dict[str, str]:
    """The GPU name that each such key was meant to limit."""
    meant = {key: key.removeprefix("limits.") for key in quota.spec.hard if "/" in key}
    return {
        key: name
        for key, name in meant.items()
        if not key.startswith("requests.") and quotas.names.is_gpu(name)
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
