"""This module says which model nvdp's controller has given or would give a pod, by its own function."""

from collections.abc import Iterable, Iterator

from nvdp.fleet.choice import pod_marks
from nvdp.fleet.choice.choice import Standing, Verdict
from nvdp.fleet.explain.findings import Finding, finding
from nvdp.fleet.explain.view import ClusterView, gpu_requests
from nvdp.kube.objects import Pod, PodSpec
from nvdp.support.reasons import ReasonType

MODEL_GIVEN = ReasonType(
    "ModelGiven",
    "its next pod is given {names}, by its quota, its own list or its namespace's default model",
    "To choose, name an alias in its limits, or list models in the annotation `nvdp.local/models`.",
)
WAITS_FOR_MODEL = ReasonType(
    "WaitsForModel",
    "it was given {name}, and waits for that; {source} permits {others}",
    "A pod keeps its model. Once another is free, nvdp's controller replaces a Deployment's or StatefulSet's "
    "waiting pod. Delete any other pod and create it again, or its whole Job, to have the choice made anew.",
)
CONTROLLER_NOT_ANSWERING = ReasonType(
    "ControllerNotAnswering",
    "nvdp's controller is not answering, so {effect}",
    "An operator must look at the controller's pods, and at whether the API server can reach them. "
    "Meanwhile, a pod that names an alias and its base itself is admitted.",
)


def awaited(pod: Pod, cluster: ClusterView) -> Iterator[Finding]:
    """Of a pod that has no node yet."""
    given = pod_marks.given(pod.metadata).models
    choices = cluster.admission(pod.metadata.namespace).reconsider(pod).choices if given else ()
    for name, asked in given.items():
        choice = next((each for each in choices if each.asked == asked), None)
        others = [each for each in choice.verdicts if each.name != name] if choice else []
        yield finding(
            WAITS_FOR_MODEL,
            name=name,
            source=f"its annotation {pod_marks.MODELS}" if choice and not choice.quota else "its quota",
            others=[_state(each, cluster) for each in others] or "no other model",
        )
    if given and cluster.lacks_controller:
        yield finding(CONTROLLER_NOT_ANSWERING, effect="the pod gets no other model")


def _state(verdict: Verdict, cluster: ClusterView) -> str:
    if verdict.why_not:
        return f"{verdict.name} (but {verdict.why_not})"
    is_free = verdict.standing is Standing.FREE and cluster.requested is not None
    return f"{verdict.name} (free now)" if is_free else verdict.name


def additions(
    asked: PodSpec, completed: PodSpec, cluster: ClusterView, failures: Iterable[str]
) -> list[Finding]:
    """`failures` are the API server's words on the pods that it has lately refused from this template."""
    before, after = gpu_requests(asked, cluster.names), gpu_requests(completed, cluster.names)
    if before == after:
        return []
    # A quota or a policy has met the pod as its template wrote it. That shows also to a tenant.
    was_unaided = any(
        f"requests.{name}=0" in text.partition("limited: ")[2] or ("denied request" in text and name in text)
        for text in failures
        for name in before
    )
    if cluster.lacks_controller or was_unaided:
        added = " and ".join(sorted(after.keys() - before.keys()))
        return [finding(CONTROLLER_NOT_ANSWERING, effect=f"its pods are not given {added}")]
    given = after.keys() - before.keys() - set(map(cluster.names.base_of, before))
    return [finding(MODEL_GIVEN, names=sorted(given))] if given else []
