"""`nvdp quota` writes a namespace's GPU limits as a manifest, or with --check audits the quotas in place.

It changes nothing in the cluster: the manifest goes to standard output, for `kubectl apply` or for Git.
"""

import json
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING

import click
import yaml

from nvdp.cli import cluster_access, nodes, options
from nvdp.cli.preview import settled_plan
from nvdp.cli.render import audit_table
from nvdp.cli.render.words import counted, some_of
from nvdp.config.name_table import STOCK_NAME, NameTable
from nvdp.fleet.census import neighbours, node_gpus, partial_aliases, workloads
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.choice.admission import Admission, default_model
from nvdp.fleet.choice.supply import Supply
from nvdp.fleet.documents import WarningDetail
from nvdp.fleet.quota import audit, effects, manifests
from nvdp.fleet.quota.document import AuditDocument
from nvdp.fleet.quota.effects import WORKLOADS_UNSEEN
from nvdp.fleet.quota.limits import Limits, OnOffer, caveats, complete, parse
from nvdp.kube.objects import ApiNode, ResourceQuota
from nvdp.planning.steps.partitioning import PROFILES_ASSUMED
from nvdp.support.errors import InputError, NvdpError, quoted
from nvdp.support.reasons import Reason

if TYPE_CHECKING:
    from nvdp.cli.census import Census

_Connect = Callable[[], AbstractContextManager["Census"]]


@options.command(
    "Print a namespace's GPU quota, with 0 for every other name on offer. The names come from the "
    "cluster, or with --node or --config-file from that config's plan. A count is written like gpu-a100=1."
)
@click.argument("counts", nargs=-1, metavar="[NAME=COUNT ...]")
@options.flag("--namespace -n", "the namespace, if not the one that the context names", options.object_name)
@options.flag("--selector -l", "every namespace that has these labels")
@options.switch(
    "--assign", "give a pod that names no model one of these names, a free one first, in this order"
)
@options.switch("--check", "list the namespaces whose quotas leave a GPU name open; exit 2 if any does")
@options.switch(
    "--all-namespaces -A",
    "with --check, every namespace that has a quota, as without -n",
    variables="NVDP_ALL_NAMESPACES",
)
@options.flag("--name", "the quota's or queue's own name", options.object_name, "gpus")
@options.flag(
    "--format",
    "resourcequota, kueue or yunikorn",
    options.one_of(*manifests.FORMATS),
    "resourcequota",
    parameter="format_name",
)
@options.switch("--force", "accept a name that nothing offers")
@options.flag(
    "--output -o", "yaml or json; --check prints a table without it", options.one_of("yaml", "json")
)
@options.flag("--node", f"{nodes.NODE_HELP}; may be repeated", options.words, (), parameter="node_names")
@options.cluster
@options.config
def command(
    counts: tuple[str, ...],
    namespace: str | None,
    selector: str | None,
    assign: bool,
    check: bool,
    all_namespaces: bool,
    name: str,
    format_name: str,
    force: bool,
    output: str | None,
    node_names: tuple[str, ...],
    kubeconfig: str | None,
    context: str | None,
    resource: tuple[str, ...],
    config: options.ConfigOptions,
) -> None:
    wanted = parse(counts)
    is_offline = bool(node_names or config.file)
    aliases = given.text.split(",") if (given := config.overrides.get("aliases")) else []
    if namespace and selector:
        raise InputError("--namespace and --selector both choose the namespaces; give one")
    if check:
        if wanted or assign or is_offline:
            raise InputError(
                "--check reads the cluster's own quotas; leave out counts, --assign, --node and --config-file"
            )
        with cluster_access.census(kubeconfig, context, resource, aliases) as census:
            document = _audit(census, None if all_namespaces else namespace, selector)
        _report_audit(document, output)
        return
    if all_namespaces:
        raise InputError(
            "-A works with --check; to write a quota for several namespaces, choose them with -l"
        )
    if assign and format_name != "resourcequota":
        raise InputError(f"only a ResourceQuota can assign models; apply one beside the {format_name} output")

    connect = partial(cluster_access.census, kubeconfig, context, [*resource, *wanted], aliases)
    namespaces = [namespace] if namespace else _namespaces_without_flag(connect, selector)
    targets = [manifests.Target(each) for each in namespaces]
    if is_offline:
        limits = complete(wanted, _planned(config, node_names), force=force, assign=assign)
        cluster_access.warn_of(caveats(limits, format_name, ResourceNames()))
    else:
        with connect() as census:
            gpu_nodes = [node for node in census.nodes() if node_gpus.has_gpus(node, census.names)]
            names = census.names
            cluster_access.warn_of(names.doubts() + names.unrecognised())
            limits = complete(wanted, _on_offer(names, gpu_nodes), force=force, assign=assign)
            cluster_access.warn_of(caveats(limits, format_name, names))
            cluster_access.warn_of(audit.overlaps(limits.counts, gpu_nodes, names))
            cluster_access.warn_of(neighbours.karpenter_warnings(limits.assigned, census.karpenter_nodes))
            if format_name == "resourcequota":
                supply = Supply(gpu_nodes)  # without pods: which cards are free will have changed by then
                for target in targets:
                    cluster_access.warn_of(
                        _refused(census, manifests.as_applied(target, name, limits), supply)
                    )
                cluster_access.warn_of(WORKLOADS_UNSEEN(lack=lack) for lack in census.hidden[:1])
    if format_name == "yunikorn":
        targets = _with_live_namespaces(connect, namespaces, limits)
    _print_manifests(manifests.write(format_name, targets, name, limits), output)


def _namespaces_without_flag(connect: _Connect, selector: str | None) -> list[str]:
    """A context that names no namespace does not mean `default` here: nobody limits that one unasked."""
    if selector:
        with connect() as census:
            return _selected(census, selector)
    with suppress(NvdpError), connect() as census:
        if census.api.namespace:
            return [census.api.namespace]
    raise InputError("--namespace is required; see `nvdp quota --help`")


def _selected(census: "Census", selector: str) -> list[str]:
    if selected := [namespace.metadata.name for namespace in census.namespaces(selector)]:
        return selected
    raise InputError(f"no namespace has the labels {quoted(selector)}; see `kubectl get ns --show-labels`")


def _on_offer(names: ResourceNames, gpu_nodes: list[ApiNode]) -> OnOffer:
    unoffered = {
        alias: f"on {some_of(node_names)}, {message}"
        for alias, by_message in partial_aliases.unoffered(gpu_nodes).items()
        for message, node_names in by_message.items()
    }
    return OnOffer(names.on_nodes(), names.base_of, unoffered)


def _planned(config: options.ConfigOptions, node_names: tuple[str, ...]) -> OnOffer:
    settings = config.settings()
    bases: dict[str, str | None] = {STOCK_NAME: None}  # other nodes, or other plugins, may still offer it
    unoffered = {}
    for node_name in node_names or [None]:
        plan = settled_plan(settings, *nodes.read_node(node_name, settings.flags))
        nodes.tell(notice for notice in plan.notices if notice.text.code == PROFILES_ASSUMED.code)
        bases |= {name: resource.base for name, resource in plan.resources.items()}
        for reason in plan.unoffered_aliases:
            unoffered[reason.facts["alias"]] = f"on {node_name or 'this node'}, {reason}"
    # With --force, a count may name an alias that only other hardware would offer.
    declared = NameTable.of([settings])
    return OnOffer(
        bases.keys(), lambda name: bases[name] if name in bases else declared.base_of(name), unoffered
    )


def _refused(census: "Census", quota: ResourceQuota, supply: Supply) -> Iterator[Reason]:
    from nvdp.kube.client.api import CONTROLLERS, PODS

    names, namespace = census.names, quota.metadata.namespace
    if not names.has_seen_policies:  # as after a plain install
        names.closes_quotas = names.adds_base = True
    admission = Admission(names, [quota], supply=supply, tolerates_stock=names.tolerates_stock)
    controllers = {}
    pods, limit_ranges = [], []
    for kind_name, kind in CONTROLLERS.items():
        with census.if_allowed():
            controllers[kind_name] = list(census.api.list(kind, namespace))
    with census.if_allowed():
        pods = [pod for pod in census.api.list(PODS, namespace) if pod.spec.requests()]
    with census.if_allowed():
        limit_ranges = census.limit_ranges(namespace)
    with census.if_allowed():
        admission = admission._replace(default_model=default_model(census.namespace(namespace), names))
    found = workloads.of_namespace(controllers, pods)
    claims = {claim for workload in found for claim in workload.pod.spec.claim_names}
    with census.if_allowed():
        admission = admission._replace(volumes=census.volumes(namespace, claims))
    return effects.refused(found, admission, limit_ranges)


def _with_live_namespaces(connect: _Connect, namespaces: list[str], limits: Limits) -> list[manifests.Target]:
    """YuniKorn's quota is on the Namespace, whose manifest must repeat what was applied to it before."""
    try:
        with connect() as census:
            return [manifests.Target(each, census.namespace(each)) for each in namespaces]
    except NvdpError as error:
        problem = str(error).partition(";")[0]
        cluster_access.warn_of(manifests.unread_namespace(each, problem, limits) for each in namespaces)
        return [manifests.Target(each) for each in namespaces]


def _print_manifests(items: list[manifests.Manifest], output: str | None) -> None:
    if output == "json":
        listed = {"apiVersion": "v1", "kind": "List", "items": items}
        print(json.dumps(items[0] if len(items) == 1 else listed, indent=2))
    else:
        print(yaml.safe_dump_all(items, sort_keys=False, width=10_000), end="")


def _audit(census: "Census", namespace: str | None, selector: str | None) -> AuditDocument:
    """A namespace that is asked for by name or by label is checked even if it has no quota at all."""
    gpu_nodes = census.nodes()
    quotas = census.quotas(namespace)
    if selector:
        namespaces = _selected(census, selector)
        quotas = quotas.within(namespaces)
    else:
        namespaces = [namespace] if namespace else audit.limited_namespaces(quotas)
    names = census.names
    warnings = names.doubts() + names.unrecognised() + audit.ineffective_keys(quotas)
    warnings += audit.unoffered_names(quotas)
    for each in quotas:
        for overlap in audit.overlaps(quotas.gpu_limits(each), gpu_nodes, names):
            warnings.append(Reason(f"the quota {each.metadata.path}: {overlap}", overlap.code, overlap.facts))
    if names.has_seen_policies:
        warnings += audit.unenforced(quotas)
    return AuditDocument(
        checked=namespaces,
        names=names.on_nodes(),
        open=audit.open_namespaces(quotas, namespaces),
        warning_details=[WarningDetail(**warning.as_dict()) for warning in warnings],
    )


def _report_audit(document: AuditDocument, output: str | None) -> None:
    cluster_access.warn_of(warning.message for warning in document.warning_details)
    cluster_access.show(document, output or "table", audit_table.sections)
    if document.open:
        raise InputError(
            f"a GPU name is open in {counted(len(document.open), 'namespace')}; write each quota with "
            "`nvdp quota -n NAMESPACE NAME=COUNT ...`, by alias with --assign"
        )
