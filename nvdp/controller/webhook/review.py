"""This module answers one AdmissionReview from the cluster's state. It does no I/O."""

from base64 import b64encode
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec
from msgspec.structs import replace

from nvdp.controller.webhook import patches
from nvdp.controller.webhook.cluster_state import ClusterState
from nvdp.fleet.choice import pod_marks
from nvdp.fleet.choice.admission import Decision
from nvdp.fleet.choice.choice import Standing
from nvdp.kube.client.api import decode
from nvdp.kube.objects import Pod

_MOST_ACCOUNT_CHARACTERS = 2000
_CREATION = ("CREATE", "pods", "")
_DEBUGGING = ("UPDATE", "pods", "ephemeralcontainers")


class ReviewRequest(msgspec.Struct, rename="camel"):
    uid: str
    namespace: str = ""
    operation: str = ""
    sub_resource: str = ""
    dry_run: bool = False
    resource: dict[str, str] = {}
    object: msgspec.Raw = msgspec.Raw(b"null")
    old_object: msgspec.Raw = msgspec.Raw(b"null")

    @property
    def action(self) -> tuple[str, str, str]:
        return self.operation, self.resource.get("resource", ""), self.sub_resource


class _Review(msgspec.Struct):
    request: ReviewRequest


class Answer(NamedTuple):
    patch: Sequence[patches.Json] = ()
    refusal: str | None = None
    models: tuple[str, ...] = ()  # those that were chosen

    @property
    def outcome(self) -> str:
        return "refused" if self.refusal else "patched" if self.patch else "unchanged"


def read(body: bytes) -> tuple[ReviewRequest, Pod | None]:
    """Raises ValueError unless it is a review. The pod is None unless one is being created or debugged."""
    try:
        request = decode(body, _Review).request
        if request.action not in (_CREATION, _DEBUGGING):
            return request, None
        pod = decode(request.object, Pod)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None
    return request, replace(pod, metadata=replace(pod.metadata, namespace=request.namespace))


def answer(request: ReviewRequest, pod: Pod, state: ClusterState, own_namespace: str, now: float) -> Answer:
    is_closed = state.names.closes_quotas and request.namespace in state.closed_namespaces
    hides = is_closed and request.namespace != own_namespace  # the daemon needs every GPU
    if request.action == _DEBUGGING:
        pods = map(msgspec.json.decode, (request.object, request.old_object))
        return Answer(patches.patch_debug_containers(*pods) if hides else ())

    state.ledger.expire(now)
    siblings = state.siblings(pod.metadata, now)
    decision = state.admission(pod).decide(pod.spec, pod.metadata, siblings)
    if _is_over_quota(decision):  # perhaps only by pods that were expected, and were refused
        decision = state.admission(pod, counts_pods=False).decide(pod.spec, pod.metadata, siblings)
    if decision.refusal:
        return Answer(refusal=decision.refusal.message)

    models = {choice.best.name: choice.asked for choice in decision.choices if choice.best}
    annotations = {}
    if decision.notes:
        annotations[pod_marks.ACCOUNT] = "; ".join(decision.notes)[:_MOST_ACCOUNT_CHARACTERS]
    if models:
        given = pod_marks.Given(models=models, request=request.uid)
        annotations[pod_marks.GIVEN] = msgspec.json.encode(given).decode()
        if not (request.dry_run or _is_over_quota(decision)):
            state.ledger.expect(request.uid, replace(pod, spec=decision.spec), now)
    asked = (name for container in decision.spec.all_containers for name in container.requests())
    patch = patches.patch(
        msgspec.json.decode(request.object),
        pod.spec,
        decision.spec,
        annotations,
        gpu_names=set(filter(state.names.has_cards, asked)) if hides else None,
        defaulted=state.defaulted_names(request.namespace),
    )
    return Answer(patch, models=tuple(models))


def encode(request: ReviewRequest, answer: Answer) -> bytes:
    response: dict[str, Any] = {"uid": request.uid, "allowed": not answer.refusal}
    if answer.refusal:
        response["status"] = {"code": 403, "reason": "Forbidden", "message": answer.refusal}
    elif answer.patch:
        response |= {"patchType": "JSONPatch", "patch": b64encode(msgspec.json.encode(answer.patch)).decode()}
    return msgspec.json.encode(
        {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    )


def _is_over_quota(decision: Decision) -> bool:
    return any(choice.best and choice.best.standing is Standing.OVER_QUOTA for choice in decision.choices)
