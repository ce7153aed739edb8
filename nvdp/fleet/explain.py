"""This module finds why a pod has no GPU, and what would change that.

The scheduler says only "Insufficient nvidia.com/gpu". This narrows the nodes down as it does, and then asks
the remaining nodes' published status where their GPUs are. Each finding's advice is its cure.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

from nvdp.fleet import admission, annotation, quota_audit, scheduling
from nvdp.fleet.objects import ApiNode, Controller, Pod, PodSpec
from nvdp.fleet.published import WithheldDevice
from nvdp.fleet.quota_audit import Quotas
from nvdp.fleet.resource_names import ResourceNames, nearest
from nvdp.model import State
from nvdp.support.reasons import Reason, ReasonType

_MOST_LISTED = 5

NO_GPU_REQUESTED = ReasonType(
    "NoGpuRequested",
    "it asks for no GPU",
    "Add a GPU name to a container's `resources.limits`. `nvdp usage` lists the names.",
)
GPUS_GRANTED = ReasonType(
    "GpusGranted",
    "it has its GPUs, on {node}",
    "This does not show that they are healthy. Where the status is published, `kubectl describe pod` has a "
    "`GpuFault` Event for a GPU that fails under the pod.",
)
POD_ENDED = ReasonType(
    "PodEnded", "it has ended ({phase}), and holds no GPU any more", "Create the pod again to run it again."
)
ADMISSION_FAILED = ReasonType(
    "AdmissionFailed",
    "the kubelet of {node} refused it: {message}",
    "The GPU was withdrawn after the scheduler chose the node, or the pod named the node itself. Such a pod "
    "never starts: delete it and create it again. The chart's `fence.enabled` prevents this on planned "
    "changes.",
)
CONTAINER_WAITING = ReasonType(
    "ContainerWaiting",
    "it is placed on {node}, and has not started: {message}",
    "The scheduler found it GPUs. `kubectl describe pod` shows what the kubelet waits for.",
)
SCHEDULING_GATED = ReasonType(
    "SchedulingGated",
    "the scheduler may not place it until these gates are lifted: {gates}",
    "A queue such as Kueue holds the pod, usually for want of quota. See its Workload or queue.",
)
ALIAS_WITHOUT_BASE = ReasonType(
    "AliasWithoutBase",
    "the container {container} asks for {count} of the alias {alias} and {base_count} of its base; "
    "write {base}: {count} in its limits",
    "Only the base delivers a GPU, so a container asks for both in equal numbers. The chart's "
    "`admission.aliases.enabled` adds the base to new pods.",
)
NAME_NOT_OFFERED = ReasonType(
    "NameNotOffered",
    "no node offers {name}; {hint}",
    "Ask for a name that is offered, or have a node offer this one. An autoscaler may yet add such a node.",
)
ALIAS_WITHHELD = ReasonType(
    "AliasWithheld",
    "on {nodes}: {message}",
    "A node with two models offers their aliases only with the chart's `mixedAliases.enabled`.",
)
TOO_MANY_FOR_ONE_NODE = ReasonType(
    "TooManyForOneNode",
    "it asks for {count} of {name}, and the largest node has {most}",
    "A pod's GPUs all come from one node. Ask for fewer, or split the work over several pods.",
)
NAMES_APART = ReasonType(
    "NamesApart",
    "no single node has enough of all of {names}",
    "A pod's GPUs all come from one node. Ask for names that stand on the same nodes.",
)
SELECTOR_EXCLUDES_NODES = ReasonType(
    "SelectorExcludesNodes",
    "its node selector ({selector}) rules out {nodes}",
    "Loosen the pod's `nodeSelector` or node affinity, or label the nodes.",
)
TAINT_NOT_TOLERATED = ReasonType(
    "TaintNotTolerated",
    "it does not tolerate the taint {taint} of {nodes}",
    "Add that toleration to the pod, or take the taint off.",
)
NODE_UNSCHEDULABLE = ReasonType(
    "NodeUnschedulable",
    "no pod is placed on a node that is {state}: {nodes}",
    "An operator must bring the node back, or run `kubectl uncordon`.",
)
WAITS_FOR_HANDOVER = ReasonType(
    "WaitsForHandover",
    "{name} is not on offer yet from {devices}: {message}",
    "The GPU changes its name, sharing or layout once its present holders let go. Wait, or end them.",
)
BLOCKED_BY_FAULT = ReasonType(
    "BlockedByFault",
    "a fault has taken {devices} out of {name}: {message}",
    "An operator must reset or replace the GPU. `nvdp health clear` makes the node forget a fault.",
)
BLOCKED_BY_CORDON = ReasonType(
    "BlockedByCordon",
    "an operator has taken {devices} out of {name}: {message}",
    "An operator puts it back with `nvdp uncordon` on that node.",
)
BLOCKED_BY_NODE_SETUP = ReasonType(
    "BlockedByNodeSetup",
    "{name} is not on offer from {devices}: {message}",
    "An operator must mend the node. `nvdp status --cluster` lists all such nodes.",
)
DEVICES_WITHDRAWN = ReasonType(
    "DevicesWithdrawn",
    "some of {name} is not allocatable on {nodes}, and {cause}",
    "The plugin may be down, or withholding GPUs. Run `nvdp status` in its pod on that node.",
)
CLUSTER_FULL = ReasonType(
    "ClusterFull",
    "it needs {count} of {name} on one node; on {nodes}, {used} of {healthy} are in use, "
    "and the most free on one node is {most_free}",
    "Wait for a pod to end, ask for fewer, or add nodes. `nvdp usage` shows who has the GPUs.",
)
GPUS_ARE_FREE = ReasonType(
    "GpusAreFree",
    "there are enough free GPUs for it on {nodes}",
    "If it stays Pending, something else is in the way, such as CPU, memory, a volume or affinity between "
    "pods. The scheduler's message names it.",
)
GPUS_MAY_BE_IN_USE = ReasonType(
    "GpusMayBeInUse",
    "there are enough healthy GPUs for it on {nodes}, but other pods may hold them",
    'If the scheduler says "Insufficient", they are in use: wait for a pod to end.',
)
MODEL_GIVEN = ReasonType(
    "ModelGiven",
    "its next pod is given {names}, by its quota or by its namespace's default model",
    "The pod then waits for that model, even if another is free. To choose, name an alias in its limits.",
)
NAME_NOT_ON_NODE = ReasonType(
    "NameNotOnNode",
    "it is on {node}, which does not offer {name}",
    "The node has stopped offering that name, or the pod went past the scheduler, as with `nodeName`. Then "
    "it has whatever GPUs that node has, or none. Use a node selector instead.",
)
SUSPENDED_BY_KUEUE = ReasonType(
    "SuspendedByKueue",
    "it is suspended, and makes no pod until Kueue admits it from the queue {queue}",
    "The queue is full, or does not cover a name that the Job asks for. `kubectl describe workloads` has "
    "Kueue's reason.",
)
JOB_SUSPENDED = ReasonType(
    "JobSuspended",
    "it is suspended, and makes no pod",
    "Set its `spec.suspend` to false. Kueue also suspends a Job with no queue, where it manages them all.",
)
_KUEUE_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_BLOCKED_BY_STATE: dict[str, ReasonType] = {
    State.WAITING: WAITS_FOR_HANDOVER,
    State.UNHEALTHY: BLOCKED_BY_FAULT,
    State.CORDONED: BLOCKED_BY_CORDON,
}


class Finding(NamedTuple):
    reason: Reason
    fix: str


class ClusterView(NamedTuple):
    """What the user was allowed to see. None stands for what was hidden."""

    names: ResourceNames
    quotas: Quotas
    nodes: list[ApiNode] | None = None
    requested: Mapping[str, Counter[str]] | None = None  # by node
    default_model: str | None = None  # of the namespace in question


def gpu_requests(spec: PodSpec, names: ResourceNames) -> dict[str, int]:
    """A name that says "gpu" counts under any domain, so that a misspelt domain is explained too."""
    return {name: count for name, count in spec.requests().items() if names.is_gpu(name) or "gpu" in name}


def requested_by_node(pods: Iterable[Pod]) -> dict[str, Counter[str]]:
    requested: dict[str, Counter[str]] = defaultdict(Counter)
    for pod in pods:
        if pod.spec.node_name and not pod.has_ended:
            requested[pod.spec.node_name].update(pod.spec.requests())
    return requested


def scheduler_message(pod: Pod) -> str | None:
    unscheduled = (c for c in pod.status.conditions if c.type == "PodScheduled" and c.status == "False")
    return next((condition.message for condition in unscheduled), None)


def explain_pod(pod: Pod, cluster: ClusterView) -> list[Finding]:
    spec = pod.spec
    status = pod.status
    if not gpu_requests(spec, cluster.names):
        return [_finding(NO_GPU_REQUESTED)]
    if status.reason == "UnexpectedAdmissionError" or status.reason.startswith("OutOf"):
        findings = [_finding(ADMISSION_FAILED, node=spec.node_name, message=status.message or status.reason)]
        own_node = [node for node in cluster.nodes or () if node.name == spec.node_name]
        return findings + list(_withheld_gpus(gpu_requests(spec, cluster.names), own_node, cluster.names))
    if pod.has_ended:
        return [_finding(POD_ENDED, phase=status.phase)]
    findings = list(_unpaired_aliases(spec, cluster.names))
    if spec.node_name:
        return findings or [*_names_not_on_node(spec, cluster), _on_its_node(pod)]
    if spec.scheduling_gates:
        findings.append(_finding(SCHEDULING_GATED, gates=[gate.name for gate in spec.scheduling_gates]))
    findings += _placement(spec, cluster)
    return findings + list(_lowered_quotas(pod, cluster))


def explain_controller(controller: Controller, cluster: ClusterView) -> list[Finding]:
    findings = explain_template(controller.metadata.namespace, controller.pod_spec, cluster)
    if not controller.spec.suspend or controller.has_ended:
        return findings
    queue = controller.metadata.labels.get(_KUEUE_QUEUE_LABEL)
    return [_finding(SUSPENDED_BY_KUEUE, queue=queue) if queue else _finding(JOB_SUSPENDED), *findings]


def explain_template(namespace: str, spec: PodSpec, cluster: ClusterView) -> list[Finding]:
    """What would keep a controller's next pod from its GPUs. A pod that a quota refuses never exists."""
    if not gpu_requests(spec, cluster.names):
        return [_finding(NO_GPU_REQUESTED)]
    rules = admission.Admission(cluster.names, cluster.quotas.of(namespace), cluster.default_model)
    findings = [Finding(reason, admission.REFUSALS[reason.code].advice) for reason in rules.refusals(spec)]
    if findings and len(rules.outcomes(spec)) > 1:
        return findings  # with every model full, nothing says which nodes its pod would get
    pod = rules.completed(spec)
    asked = spec.requests().keys()
    if given := pod.requests().keys() - asked - set(map(cluster.names.base_of, asked)):
        findings.append(_finding(MODEL_GIVEN, names=sorted(given)))
    return [*findings, *_unpaired_aliases(pod, cluster.names), *_placement(pod, cluster)]


def _finding(reason_type: ReasonType, **facts: Any) -> Finding:
    return Finding(reason_type(**facts), reason_type.advice)


def _listed(items: Iterable[str]) -> list[str]:
    ordered = sorted(items)
    more = len(ordered) - _MOST_LISTED
    return [*ordered[:_MOST_LISTED], f"and {more:,} more"] if more > 0 else ordered


def _on_its_node(pod: Pod) -> Finding:
    if pod.status.phase == "Running":
        return _finding(GPUS_GRANTED, node=pod.spec.node_name)
    statuses = pod.status.init_container_statuses + pod.status.container_statuses
    waits = (status.state.waiting for status in statuses if status.state.waiting)
    message = next((wait.message or wait.reason for wait in waits), "the kubelet has not said why")
    return _finding(CONTAINER_WAITING, node=pod.spec.node_name, message=message)


def _unpaired_aliases(spec: PodSpec, names: ResourceNames) -> Iterator[Finding]:
    for container in spec.all_containers:
        requests = container.requests()
        for alias, count in requests.items():
            if (base := names.base_of(alias)) and requests[base] != count:
                yield _finding(
                    ALIAS_WITHOUT_BASE,
                    container=container.name,
                    alias=alias,
                    count=count,
                    base=base,
                    base_count=requests[base],
                )


def _names_not_on_node(spec: PodSpec, cluster: ClusterView) -> Iterator[Finding]:
    for node in cluster.nodes or ():
        for name in gpu_requests(spec, cluster.names) if node.name == spec.node_name else ():
            if name not in _capacity(node):
                yield _finding(NAME_NOT_ON_NODE, node=node.name, name=name)


def _lowered_quotas(pod: Pod, cluster: ClusterView) -> Iterator[Finding]:
    """A pod that exists is counted already. Its quota matters only if it has been lowered since."""
    for quota in cluster.quotas.of(pod.metadata.namespace):
        for name, count in gpu_requests(pod.spec, cluster.names).items():
            if (
                name in quota.limits
                and quota.used(name) > quota.limits[name]
                and quota_audit.binds(quota, pod.spec)
            ):
                reason = admission.exceeded(quota, name, count, "a pod that would replace it")
                yield Finding(reason, admission.QUOTA_EXCEEDED.advice)


def _placement(spec: PodSpec, cluster: ClusterView) -> list[Finding]:
    if cluster.nodes is None:
        return []
    requests = gpu_requests(spec, cluster.names)
    capacities = {node.name: _capacity(node) for node in cluster.nodes}
    if findings := list(_beyond_any_node(requests, capacities, cluster.nodes, cluster.names)):
        return findings
    large_enough = [
        node
        for node in cluster.nodes
        if all(capacities[node.name].get(name, 0) >= count for name, count in requests.items())
    ]
    if not large_enough:
        return [_finding(NAMES_APART, names=sorted(requests))]
    eligible, exclusions = _eligible_nodes(spec, large_enough)

    def has_room(node: ApiNode) -> bool:
        return all(_free(node, name, cluster) >= count for name, count in requests.items())

    with_room = [node.name for node in eligible if has_room(node)]
    if with_room and cluster.requested is not None:
        return [_finding(GPUS_ARE_FREE, nodes=_listed(with_room))]
    findings = list(_withheld_gpus(requests, eligible, cluster.names))
    if with_room:
        findings.append(_finding(GPUS_MAY_BE_IN_USE, nodes=_listed(with_room)))
    else:
        findings += _gpus_in_use(requests, eligible, cluster)
    return findings + exclusions


def _capacity(node: ApiNode) -> dict[str, int]:
    """The daemon publishes a new name before the kubelet does."""
    capacity = {name: int(count) for name, count in node.status.capacity.items()}
    if status := annotation.read(node).current:
        for name, resource in status.resources.items():
            capacity[name] = max(resource.capacity, capacity.get(name, 0))
    return capacity


def _beyond_any_node(
    requests: dict[str, int],
    capacities: dict[str, dict[str, int]],
    nodes: list[ApiNode],
    names: ResourceNames,
) -> Iterator[Finding]:
    offered = {name for capacity in capacities.values() for name, count in capacity.items() if count}
    gpu_names = sorted(filter(names.is_gpu, offered))
    for name, count in requests.items():
        most = max((capacity.get(name, 0) for capacity in capacities.values()), default=0)
        if not most:
            guess = nearest(name, set(gpu_names) - requests.keys())
            hint = (
                f"the nearest name is {guess}"
                if guess
                else f"the names are: {', '.join(gpu_names) or 'none'}"
            )
            yield _finding(NAME_NOT_OFFERED, name=name, nearest=guess, hint=hint)
            yield from _withheld_alias(name, nodes)
        elif most < count:
            yield _finding(TOO_MANY_FOR_ONE_NODE, name=name, count=count, most=most)


def _withheld_alias(alias: str, nodes: list[ApiNode]) -> Iterator[Finding]:
    by_message = defaultdict(list)
    for node in nodes:
        status = annotation.read(node).current
        for warning in status.warnings if status else ():
            if warning.alias == alias:
                by_message[warning.message].append(node.name)
    for message, node_names in by_message.items():
        yield _finding(ALIAS_WITHHELD, nodes=_listed(node_names), message=message)


def _eligible_nodes(spec: PodSpec, nodes: list[ApiNode]) -> tuple[list[ApiNode], list[Finding]]:
    """The nodes that the pod may use, and why it may not use the others."""
    eligible = []
    unselected = []
    by_taint = defaultdict(list)
    by_state = defaultdict(list)
    for node in nodes:
        if not scheduling.selects(spec, node):
            unselected.append(node.name)
        elif not node.takes_pods:
            by_state["not ready" if node.is_down else "cordoned"].append(node.name)
        elif taints := scheduling.untolerated_taints(spec, node):
            for taint in taints:
                by_taint[str(taint)].append(node.name)
        else:
            eligible.append(node)
    findings = [
        _finding(NODE_UNSCHEDULABLE, state=state, nodes=_listed(names)) for state, names in by_state.items()
    ]
    findings += [
        _finding(TAINT_NOT_TOLERATED, taint=taint, nodes=_listed(names)) for taint, names in by_taint.items()
    ]
    if unselected:
        selector = scheduling.describe_selector(spec)
        findings.append(_finding(SELECTOR_EXCLUDES_NODES, selector=selector, nodes=_listed(unselected)))
    return eligible, findings


def _withheld_gpus(requests: dict[str, int], nodes: list[ApiNode], names: ResourceNames) -> Iterator[Finding]:
    for name in sorted({names.base_of(name) or name for name in requests}):
        withheld: dict[ReasonType, list[tuple[str, WithheldDevice]]] = defaultdict(list)
        unexplained = defaultdict(list)
        for node in nodes:
            publication = annotation.read(node)
            devices = publication.current.withheld if publication.current else ()
            devices = tuple(device for device in devices if device.resource == name)
            for device in devices:
                withheld[_BLOCKED_BY_STATE.get(device.state, BLOCKED_BY_NODE_SETUP)].append(
                    (node.name, device)
                )
            if not devices and node.status.allocatable.get(name, 0) < _capacity(node).get(name, 0):
                unexplained[publication.problem or "its status names no cause"].append(node.name)
        for reason_type, entries in withheld.items():
            yield _finding(
                reason_type,
                name=name,
                devices=_listed(f"GPU {device.index} of {node}" for node, device in entries),
                message="; ".join(_listed({device.message for _, device in entries})),
                waits_for=sorted({pod for _, device in entries for pod in device.waits_for}),
            )
        for cause, node_names in unexplained.items():
            yield _finding(DEVICES_WITHDRAWN, name=name, nodes=_listed(node_names), cause=cause)


def _gpus_in_use(requests: dict[str, int], nodes: list[ApiNode], cluster: ClusterView) -> Iterator[Finding]:
    for name, count in requests.items():
        short = [node for node in nodes if _free(node, name, cluster) < count]
        healthy = sum(node.status.allocatable.get(name, 0) for node in short)
        if (base := cluster.names.base_of(name)) and base in requests:
            # The base's finding covers its alias, except where the node's free GPUs are of another model.
            # There a token also counts as unhealthy while a pod that named no model has its GPU.
            short = [node for node in short if _free(node, base, cluster) >= requests[base]]
            healthy = sum(node.status.capacity.get(name, 0) for node in short)
        if used := healthy - sum(_free(node, name, cluster) for node in short):
            yield _finding(
                CLUSTER_FULL,
                name=name,
                count=count,
                nodes=_listed(node.name for node in short),
                used=used,
                healthy=healthy,
                most_free=max(_free(node, name, cluster) for node in short),
            )


def _free(node: ApiNode, name: str, cluster: ClusterView) -> int:
    requested = (cluster.requested or {}).get(node.name, Counter())
    return max(node.status.allocatable.get(name, 0) - requested[name], 0)
