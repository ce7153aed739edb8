"""This module finds why one pod has no working GPU, whether it waits, runs or has ended."""

from collections.abc import Iterator

from nvdp.fleet.choice import quota_rules, scopes
from nvdp.fleet.explain import containers, missing_names, models, placed_pods, placement
from nvdp.fleet.explain.findings import Finding, finding
from nvdp.fleet.explain.view import ClusterView, gpu_requests
from nvdp.kube.objects import Pod
from nvdp.support.reasons import ReasonType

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
NOT_SCHEDULED = ReasonType(
    "NotScheduled",
    "the scheduler found no node for it at its last try: {message}",
    "The cause is what that message names. If that has come free since, the next try places the pod.",
)
NAME_NOT_ON_NODE = ReasonType(
    "NameNotOnNode",
    "it is on {node}, which does not offer {name}",
    "The node has stopped offering that name, or the pod went past the scheduler, as with `nodeName`. Then "
    "it has whatever GPUs that node has, or none. Use a node selector instead.",
)
_NOT_FOR_WANT_OF_GPUS = {
    kind.code
    for kind in (placed_pods.TOPOLOGY_REFUSED, placed_pods.POD_REJECTED, placed_pods.SEVERAL_REPLICAS_REFUSED)
}


def scheduler_message(pod: Pod) -> str | None:
    unscheduled = pod.status.condition("PodScheduled", "False")
    return unscheduled.message if unscheduled else None


def explain_pod(pod: Pod, cluster: ClusterView) -> list[Finding]:
    spec = pod.spec
    if not gpu_requests(spec, cluster.names):
        return [*containers.overrides(spec, (), cluster.names), finding(NO_GPU_REQUESTED)]
    findings = troubles(pod, cluster)
    if not findings and spec.node_name:
        findings = [
            finding(placed_pods.GPUS_GRANTED, node=spec.node_name),
            *containers.defaulted(pod, cluster.names),
        ]
    return findings


def troubles(pod: Pod, cluster: ClusterView) -> list[Finding]:
    """All that keeps it from working GPUs."""
    if pod.spec.node_name or pod.has_ended:
        findings = _once_placed(pod, cluster)
        nodes = list(filter(None, [cluster.node(pod.spec.node_name)]))
    else:
        findings = _while_waiting(pod, cluster)
        nodes = cluster.nodes or []
    if pod.status.phase != "Succeeded":
        findings = [*containers.overrides(pod.spec, nodes, cluster.names), *findings]
    return [*findings, *containers.defaulted(pod, cluster.names)] if findings else []


def _while_waiting(pod: Pod, cluster: ClusterView) -> list[Finding]:
    spec = pod.spec
    findings = list(containers.unpaired_aliases(spec, cluster.names))
    if spec.scheduling_gates:
        findings.append(finding(SCHEDULING_GATED, gates=[gate.name for gate in spec.scheduling_gates]))
    findings += placement.explain_placement(spec, cluster)
    is_free = bool(findings) and findings[0].reason.code == placement.GPUS_ARE_FREE.code
    if is_free or not findings:
        if message := scheduler_message(pod):
            findings.insert(0, finding(NOT_SCHEDULED, message=message))
        else:
            findings = placed_pods.warnings(cluster.events_of(pod), "") + findings
    if not (is_free or spec.scheduling_gates):
        findings = [*models.awaited(pod, cluster), *findings]
    return findings + list(_lowered_quotas(pod, cluster))


def _once_placed(pod: Pod, cluster: ClusterView) -> list[Finding]:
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
            *placement.withheld_gpus(requests, [node], cluster),
            *placement.taken_cards(requests, [node], cluster),
        ]
    if pod.has_ended:
        return placed_pods.ending(pod, events)
    if unpaired := list(containers.unpaired_aliases(spec, cluster.names)):
        return unpaired
    findings = placed_pods.troubles(pod, node, events)
    if node and missing_names.is_unserved(node, cluster.names):
        findings += missing_names.unserved([node])
    capacity = placement.capacity_of(node) if node else {}  # the nodes that were read are those with any GPU
    absent = [name for name in requests if cluster.nodes is not None and name not in capacity]
    return [finding(NAME_NOT_ON_NODE, node=spec.node_name, name=name) for name in absent] + findings


def _lowered_quotas(pod: Pod, cluster: ClusterView) -> Iterator[Finding]:
    """A pod that exists is counted already. Its quota matters only if it has been lowered since."""
    for quota in cluster.quotas.of(pod.metadata.namespace):
        for name, count in gpu_requests(pod.spec, cluster.names).items():
            if (
                name in quota.limits
                and quota.used(name) > quota.limits[name]
                and scopes.binds(quota, pod.spec)
            ):
                reason = quota_rules.exceeded(quota, name, count, "a pod that would replace it")
                yield Finding(reason, quota_rules.QUOTA_EXCEEDED.advice)
