"""This module says what has become of a pod that has a node, from its status, its Events and that node.

Kubernetes keeps a pod Running and Ready on a dead GPU, and fails one for many causes under one reason. So a
pod is said to have its GPUs only when none of the three has anything against it.
"""

from collections.abc import Collection, Iterator, Sequence
from datetime import datetime, timedelta

from nvdp.fleet.explain.findings import Finding, finding
from nvdp.kube import annotation, published
from nvdp.kube.objects import ApiEvent, ApiNode, ManagedPod, Pod
from nvdp.kube.published import HEALTHY_CONDITION, NodeStatus, WithheldDevice
from nvdp.planning.matching import NO_CARD_FITS
from nvdp.planning.tokens import WRONG_CARD
from nvdp.support.reasons import Reason, ReasonType

GPUS_GRANTED = ReasonType(
    "GpusGranted",
    "it has its GPUs, on {node}",
    "Nothing that was read speaks against them.",
)
POD_ENDED = ReasonType(
    "PodEnded", "it has ended ({phase}), and holds no GPU any more", "Create the pod again to run it again."
)
POD_FAILED = ReasonType(
    "PodFailed", "it has failed: {cause}", "`kubectl logs` and `kubectl describe pod` have the details."
)
ADMISSION_FAILED = ReasonType(
    "AdmissionFailed",
    "the kubelet of {node} refused it: {message}",
    "The node had no healthy GPU for it: one was withdrawn after the scheduler chose the node, the pod named "
    "the node itself, or the plugin was down, as after a reboot. Such a pod never starts: delete it and "
    "create it again.",
)
SEVERAL_REPLICAS_REFUSED = ReasonType(
    "SeveralReplicasRefused",
    "the kubelet of {node} refused it, since a container asks for more than 1 of a shared GPU: {message}",
    "Ask for 1. The node has `failRequestsGreaterThanOne` on, because two replicas give no more of a GPU.",
)
FAILED_BY_REBOOT = ReasonType(
    "FailedByReboot",
    "it ran on {node} until a reboot or a restart of the kubelet, which then refused it: {message}",
    "A kubelet that starts admits each stopped pod anew, and does not wait for the plugin. No fence prevents "
    "that. Delete the pod and create it again, best under a controller. An operator prevents it by draining "
    "the node first, or by running nvdp as a systemd unit.",
)
TOPOLOGY_REFUSED = ReasonType(
    "TopologyRefused",
    "the kubelet of {node} refused it with {reason}: {message}",
    "The node's Topology Manager cannot give it GPUs, CPUs and memory on the same NUMA nodes, which the "
    "scheduler does not check. Ask for what one NUMA node has, or have the kubelet's policy loosened.",
)
POD_REJECTED = ReasonType(
    "PodRejected",
    "the kubelet of {node} refused it with {reason}: {message}",
    "Its GPUs are not the cause. Such a pod never starts: mend what the message names, and create it again.",
)
CONTAINER_WAITING = ReasonType(
    "ContainerWaiting",
    "it is placed on {node}, and has not started: {message}",
    "The scheduler found it GPUs. `kubectl describe pod` shows what the kubelet waits for.",
)
CONTAINER_DOWN = ReasonType(
    "ContainerDown",
    "its container {container} is not running: {cause}",
    "The pod keeps its GPUs meanwhile. See `kubectl logs --previous` and `kubectl describe pod`.",
)
POD_NOT_READY = ReasonType(
    "PodNotReady", "it is on {node}, and is not ready: {message}", "`kubectl describe pod` has the details."
)
POD_LEAVING = ReasonType(
    "PodLeaving",
    "it is being deleted{cause}",
    "It holds its GPUs until its containers have ended. Only a controller replaces it.",
)
POD_ON_FAULTY_GPU = ReasonType(
    "PodOnFaultyGpu",
    "on {node}, {message}",
    "Its work on that GPU has probably failed, though Kubernetes may call it Ready. Delete the pod, so that "
    "its replacement gets a healthy GPU. The chart's `recovery.evict` does that for pods with a controller.",
)
POD_MAY_BE_ON_FAULTY_GPU = ReasonType(
    "PodMayBeOnFaultyGpu",
    "{node} has a fault, and does not say whether this pod has that GPU: {message}",
    "Compare with `nvidia-smi -L` in the pod, or ask an operator to look at `nvdp status` for that node.",
)
GPU_HEALTH_UNKNOWN = ReasonType(
    "GpuHealthUnknown",
    "nothing vouches for its GPUs on {node}: {cause}",
    "A running container keeps its GPUs, but a fault would go unseen. See `nvdp status --cluster`.",
)
WARNING_EVENT = ReasonType(
    "WarningEvent", "{reason}: {message}", "This is one of its Events. `kubectl describe` lists them all."
)

_FAULT_EVENT = "GpuFault"
_REFUSAL_LAG = timedelta(seconds=20)
_MOST_NAMED_PODS = 10  # of one device, in a published status
# The kubelet's words when the plugin no longer lists the devices that the pod had.
_HAD_DEVICES = "previously allocated devices"
# nvdp's words and the stock plugin's.
_ONLY_ONE = ("failRequestsGreaterThanOne", "maximum request size for shared resources is 1")


def is_rejected(pod: Pod) -> bool:
    reason = pod.status.reason
    is_known = reason.startswith("OutOf") or reason.endswith("Error") or reason == "NodeAffinity"
    return pod.status.phase == "Failed" and (is_known or pod.status.message.startswith("Pod was rejected"))


def rejection(pod: Pod, gpu_names: Collection[str], events: Sequence[ApiEvent]) -> Finding:
    reason = pod.status.reason
    message = pod.status.message or reason
    node = pod.spec.node_name
    if reason == "TopologyAffinityError":
        return finding(TOPOLOGY_REFUSED, node=node, reason=reason, message=message)
    is_about_gpus = reason == "UnexpectedAdmissionError" or reason.removeprefix("OutOf") in gpu_names
    if not is_about_gpus:
        return finding(POD_REJECTED, node=node, reason=reason, message=message)
    if any(words in message for words in _ONLY_ONE):
        return finding(SEVERAL_REPLICAS_REFUSED, node=node, message=message)
    if "fits this pod" in message:
        return _quoting(NO_CARD_FITS, f"the kubelet of {node} refused it: {message}", node)
    if _HAD_DEVICES in message or _has_run(pod, events):
        return finding(FAILED_BY_REBOOT, node=node, message=message)
    return finding(ADMISSION_FAILED, node=node, message=message)


def _has_run(pod: Pod, events: Sequence[ApiEvent]) -> bool:
    """A refusal wipes all of the status but its start time, and Events are kept for an hour."""
    if any(event.reason == "Started" for event in events):
        return True
    if not (isinstance(pod, ManagedPod) and pod.status.start_time):
        return False
    writes = (entry.time for entry in pod.metadata.managed_fields if entry.manager == "kubelet")
    refused_on_arrival_by = datetime.fromisoformat(pod.status.start_time) + _REFUSAL_LAG
    return any(time and time > refused_on_arrival_by for time in writes)


def _quoting(reason_type: ReasonType, message: str, node: str | None) -> Finding:
    """One of the daemon's own reasons, which has come back as text in the pod's status."""
    return Finding(Reason(message, reason_type.code, {"node": node}), reason_type.advice)


def ending(pod: Pod, events: Sequence[ApiEvent]) -> list[Finding]:
    status = pod.status
    findings = _fault_events(pod, events)
    if status.phase == "Failed":
        disruption = status.condition("DisruptionTarget", "True")
        causes = [_words(status.reason, status.message), disruption.message if disruption else ""]
        causes += [
            f"the container {container.name} exited with {run.exit_code} ({run.reason or 'Error'})"
            for container in status.all_containers
            if (run := container.state.terminated) and run.exit_code
        ]
        cause = "; ".join(dict.fromkeys(filter(None, causes)))
        findings.append(finding(POD_FAILED, cause=cause or "its status does not say why"))
    return [*findings, finding(POD_ENDED, phase=status.phase)]


def troubles(pod: Pod, node: ApiNode | None, events: Sequence[ApiEvent]) -> list[Finding]:
    """Of a pod that has not ended. `node` is None if it is hidden or gone."""
    findings = _faults(pod, node, events)
    if pod.metadata.deletion_timestamp:
        disruption = pod.status.condition("DisruptionTarget", "True")
        findings.append(finding(POD_LEAVING, cause=f": {disruption.message}" if disruption else ""))
    findings += _containers(pod)
    # What came before the pod was last ready has been overcome.
    ready = pod.status.condition("Ready", "True")
    since = (ready and ready.last_transition_time) or ""
    told = " ".join(each.reason.message for each in findings)
    events = [event for event in events if event.reason not in (_FAULT_EVENT, "FailedScheduling")]
    return findings + warnings([event for event in events if event.message not in told], since)


def warnings(events: Sequence[ApiEvent], since: str) -> list[Finding]:
    """The last Warning of each reason, if it came after that time."""
    last = {event.reason: event for event in events if event.type == "Warning" and event.time > since}
    return [finding(WARNING_EVENT, reason=reason, message=event.message) for reason, event in last.items()]


def _words(*parts: str) -> str:
    return ": ".join(filter(None, parts))


def _containers(pod: Pod) -> list[Finding]:
    status, node = pod.status, pod.spec.node_name
    waits = [container.state.waiting for container in status.all_containers if container.state.waiting]
    if wrong := next((wait for wait in waits if "does not carry that alias" in wait.message), None):
        return [_quoting(WRONG_CARD, f"on {node}: {wrong.message}", node)]
    if status.phase == "Pending":
        # The containers behind a stuck one have only the reason PodInitializing.
        messages = (*(wait.message for wait in waits), *(wait.reason for wait in waits))
        message = next(filter(None, messages), "the kubelet has not said why")
        return [finding(CONTAINER_WAITING, node=node, message=message)]
    findings = []
    for container in status.all_containers:
        waiting, run = container.state.waiting, container.state.terminated or container.last_state.terminated
        has_failed = run and run.exit_code and not container.state.running
        causes = [_words(waiting.reason, waiting.message)] if waiting else []
        causes += [f"it exited with {run.exit_code} ({run.reason or 'Error'})"] if run and has_failed else []
        if causes:
            findings.append(finding(CONTAINER_DOWN, container=container.name, cause="; ".join(causes)))
    unready = status.condition("Ready", "False")
    if not findings and (unready or status.phase != "Running"):
        message = (
            _words(unready.reason, unready.message) if unready else _words(status.reason, status.message)
        )
        findings.append(finding(POD_NOT_READY, node=node, message=message or "its node does not answer"))
    return findings


def _fault_events(pod: Pod, events: Sequence[ApiEvent], since: str = "") -> list[Finding]:
    messages = {event.message for event in events if event.reason == _FAULT_EVENT and event.time >= since}
    return [finding(POD_ON_FAULTY_GPU, node=pod.spec.node_name, message=text) for text in sorted(messages)]


def _faults(pod: Pod, node: ApiNode | None, events: Sequence[ApiEvent]) -> list[Finding]:
    if node is None:
        return _fault_events(pod, events)
    publication = annotation.read(node)
    status = publication.current
    held = [device for device in status.withheld if pod.metadata.path in device.pods] if status else []
    if held:
        return [
            finding(POD_ON_FAULTY_GPU, node=node.name, message=f"it holds {line}")
            for line in published.summary(held)
        ]
    doubts = list(_doubts(pod, node, publication))
    # A fault that has gone still breaks a process that was running then.
    starts = [run.started_at or "" for each in pod.status.container_statuses if (run := each.state.running)]
    return _fault_events(pod, events, min(starts, default="") if status and not doubts else "") or doubts


def _doubts(pod: Pod, node: ApiNode, publication: annotation.Publication) -> Iterator[Finding]:
    status = publication.current
    condition = node.condition(HEALTHY_CONDITION)
    if publication.problem and (publication.problem.code != annotation.NO_STATUS.code or node.is_down):
        cause = "the node is not ready" if node.is_down else publication.problem
        yield finding(GPU_HEALTH_UNKNOWN, node=node.name, cause=cause)
    elif status and status.faults():
        if unclear := [device for device in status.faults() if _may_hold(pod, device, status)]:
            message = "; ".join(published.summary(unclear))
            yield finding(POD_MAY_BE_ON_FAULTY_GPU, node=node.name, message=message)
    elif condition and condition.reason == _FAULT_EVENT:
        yield finding(POD_MAY_BE_ON_FAULTY_GPU, node=node.name, message=condition.message)
    elif condition and condition.status != "True":
        yield finding(GPU_HEALTH_UNKNOWN, node=node.name, cause=condition.message)
    elif not status:
        for name in pod.spec.requests().keys() & node.status.capacity.keys():
            healthy, capacity = node.status.allocatable.get(name, 0), node.status.capacity[name]
            if healthy < capacity or not capacity:
                cause = f"{healthy} of its {capacity} {name} are allocatable, and no status is published"
                yield finding(GPU_HEALTH_UNKNOWN, node=node.name, cause=cause)
                return


def _may_hold(pod: Pod, device: WithheldDevice, status: NodeStatus) -> bool:
    """The status names the first holders of a withheld device, and none of a lost GPU."""
    if device.resource is None:
        return True
    names_all = len(device.pods) < _MOST_NAMED_PODS
    return device.resource in pod.spec.requests() and not (names_all and device in status.withheld)
