"""This module finds why a pod has no GPU, and what would change that.

The scheduler says only "Insufficient nvidia.com/gpu". This narrows the nodes down as it does, and then asks
the remaining nodes' published status where their GPUs are. Each finding's advice is its cure.
"""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import islice
from typing import NamedTuple

from nvdp.fleet.census import partial_aliases
from nvdp.fleet.census.resource_names import ResourceNames, nearest
from nvdp.fleet.choice import admission
from nvdp.fleet.explain import missing_names, placed_pods
from nvdp.fleet.explain.findings import Finding, finding, listed
from nvdp.fleet.quota import quota_audit
from nvdp.fleet.quota.quota_audit import Quotas
from nvdp.kube import annotation, scheduling
from nvdp.kube.objects import ApiEvent, ApiNode, Controller, Pod, PodSpec
from nvdp.kube.published import WithheldDevice
from nvdp.model import State
from nvdp.support.reasons import Reason, ReasonType

NO_GPU_REQUESTED = ReasonType(
    "NoGpuRequested",
    "it asks for no GPU",
    "Add a GPU name to a container's `resources.limits`. `nvdp usage` lists the names.",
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
ALIAS_CARD_TAKEN = ReasonType(
    "AliasCardTaken",
    "on {nodes}, {taken} of the {capacity} devices with {name} are held by pods that did not ask for it",
    "On a node with two models, a pod that names none may get either, and a pod with the alias cannot "
    "preempt it. Wait for it to end, or have it name a model. `nvdp status --on NODE` shows who has each "
    "card.",
)
ALIAS_PAUSED = ReasonType(
    "AliasPaused",
    "on {nodes}: {message}",
    "nvdp must see a node's pods to choose their cards. The alias returns by itself once it does.",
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
    "The plugin may be down, or withholding GPUs. See `nvdp status` for that node.",
)
CLUSTER_FULL = ReasonType(
    "ClusterFull",
    "it needs {count} of {name} on one node; on {nodes}, {used} of {healthy} are in use, "
    "and the most free on one node is {most_free}",
    "Wait for a pod to end, ask for fewer, or add nodes. `nvdp usage` shows who has the GPUs.",
)
NOT_SCHEDULED = ReasonType(
    "NotScheduled",
    "the scheduler found no node for it at its last try: {message}",
    "The cause is what that message names. If that has come free since, the next try places the pod.",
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
JOB_FAILED = ReasonType(
    "JobFailed",
    "it has failed, and makes no more pods: {reason}: {message}",
    "Mend the cause, and create the Job again. A pod that the kubelet refuses counts against `backoffLimit`.",
)
JOB_COMPLETE = ReasonType(
    "JobComplete", "it is complete, and makes no more pods", "Create the Job again to run it again."
)
CONTROLLER_STUCK = ReasonType(
    "ControllerStuck", "its status says {reason}: {message}", "`kubectl describe` has the details."
)
_MOST_PODS = 3  # of one controller whose troubles are told
_KUEUE_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"
_MIDDLE_OWNERS = {"Deployment": ("ReplicaSet", "-[a-z0-9]+"), "CronJob": ("Job", "-[0-9]+")}
_NOT_FOR_WANT_OF_GPUS = (placed_pods.TOPOLOGY_REFUSED.code, placed_pods.POD_REJECTED.code)
_BLOCKED_BY_STATE: dict[str, ReasonType] = {
    State.WAITING: WAITS_FOR_HANDOVER,
    State.UNHEALTHY: BLOCKED_BY_FAULT,
    State.CORDONED: BLOCKED_BY_CORDON,
}


class ClusterView(NamedTuple):
    """What the user was allowed to see. None stands for what was hidden."""

    names: ResourceNames
    quotas: Quotas
    nodes: list[ApiNode] | None = None
    requested: Mapping[str, Counter[str]] | None = None  # by node
    default_model: str | None = None  # of the namespace in question
    events: Sequence[ApiEvent] = ()  # of the pod, or of the controller and its pods; the oldest first

    def node(self, name: str | None) -> ApiNode | None:
        return next((node for node in self.nodes or () if node.name == name), None)

    def events_of(self, subject: Pod | Controller) -> list[ApiEvent]:
        return [event for event in self.events if event.involved_object.uid == subject.metadata.uid]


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
    unscheduled = pod.status.condition("PodScheduled", "False")
    return unscheduled.message if unscheduled else None


def pods_of(kind: str, controller: Controller, pods: Iterable[Pod]) -> list[Pod]:
    """The newest first. A Deployment's ReplicaSets and a CronJob's Jobs have its name and a suffix."""
    owner_kind, suffix = _MIDDLE_OWNERS.get(kind, (kind, ""))
    name = re.escape(controller.metadata.name) + suffix
    own = (
        pod
        for pod in pods
        if (owner := pod.metadata.controller) and owner.kind == owner_kind and re.fullmatch(name, owner.name)
    )
    return sorted(own, key=lambda pod: (pod.metadata.creation_timestamp, not pod.has_ended), reverse=True)


def explain_pod(pod: Pod, cluster: ClusterView) -> list[Finding]:
    spec = pod.spec
    if not gpu_requests(spec, cluster.names):
        return [finding(NO_GPU_REQUESTED)]
    if spec.node_name or pod.has_ended:
        return _troubles(pod, cluster) or [finding(placed_pods.GPUS_GRANTED, node=spec.node_name)]
    findings = list(_unpaired_aliases(spec, cluster.names))
    if spec.scheduling_gates:
        findings.append(finding(SCHEDULING_GATED, gates=[gate.name for gate in spec.scheduling_gates]))
    findings += _placement(spec, cluster)
    if findings and findings[0].reason.code == GPUS_ARE_FREE.code:
        findings = _troubles(pod, cluster) + findings
    return findings + list(_lowered_quotas(pod, cluster))


def _troubles(pod: Pod, cluster: ClusterView) -> list[Finding]:
    """What the pod's own status, its Events and its node say against it."""
    spec, events = pod.spec, cluster.events_of(pod)
    node = cluster.node(spec.node_name)
    requests = gpu_requests(spec, cluster.names)
    if placed_pods.is_rejected(pod):
        rejection = placed_pods.rejection(pod, requests, events)
        if not node or rejection.reason.code in _NOT_FOR_WANT_OF_GPUS:
            return [rejection]
        if missing_names.is_unserved(node, cluster.names):
            return [rejection, *missing_names.unserved([node])]
        return [
            rejection,
            *_withheld_gpus(requests, [node], cluster),
            *_taken_cards(requests, [node], cluster),
        ]
    if pod.has_ended:
        return placed_pods.ending(pod, events)
    if not spec.node_name:
        message = scheduler_message(pod)
        return [finding(NOT_SCHEDULED, message=message)] if message else placed_pods.warnings(events, "")
    if unpaired := list(_unpaired_aliases(spec, cluster.names)):
        return unpaired
    findings = placed_pods.troubles(pod, node, events)
    if node and missing_names.is_unserved(node, cluster.names):
        findings += missing_names.unserved([node])
    capacity = _capacity(node) if node else {}  # the nodes that were read are those with any GPU
    absent = [name for name in requests if cluster.nodes is not None and name not in capacity]
    return [finding(NAME_NOT_ON_NODE, node=spec.node_name, name=name) for name in absent] + findings


def explain_controller(controller: Controller, pods: Sequence[Pod], cluster: ClusterView) -> list[Finding]:
    """`pods` are its own, the newest first."""
    conditions = {(each.type, each.status): each for each in controller.status.conditions}
    if ("Complete", "True") in conditions:
        return [finding(JOB_COMPLETE)]
    troubles = _troubles_of_pods(pods, cluster)
    if failed := conditions.get(("Failed", "True")) or conditions.get(("FailureTarget", "True")):
        return [finding(JOB_FAILED, reason=failed.reason, message=failed.message), *troubles]
    if controller.spec.suspend:
        queue = controller.metadata.labels.get(_KUEUE_QUEUE_LABEL)
        suspension = [finding(SUSPENDED_BY_KUEUE, queue=queue) if queue else finding(JOB_SUSPENDED)]
        return suspension + explain_template(controller.metadata.namespace, controller.pod_spec, cluster)
    next_pod = explain_template(controller.metadata.namespace, controller.pod_spec, cluster)
    if not any(each.reason.code in admission.REFUSALS for each in next_pod):
        stuck = filter(None, map(conditions.get, [("ReplicaFailure", "True"), ("Progressing", "False")]))
        troubles += [finding(CONTROLLER_STUCK, reason=each.reason, message=each.message) for each in stuck]
        since = pods[0].metadata.creation_timestamp if pods else ""
        troubles += placed_pods.warnings(cluster.events_of(controller), since)
    return troubles + [each for each in next_pod if not troubles or each.reason.code != GPUS_ARE_FREE.code]


def _troubles_of_pods(pods: Sequence[Pod], cluster: ClusterView) -> list[Finding]:
    """A pod that has been replaced, or is leaving, no longer says how its controller fares."""
    telling = [
        pod
        for pod in pods
        if not (pod.has_ended or pod.metadata.deletion_timestamp)
        or (pod is pods[0] and pod.status.phase == "Failed")
    ]
    troubled = ((pod, findings) for pod in telling if (findings := _troubles(pod, cluster)))
    return [
        Finding(Reason(f"pod {name}: {reason}", reason.code, {**reason.facts, "pod": name}), fix)
        for pod, findings in islice(troubled, _MOST_PODS)
        for reason, fix in findings
        if (name := pod.metadata.name) and reason.code != placed_pods.POD_ENDED.code
    ]


def explain_template(namespace: str, spec: PodSpec, cluster: ClusterView) -> list[Finding]:
    """What would keep a controller's next pod from its GPUs. A pod that a quota refuses never exists."""
    if not gpu_requests(spec, cluster.names):
        return [finding(NO_GPU_REQUESTED)]
    rules = admission.Admission(cluster.names, cluster.quotas.of(namespace), cluster.default_model)
    findings = [Finding(reason, admission.REFUSALS[reason.code].advice) for reason in rules.refusals(spec)]
    if findings and len(rules.outcomes(spec)) > 1:
        return findings  # with every model full, nothing says which nodes its pod would get
    pod = rules.completed(spec)
    asked = spec.requests().keys()
    if given := pod.requests().keys() - asked - set(map(cluster.names.base_of, asked)):
        findings.append(finding(MODEL_GIVEN, names=sorted(given)))
    return [*findings, *_unpaired_aliases(pod, cluster.names), *_placement(pod, cluster)]


def _unpaired_aliases(spec: PodSpec, names: ResourceNames) -> Iterator[Finding]:
    for container in spec.all_containers:
        requests = container.requests()
        for alias, count in requests.items():
            if (base := names.base_of(alias)) and requests[base] != count:
                yield finding(
                    ALIAS_WITHOUT_BASE,
                    container=container.name,
                    alias=alias,
                    count=count,
                    base=base,
                    base_count=requests[base],
                )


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
    selected = [node for node in cluster.nodes if scheduling.selects(spec, node)]
    unserved = [node for node in selected if missing_names.is_unserved(node, cluster.names)]
    no_plugin = list(missing_names.unserved(unserved))
    layouts = [each for name in requests for each in missing_names.layouts(name, selected)]
    coming = {each.reason.facts["name"] for each in layouts if each.reason.facts.get("may") == "will"}
    coming.update(name for name in requests for node in unserved if missing_names.has_offered(node, name))
    if findings := list(_beyond_any_node(requests, capacities, cluster.nodes, cluster.names)):
        # A name that is on its way is no slip of the pod's.
        excused = [(NAME_NOT_OFFERED.code, name) for name in coming]
        slips = [
            each for each in findings if (each.reason.code, each.reason.facts.get("name")) not in excused
        ]
        return slips + no_plugin + layouts
    large_enough = [
        node
        for node in cluster.nodes
        if all(capacities[node.name].get(name, 0) >= count for name, count in requests.items())
    ]
    if not large_enough:
        return [finding(NAMES_APART, names=sorted(requests)), *no_plugin, *layouts]
    eligible, exclusions = _eligible_nodes(spec, large_enough)

    def has_room(node: ApiNode) -> bool:
        return all(_free(node, name, cluster) >= count for name, count in requests.items())

    with_room = [node.name for node in eligible if has_room(node)]
    if with_room and cluster.requested is not None:
        return [finding(GPUS_ARE_FREE, nodes=listed(with_room))]
    eligible = [node for node in eligible if not missing_names.is_unserved(node, cluster.names)]
    findings = [*_withheld_gpus(requests, eligible, cluster), *_taken_cards(requests, eligible, cluster)]
    if with_room:
        findings.append(finding(GPUS_MAY_BE_IN_USE, nodes=listed(with_room)))
    else:
        findings += _gpus_in_use(requests, eligible, cluster)
    # Where GPUs are merely full, a layout that only may bring the name says nothing worth reading.
    layouts = [each for each in layouts if each.reason.facts.get("may") != "may"]
    return findings + no_plugin + layouts + exclusions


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
            yield finding(NAME_NOT_OFFERED, name=name, nearest=guess, hint=hint)
            yield from _withheld_alias(name, nodes)
        elif most < count:
            yield finding(TOO_MANY_FOR_ONE_NODE, name=name, count=count, most=most)


def _withheld_alias(alias: str, nodes: list[ApiNode]) -> Iterator[Finding]:
    by_message = defaultdict(list)
    for node in nodes:
        status = annotation.read(node).current
        for warning in status.warnings if status else ():
            if warning.alias == alias:
                by_message[warning.message].append(node.name)
    for message, node_names in by_message.items():
        yield finding(ALIAS_WITHHELD, nodes=listed(node_names), message=message)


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
        finding(NODE_UNSCHEDULABLE, state=state, nodes=listed(names)) for state, names in by_state.items()
    ]
    findings += [
        finding(TAINT_NOT_TOLERATED, taint=taint, nodes=listed(names)) for taint, names in by_taint.items()
    ]
    if unselected:
        selector = scheduling.describe_selector(spec)
        findings.append(finding(SELECTOR_EXCLUDES_NODES, selector=selector, nodes=listed(unselected)))
    return eligible, findings


def _withheld_gpus(requests: dict[str, int], nodes: list[ApiNode], cluster: ClusterView) -> Iterator[Finding]:
    names = cluster.names
    for name in sorted({names.base_of(name) or name for name in requests}):
        withheld: dict[ReasonType, list[tuple[str, WithheldDevice]]] = defaultdict(list)
        unexplained = defaultdict(list)
        for node in nodes:
            publication = annotation.read(node)
            devices = publication.current.withheld if publication.current else ()
            devices = tuple(device for device in devices if device.resource == name)
            for device in _in_the_way(devices, requests, node, cluster):
                withheld[_BLOCKED_BY_STATE.get(device.state, BLOCKED_BY_NODE_SETUP)].append(
                    (node.name, device)
                )
            if not devices and node.status.allocatable.get(name, 0) < _capacity(node).get(name, 0):
                unexplained[publication.problem or "its status names no cause"].append(node.name)
        for reason_type, entries in withheld.items():
            yield finding(
                reason_type,
                name=name,
                devices=listed(f"GPU {device.index} of {node}" for node, device in entries),
                message="; ".join(listed({device.message for _, device in entries})),
                waits_for=sorted({pod for _, device in entries for pod in device.waits_for}),
            )
        for cause, node_names in unexplained.items():
            yield finding(DEVICES_WITHDRAWN, name=name, nodes=listed(node_names), cause=cause)


def _in_the_way(
    devices: Iterable[WithheldDevice], requests: dict[str, int], node: ApiNode, cluster: ClusterView
) -> Iterator[WithheldDevice]:
    """A device of another model is not, unless its holder leaves the base short."""
    asked = [alias for name, alias in partial_aliases.on(node, cluster.names).items() if name in requests]
    for device in devices:
        base = device.resource or ""
        carriers = [index for alias in asked if alias.base == base for index in alias.carriers]
        if not carriers or device.index in carriers or _free(node, base, cluster) < requests.get(base, 0):
            yield device


def _taken_cards(requests: dict[str, int], nodes: list[ApiNode], cluster: ClusterView) -> Iterator[Finding]:
    for name, count in requests.items():
        short = {
            node.name: alias
            for node in nodes
            if _free(node, name, cluster) < count
            and (alias := partial_aliases.on(node, cluster.names).get(name))
        }
        if taken := {node: alias for node, alias in short.items() if alias.taken}:
            yield finding(
                ALIAS_CARD_TAKEN,
                name=name,
                nodes=listed(taken),
                taken=sum(alias.taken for alias in taken.values()),
                capacity=sum(alias.capacity for alias in taken.values()),
            )
        for message in sorted({alias.blindness for alias in short.values() if alias.blindness}):
            blind = (node for node, alias in short.items() if alias.blindness == message)
            yield finding(ALIAS_PAUSED, nodes=listed(blind), message=message)


def _gpus_in_use(requests: dict[str, int], nodes: list[ApiNode], cluster: ClusterView) -> Iterator[Finding]:
    for name, count in requests.items():
        short = [node for node in nodes if _free(node, name, cluster) < count]
        if (base := cluster.names.base_of(name)) and base in requests:
            # The base's finding covers its alias, except where the node's free GPUs are of another model.
            short = [node for node in short if _free(node, base, cluster) >= requests[base]]
        healthy = sum(node.status.allocatable.get(name, 0) for node in short)
        if used := healthy - sum(_free(node, name, cluster) for node in short):
            yield finding(
                CLUSTER_FULL,
                name=name,
                count=count,
                nodes=listed(node.name for node in short),
                used=used,
                healthy=healthy,
                most_free=max(_free(node, name, cluster) for node in short),
            )


def _free(node: ApiNode, name: str, cluster: ClusterView) -> int:
    requested = (cluster.requested or {}).get(node.name, Counter())
    return max(node.status.allocatable.get(name, 0) - requested[name], 0)
