"""`nvdp explain` tells a pod's owner why it has no working GPU, and what would change that.

A tenant may read little beyond the pod. So each other source is tried in turn, and the answer ends with
what could not be seen.
"""

import re
from typing import TYPE_CHECKING, NamedTuple

import click

from nvdp.cli import cluster_access, options
from nvdp.cli.render import explain_text
from nvdp.fleet.census import workloads
from nvdp.fleet.census.quotas import Quotas
from nvdp.fleet.choice.admission import default_model
from nvdp.fleet.explain import controllers, pods, view
from nvdp.fleet.explain.document import ExplainDocument, ExplainedReason
from nvdp.kube.objects import CONTROLLER_GROUPS, Controller, ManagedPod, Pod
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
    from nvdp.kube.client.api import CONTROLLERS, PODS, NotFound

    own = PODS._replace(decoded_as=ManagedPod)
    subject: Pod | Controller
    try:
        if target.kind == "Pod":
            subject = census.api.get(own, namespace, target.name)
        else:
            subject = census.api.get(CONTROLLERS[target.kind], namespace, target.name)
    except NotFound as error:
        fix = "give its namespace with -n"
        if target.kind == "Pod":
            fix += ". A pod that a quota refused was never made: name its controller, as in deployment/NAME"
        raise InputError(f"the namespace {namespace} has no {target.kind} {target.name}; {fix}") from error

    pod = subject if isinstance(subject, Pod) else None
    spec = subject.spec if isinstance(subject, Pod) else subject.pod_spec
    cluster = view.ClusterView(census.names, Quotas((), census.names))
    with census.if_allowed():
        cluster = cluster._replace(nodes=census.nodes())
    with census.if_allowed():
        cluster = cluster._replace(quotas=census.quotas(namespace))
    requests = view.gpu_requests(spec, census.names)
    if requests and cluster.nodes and not (pod and pod.spec.node_name):
        with census.if_allowed():
            cluster = cluster._replace(requested=view.requested_by_node(census.api.list(PODS)))
    own_pods = []
    if isinstance(subject, Controller):
        with census.if_allowed():
            own_pods = workloads.pods_of(target.kind, subject, census.api.list(own, namespace))
    with census.if_allowed():
        uids = {each.metadata.uid for each in (subject, *own_pods)}
        cluster = cluster._replace(events=census.events(namespace, uids))
    if isinstance(subject, Pod):
        findings = pods.explain_pod(subject, cluster)
    else:
        with census.if_allowed():
            cluster = cluster._replace(default_model=default_model(census.namespace(namespace), census.names))
        findings = controllers.explain_controller(subject, own_pods, cluster)
    return ExplainDocument(
        kind=target.kind,
        namespace=namespace,
        name=target.name,
        phase=pod.status.phase if pod else None,
        requests=requests,
        reasons=[ExplainedReason(**finding.reason.as_dict(), fix=finding.fix) for finding in findings],
        scheduler_message=pods.scheduler_message(pod) if pod else None,
        not_seen=census.hidden,
    )
