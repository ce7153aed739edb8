"""This module finds a rolling update that waits for the GPUs of its own old pods.

By default a Deployment of up to three pods makes a new one before it ends an old one. With no GPU or quota to
spare, each waits for the other, and Kubernetes reports only a Pending or a refused pod.
"""

from collections import Counter
from collections.abc import Sequence

from nvdp.fleet.census import workloads
from nvdp.fleet.choice import edits
from nvdp.fleet.explain import placement, subjects
from nvdp.fleet.explain.findings import Finding, finding
from nvdp.fleet.explain.pods import scheduler_message
from nvdp.fleet.explain.view import ClusterView, gpu_requests, requested_by_node
from nvdp.kube.objects import Pod, PodSpec
from nvdp.support.reasons import ReasonType

UPDATE_WAITS_FOR_ITSELF = ReasonType(
    "UpdateWaitsForItself",
    "the update of {workload} will never end by itself: its new pod needs {what} that its old pods hold, "
    "and they stay until the new one is ready",
    "Set a Deployment's `strategy` to `type: Recreate`, or give its `rollingUpdate` `maxUnavailable: 1`. "
    "Give a DaemonSet's `maxSurge: 0` and `maxUnavailable: 1`.",
)
_REVISION_LABELS = ("pod-template-hash", "controller-revision-hash")


def needs_extra_pod(controller: subjects.Controller) -> bool:
    """Whether an update is under way that may end no old pod before a new one is ready."""
    spec, status = controller.spec, controller.status
    if _count(spec.update_strategy.rolling_update.max_surge, 100):
        return status.updated_number_scheduled < status.current_number_scheduled
    rolling = spec.strategy.rolling_update
    keeps_old_pods = _count(rolling.max_surge, 100) and not _count(rolling.max_unavailable, controller.wanted)
    return bool(keeps_old_pods) and status.updated_replicas < status.replicas and not spec.paused


def waits_for_itself(
    controller: subjects.Controller, pods: Sequence[Pod], cluster: ClusterView
) -> list[Finding]:
    """`pods` are its own, the newest first."""
    live = [pod for pod in pods if workloads.is_live(pod)]
    if not live or not needs_extra_pod(controller):
        return []
    newest = live[0]
    has_new_pod = controller.status.updated_replicas or controller.status.updated_number_scheduled
    old = [p for p in live if p.spec.node_name and not (has_new_pod and _revision(p) == _revision(newest))]
    held = sum((pod.spec.requests() for pod in old), Counter[str]())
    workload = controller.metadata.name
    if not newest.spec.node_name and _would_free_gpus(newest, old, cluster):
        return [finding(UPDATE_WAITS_FOR_ITSELF, workload=workload, what="a GPU")]
    admission = cluster.admission(controller.metadata.namespace)
    given_back = admission.charged(Counter({name: -count for name, count in held.items()}))
    template = edits.with_defaults(controller.pod_spec, cluster.limit_ranges), controller.pod_metadata
    if admission.refusals(*template) and not given_back.refusals(*template):
        is_alone = len(live) <= controller.wanted_now  # a new pod that is starting will end an old one
        return [finding(UPDATE_WAITS_FOR_ITSELF, workload=workload, what="the quota")] if is_alone else []
    return []


def _would_free_gpus(waiting: Pod, old: list[Pod], cluster: ClusterView) -> bool:
    held = requested_by_node(old)
    if cluster.requested is None:  # only the scheduler's word tells a tenant that GPUs are short
        names = gpu_requests(waiting.spec, cluster.names)
        is_short = any(f"Insufficient {name}" in (scheduler_message(waiting) or "") for name in names)
        return is_short and any(names.keys() <= counts.keys() for counts in held.values())
    remaining = {node: counts - held[node] for node, counts in cluster.requested.items()}
    return not _fits(waiting.spec, cluster) and _fits(waiting.spec, cluster._replace(requested=remaining))


def _fits(spec: PodSpec, cluster: ClusterView) -> bool:
    findings = placement.explain_placement(spec, cluster)
    return any(each.reason.code == placement.GPUS_ARE_FREE.code for each in findings)


def _revision(pod: Pod) -> list[str | None]:
    return [pod.metadata.labels.get(label) for label in _REVISION_LABELS]


def _count(amount: int | str, total: int) -> int:
    """A percentage is rounded down, as a Deployment's `maxUnavailable` is."""
    return amount if isinstance(amount, int) else int(amount.removesuffix("%")) * total // 100
