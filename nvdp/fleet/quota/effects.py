"""This module finds the workloads of a namespace that a new quota would keep from their GPUs.

A quota ends no running pod, so nothing shows when it is applied. A Deployment fails at its next restart.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

from nvdp.fleet.census.workloads import Workload
from nvdp.fleet.choice import edits, groups, scopes
from nvdp.fleet.choice.admission import Admission
from nvdp.kube.objects import LimitRange, PodSpec, ResourceQuota
from nvdp.support.reasons import Reason, ReasonType

WORKLOAD_WOULD_BE_REFUSED = ReasonType(
    "WorkloadWouldBeRefused",
    "{workload} would get {admitted} of its {wanted} pods when they are next made: {why}",
    "Running pods go on, but are not replaced. Raise the quota, use `--assign`, or edit the workload.",
)
WORKLOADS_UNSEEN = ReasonType(
    "WorkloadsUnseen",
    "cannot tell all the workloads that this quota would refuse: {lack}",
    "The chart's viewer role grants the rights to list them.",
)


def refused(
    workloads: Iterable[Workload], admission: Admission, limit_ranges: Sequence[LimitRange]
) -> Iterator[Reason]:
    """`admission` has the new quota, with nothing used."""
    for title, pod, wanted, others in workloads:
        spec = edits.with_defaults(admission.as_asked(pod), limit_ranges)
        siblings = (
            groups.ALONE if groups.group_of(pod.metadata) is None else groups.Siblings(wanted, is_group=True)
        )
        state = admission.charged(others)
        admitted = 0
        while spec.requests() and admitted < wanted:  # one turn for each model that its pods fill
            if refusals := state.refusals(spec, pod.metadata, siblings):
                workload = f"{title} in {pod.metadata.namespace}"
                yield WORKLOAD_WOULD_BE_REFUSED(
                    workload=workload, admitted=admitted, wanted=wanted, why=refusals[0]
                )
                break
            given = state.completed(spec, pod.metadata, siblings)
            count = room_for(given, state.quotas, wanted - admitted)
            state = state.charged(Counter({name: n * count for name, n in given.requests().items()}))
            admitted += count
            if siblings is not groups.ALONE:
                siblings = siblings._replace(models=frozenset(given.requests()))


def room_for(spec: PodSpec, quotas: Iterable[ResourceQuota], most: int) -> int:
    """How many more such pods the quotas admit."""
    rooms = (
        (quota.limits[name] - quota.used(name)) // count
        for quota in quotas
        if scopes.binds(quota, spec)
        for name, count in spec.requests().items()
        if name in quota.limits
    )
    return max(min([most, *rooms]), 0)
