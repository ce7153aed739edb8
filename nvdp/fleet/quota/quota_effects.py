"""This module finds the workloads of a namespace that a new quota would keep from their GPUs.

A quota ends no running pod, so nothing shows when it is applied. A Deployment fails at its next restart.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from nvdp.fleet.choice.admission import Admission
from nvdp.kube import scheduling
from nvdp.kube.objects import CONTROLLER_GROUPS, ApiNode, Controller, Object, Pod, PodSpec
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


class Workload(NamedTuple):
    title: str
    spec: PodSpec
    wanted: int
    others: Counter[str]  # what the namespace's other pods ask for


def workloads(controllers: Mapping[str, Iterable[Controller]], pods: Iterable[Pod]) -> list[Workload]:
    """Those of one namespace, from its controllers by kind. A ReplicaSet counts as its Deployment."""
    known = {(kind, each.metadata.name): each for kind, listed in controllers.items() for each in listed}

    def topmost(kind: str, item: Object) -> tuple[str, str]:
        key = kind, item.metadata.name
        for _ in range(2):  # a pod, its ReplicaSet or Job, and their Deployment or CronJob
            owner = item.metadata.controller
            if owner and (owner.kind in CONTROLLER_GROUPS or key[0] == "Pod"):
                key = owner.kind, owner.name
                item = known.get(key, Object())
        return key

    templates = {
        key: (controller.pod_spec, controller.wanted)
        for key, controller in known.items()
        if not controller.has_ended and topmost(key[0], controller) == key
    }
    total: Counter[str] = Counter()
    running: dict[tuple[str, str], list[Pod]] = defaultdict(list)
    for pod in pods:
        if not pod.has_ended:
            total += pod.spec.requests()
            running[topmost("Pod", pod)].append(pod)
    for key, own in running.items():
        if key[0] == "DaemonSet" and key in templates:
            templates[key] = templates[key][0], len(own)
        elif key[0] not in ("Pod", *CONTROLLER_GROUPS):
            # Another controller's template is not read, but its next pod will be like this one.
            templates[key] = replace(own[0].spec, node_name=None), 1
    found = []
    for (kind, name), (spec, wanted) in sorted(templates.items()):
        replaced = running[kind, name][: None if kind in CONTROLLER_GROUPS else 1]
        others = total - sum((pod.spec.requests() for pod in replaced), Counter())
        if spec.requests():
            found.append(Workload(f"{kind} {name}", spec, wanted, others))
    return found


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
