"""This module says what a namespace's quotas make of a pod whose names are complete.

The API server does the refusing, through ResourceQuota and the chart's closed-quota policy. This foresees it.
"""

from collections.abc import Iterator, Sequence

from nvdp.fleet.census import quota_marks
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.choice.scopes import binds
from nvdp.kube.objects import PodSpec, ResourceQuota
from nvdp.support.reasons import Reason, ReasonType

QUOTA_EXCEEDED = ReasonType(
    "QuotaExceeded",
    "the quota {quota} refuses {subject}: it needs {count} of {name}, and {used} of {limit} are used",
    "End another pod of the namespace, or have the quota raised with `nvdp quota`.",
)
QUOTA_CLOSED = ReasonType(
    "QuotaClosed",
    "the quota {quota} is closed, and admits {name} {condition}",
    "Ask for a name that the quota lists, or have it written again with `nvdp quota --assign`.",
)
QUOTA_REFUSES_NODE_NAME = ReasonType(
    "QuotaRefusesNodeName",
    "it sets nodeName, which the quota {quota} refuses; use the node selector kubernetes.io/hostname={node}",
    "Only the scheduler checks that a node has the model that a pod is charged for, and `nodeName` skips it.",
)


def refusals(spec: PodSpec, quotas: Sequence[ResourceQuota], names: ResourceNames) -> Iterator[Reason]:
    requests = spec.requests()
    for quota in quotas:
        if not binds(quota, spec):
            continue
        if reasons := list(closed_to(spec, quota, names)):
            yield from reasons
            continue
        limits = quota.limits
        for name, count in requests.items():
            if name in limits and quota.used(name) + count > limits[name]:
                yield exceeded(quota, name, count, "its next pod")


def closed_to(spec: PodSpec, quota: ResourceQuota, names: ResourceNames) -> Iterator[Reason]:
    """Why a closed quota that counts the pod refuses it, however little is used."""
    if not (names.closes_quotas and quota_marks.is_labelled_closed(quota)):
        return
    required = quota_marks.required_aliases(quota)
    title = quota.metadata.name
    requests, limits = spec.requests(), quota.limits
    if unlisted := [name for name in requests if name not in limits and names.is_gpu(name)]:
        yield from (QUOTA_CLOSED(quota=title, name=name, condition="not at all") for name in unlisted)
    elif spec.node_name and any(name in required or base_of(name, [quota], names) for name in requests):
        yield QUOTA_REFUSES_NODE_NAME(quota=title, node=spec.node_name)
    else:
        for base, aliases in required.items():
            counts = (container.requests() for container in spec.all_containers)
            if any(each[base] and each[base] not in map(each.get, aliases) for each in counts):
                yield QUOTA_CLOSED(quota=title, name=base, condition=f"only beside {' or '.join(aliases)}")


def base_of(name: str, quotas: Sequence[ResourceQuota], names: ResourceNames) -> str | None:
    """None unless it is an alias. A quota says so even to someone who may read nothing else."""
    pairs = (pair for quota in quotas for pair in quota_marks.required_aliases(quota).items())
    return next((base for base, aliases in pairs if name in aliases), None) or names.base_of(name)


def exceeded(quota: ResourceQuota, name: str, count: int, subject: str) -> Reason:
    facts = {"count": count, "used": quota.used(name), "limit": quota.limits[name]}
    return QUOTA_EXCEEDED(quota=quota.metadata.name, name=name, subject=subject, **facts)
