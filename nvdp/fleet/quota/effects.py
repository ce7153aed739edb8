"""This module finds the workloads of a namespace that a new quota would keep from their GPUs.

A quota ends no running pod, so nothing shows when it is applied. A Deployment fails at its next restart.
"""

from collections.abc import Iterable, Iterator

from nvdp.fleet.census.workloads import Workload
from nvdp.fleet.choice.admission import Admission
from nvdp.kube import scheduling
from nvdp.kube.objects import ApiNode, PodSpec
from nvdp.support.reasons import Reason, ReasonType

_MOST_PODS = 10_000  # of one workload that are tried

WORKLOAD_WOULD_BE_REFUSED = ReasonType(
    "WorkloadWouldBeRefused",
    "{workload} would get {admitted} of its {wanted} pods when they are next made: {why}",
    "Running pods go on, but are not replaced. Raise the quota, use `--assign`, or edit the workload.",
)
ASSIGNED_MODEL_OUT_OF_REACH = ReasonType(
    "AssignedModelOutOfReach",
    "{workload} may be given {alias}, and no node with that name has room for such a pod or meets its "
    "selector; put another model first, or name one in the workload",
    "A pod keeps the model that it was given, and stays Pending until a node with that model fits it.",
)
WORKLOADS_UNSEEN = ReasonType(
    "WorkloadsUnseen",
    "cannot tell all the workloads that this quota would refuse: {lack}",
    "The chart's viewer role grants the rights to list them.",
)


def effects(
    namespace: str, workloads: Iterable[Workload], admission: Admission, nodes: list[ApiNode]
) -> Iterator[Reason]:
    """`admission` has the new quota, with nothing used."""
    for workload in workloads:
        title = f"{workload.title} in {namespace}"
        spec = workload.spec
        state = admission.charged(workload.others)
        given: dict[str, PodSpec] = {}
        for admitted in range(min(workload.wanted, _MOST_PODS)):
            if refusals := state.refusals(spec):
                yield WORKLOAD_WOULD_BE_REFUSED(
                    workload=title, admitted=admitted, wanted=workload.wanted, why=refusals[0]
                )
                break
            pod = state.completed(spec)
            given |= dict.fromkeys(pod.requests().keys() - spec.requests().keys(), pod)
            state = state.charged(pod.requests())
        for alias, pod in given.items():
            count = pod.requests()[alias]
            offering = [node for node in nodes if node.status.capacity.get(alias)]
            fits = (
                node.status.capacity[alias] >= count and scheduling.selects(pod, node) for node in offering
            )
            if admission.names.base_of(alias) and offering and not any(fits):
                yield ASSIGNED_MODEL_OUT_OF_REACH(workload=title, alias=alias)
