"""This module finds why a Deployment, a Job or another controller lacks pods with working GPUs."""

from collections.abc import Sequence
from itertools import islice

from nvdp.fleet.census import workloads
from nvdp.fleet.choice import admission, edits, groups, pod_marks
from nvdp.fleet.explain import containers, models, placed_pods, placement, subjects, updates
from nvdp.fleet.explain.findings import Finding, finding, listed
from nvdp.fleet.explain.pods import NO_GPU_REQUESTED, explain_pod
from nvdp.fleet.explain.pods import troubles as pod_troubles
from nvdp.fleet.explain.view import ClusterView, gpu_requests
from nvdp.kube.objects import Controller, Metadata, Pod, PodSpec
from nvdp.support.reasons import Reason, ReasonType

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
_WHY_NO_POD = {*admission.REFUSALS, models.CONTROLLER_NOT_ANSWERING.code}
_NO_METADATA = Metadata()
_KUEUE_QUEUE_LABEL = "kueue.x-k8s.io/queue-name"


def explain_controller(
    kind: str, controller: subjects.Controller, pods: Sequence[Pod], cluster: ClusterView
) -> list[Finding]:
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
        return suspension + _next_pod(kind, controller, pods, cluster)
    live = list(filter(workloads.is_live, pods))
    lacks_pods = len(live) < controller.wanted_now + updates.needs_extra_pod(controller)
    next_pod = _next_pod(kind, controller, pods, cluster) if lacks_pods else []
    if deadlock := updates.waits_for_itself(controller, pods, cluster):
        return deadlock + troubles
    if not any(each.reason.code in _WHY_NO_POD for each in next_pod):
        stuck = filter(None, map(conditions.get, [("ReplicaFailure", "True"), ("Progressing", "False")]))
        troubles += [finding(CONTROLLER_STUCK, reason=each.reason, message=each.message) for each in stuck]
        since = pods[0].metadata.creation_timestamp if pods else ""
        troubles += placed_pods.warnings(cluster.events_of(controller), since)
    if troubles:
        told = {each.reason.code for each in troubles} | {placement.GPUS_ARE_FREE.code}
        return troubles + [each for each in next_pod if each.reason.code not in told]
    if lacks_pods or not (nodes := {pod.spec.node_name for pod in live if pod.spec.node_name}):
        return next_pod
    if not gpu_requests(live[0].spec, cluster.names):
        return explain_pod(live[0], cluster)
    return [finding(placed_pods.GPUS_GRANTED, node=", ".join(listed(nodes)))]


def _troubles_of_pods(pods: Sequence[Pod], cluster: ClusterView) -> list[Finding]:
    """A pod that has been replaced, or is leaving, no longer says how its controller fares."""
    telling = (p for p in pods if workloads.is_live(p) or (p is pods[0] and p.status.phase == "Failed"))
    troubled = ((pod, findings) for pod in telling if (findings := pod_troubles(pod, cluster)))
    told: dict[Reason, Finding] = {}  # pods that wait alike are told of once
    for pod, findings in islice(troubled, _MOST_PODS):
        name = pod.metadata.name
        for reason, fix in findings:
            if reason.code != placed_pods.POD_ENDED.code:
                named = Reason(f"pod {name}: {reason}", reason.code, {**reason.facts, "pod": name})
                told.setdefault(named if pod.spec.node_name else reason, Finding(named, fix))
    return list(told.values())


def _next_pod(kind: str, controller: Controller, pods: Sequence[Pod], cluster: ClusterView) -> list[Finding]:
    metadata = workloads.next_pod(kind, controller).metadata
    siblings = groups.ALONE
    if groups.group_of(metadata) is not None:
        given = (pod_marks.given(pod.metadata).models for pod in pods if workloads.is_live(pod))
        siblings = groups.Siblings(controller.wanted, frozenset[str]().union(*given), is_group=True)
    since = pods[0].metadata.creation_timestamp if pods else ""
    failures = [each.message for each in controller.status.conditions if each.type == "ReplicaFailure"]
    failures += [
        e.message for e in cluster.events_of(controller) if e.reason == "FailedCreate" and e.time > since
    ]
    return explain_template(
        metadata.namespace, controller.pod_spec, cluster, metadata, siblings, failures[-1:]
    )


def explain_template(
    namespace: str,
    template: PodSpec,
    cluster: ClusterView,
    metadata: Metadata = _NO_METADATA,
    siblings: groups.Siblings = groups.ALONE,
    failures: Sequence[str] = (),
) -> list[Finding]:
    """What would keep a controller's next pod from its GPUs. A pod that a quota refuses never exists."""
    names, spec = cluster.names, edits.with_defaults(template, cluster.limit_ranges)
    if not gpu_requests(spec, names):
        return [finding(NO_GPU_REQUESTED)]
    rules = cluster.admission(namespace)
    decision = rules.decide(spec, metadata, siblings)
    refusals = rules.refusals(spec, metadata, siblings)
    findings = [Finding(reason, admission.REFUSALS[reason.code].advice) for reason in refusals]
    # With no model left, nothing says which nodes its pod would get.
    if not (refusals and any(len(choice.verdicts) > 1 or not choice.best for choice in decision.choices)):
        pod = decision.spec
        findings += models.additions(spec, pod, cluster, () if refusals else failures)
        findings += containers.unpaired_aliases(pod, names)
        findings += placement.explain_placement(pod, cluster)
        drops_variable = any(map(cluster.quotas.is_closed, rules.quotas))
        own = containers.overrides(pod, cluster.nodes or (), names)
        findings += [
            e for e in own if not (drops_variable and e.reason.code == containers.OWN_DEVICE_VARIABLE.code)
        ]
    return [*findings, *containers.to_be_defaulted(template, spec, names)]
