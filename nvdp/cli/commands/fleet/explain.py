"""`nvdp explain` tells a pod's owner why it has no working GPU, and what would change that.

A tenant may read little beyond the pod. So each other source is tried in turn, and the answer ends with
what could not be seen.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple

import click

from nvdp.cli import cluster_access, options
from nvdp.cli.render import explain_text
from nvdp.fleet.census import workloads
from nvdp.fleet.census.quotas import Quotas
from nvdp.fleet.choice import edits
from nvdp.fleet.choice.admission import default_model
from nvdp.fleet.choice.supply import Demand, Supply
from nvdp.fleet.explain import controllers, pods, subjects, updates, view
from nvdp.fleet.explain.document import ExplainDocument, ExplainedReason
from nvdp.kube.objects import CONTROLLER_GROUPS, Pod, PodSpec
from nvdp.support.errors import InputError, quoted

if TYPE_CHECKING:
    from nvdp.cli.census import Census

_SHORT_NAMES = {
    "po": "Pod",
    "deploy": "Deployment",
    "sts": "StatefulSet",
    "ds": "DaemonSet",
    "rs": "ReplicaSet",
    "rc": "ReplicationController",
    "cj": "CronJob",
}
_KINDS = _SHORT_NAMES | {
    f"{kind.lower()}{plural}{group}": kind
    for kind in ("Pod", *CONTROLLER_GROUPS)
    for plural in ("", "s")
    for group in ("", f".{CONTROLLER_GROUPS.get(kind)}")
}
_NAME = r"[a-z0-9](?:[-a-z0-9.]{0,251}[a-z0-9])?"


class _Target(NamedTuple):
    kind: str
    name: str
    namespace: str | None = None


@options.command(
    "Say why a pod has no working GPU, and what would change that. POD is a name, NAMESPACE/NAME, or a "
    "controller such as deployment/NAME, which also covers a pod that a quota keeps from being made."
)
@click.argument("pod")
@options.flag("--namespace -n", "the pod's namespace, if not the context's", options.object_name)
@options.output
@options.cluster
@cluster_access.aliases
def command(
    pod: str,
    namespace: str | None,
    output: str,
    kubeconfig: str | None,
    context: str | None,
    resource: tuple[str, ...],
    aliases: tuple[str, ...],
) -> None:
    target = _parse_target(pod)
    with cluster_access.census(kubeconfig, context, resource, aliases) as census:
        namespace = target.namespace or namespace or census.api.namespace or "default"
        document = _describe(census, target, namespace)
    cluster_access.show(document, output, explain_text.sections)


def _parse_target(text: str) -> _Target:
    parts = re.fullmatch(rf"(?:(?P<prefix>(?i:{_NAME}))/)?(?P<name>{_NAME})", text)
    if not parts:
        raise InputError(f"{quoted(text)} is not a pod's name; write NAME, NAMESPACE/NAME or deployment/NAME")
    prefix = (parts["prefix"] or "pod").lower()
    if prefix in _KINDS:
        return _Target(_KINDS[prefix], parts["name"])
    return _Target("Pod", parts["name"], namespace=prefix)


def _describe(census: "Census", target: _Target, namespace: str) -> ExplainDocument:
    from nvdp.kube.client.api import PODS, NotFound

    try:
        subject = _get(census, target.kind, namespace, target.name)
    except NotFound as error:
        fix = "give its namespace with -n"
        if target.kind == "Pod":
            fix += ". A pod that a quota refused was never made: name its controller, as in deployment/NAME"
        raise InputError(f"the namespace {namespace} has no {target.kind} {target.name}; {fix}") from error

    pod = subject if isinstance(subject, subjects.Pod) else None
    is_placed = bool(pod and pod.spec.node_name)
    kind, controller = target.kind, subject
    if pod and not is_placed and (updater := workloads.updater_of(pod)):
        with census.if_allowed(), suppress(NotFound):
            kind, controller = updater[0], _get(census, updater[0], namespace, updater[1])
    own_pods = []
    if isinstance(controller, subjects.Controller):
        with census.if_allowed():
            detailed = census.api.list(PODS._replace(decoded_as=subjects.Pod), namespace)
            own_pods = workloads.pods_of(kind, controller, detailed)

    spec = subject.spec if isinstance(subject, subjects.Pod) else subject.pod_spec
    cluster = _view(census, namespace, {each.metadata.uid for each in (subject, *own_pods)})
    if not is_placed:
        cluster = _with_admission(census, cluster, namespace, [spec, *(each.spec for each in own_pods)])
    if isinstance(subject, subjects.Controller):
        spec = edits.with_defaults(spec, cluster.limit_ranges)
        findings = controllers.explain_controller(kind, subject, own_pods, cluster)
    else:
        findings = pods.explain_pod(subject, cluster)
        if isinstance(controller, subjects.Controller):
            findings = updates.waits_for_itself(controller, own_pods, cluster) + findings
    return ExplainDocument(
        kind=target.kind,
        namespace=namespace,
        name=target.name,
        phase=pod.status.phase if pod else None,
        requests=view.gpu_requests(spec, census.names),
        reasons=[ExplainedReason(**finding.reason.as_dict(), fix=finding.fix) for finding in findings],
        scheduler_message=pods.scheduler_message(pod) if pod else None,
        not_seen=census.hidden,
    )


def _get(census: "Census", kind: str, namespace: str, name: str) -> subjects.Pod | subjects.Controller:
    from nvdp.kube.client.api import Kind

    if kind == "Pod":
        return census.api.get(Kind(kind, "pods", subjects.Pod), namespace, name)
    controllers = Kind(kind, f"{kind.lower()}s", subjects.Controller, CONTROLLER_GROUPS[kind])
    return census.api.get(controllers, namespace, name)


def _view(census: "Census", namespace: str, uids: set[str]) -> view.ClusterView:
    cluster = view.ClusterView(census.names, Quotas((), census.names))
    with census.if_allowed():
        cluster = cluster._replace(nodes=census.nodes())
    with census.if_allowed():
        return cluster._replace(events=census.events(namespace, uids))
    return cluster


def _with_admission(
    census: "Census", cluster: view.ClusterView, namespace: str, specs: list[PodSpec]
) -> view.ClusterView:
    """Adds all that decides a pod's model and node, which a pod that is placed has no need of."""
    from nvdp.kube.client.api import PODS

    names = census.names
    with census.if_allowed():
        cluster = cluster._replace(quotas=census.quotas(namespace))
    with census.if_allowed():
        cluster = cluster._replace(limit_ranges=census.limit_ranges(namespace))
    with census.if_allowed():
        cluster = cluster._replace(default_model=default_model(census.namespace(namespace), names))
    if names.assigns or names.adds_base:
        with census.if_allowed():
            cluster = cluster._replace(lacks_controller=not census.has_live_controller())
    if cluster.nodes is None:
        return cluster
    supply = Supply(cluster.nodes)
    with census.if_allowed():
        claims = {claim for spec in specs for claim in spec.claim_names}
        cluster = cluster._replace(volumes=census.volumes(namespace, claims))
    with census.if_allowed():
        cluster = cluster._replace(requested=view.requested_by_node(_taking(supply, census.api.list(PODS))))
    return cluster._replace(supply=supply)


def _taking(supply: Supply, pods: Iterable[Pod]) -> Iterator[Pod]:
    """So that a large cluster's pods are read once, and none is kept."""
    for pod in pods:
        if demand := Demand.of(pod):
            supply.take(demand)
        yield pod
