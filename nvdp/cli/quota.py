"""`nvdp quota` writes a namespace's GPU limits as a manifest, or with --check audits the quotas in place.

It changes nothing in the cluster: the manifest goes to standard output, for `kubectl apply` or for Git.
"""

import json
from collections.abc import Callable, Collection, Iterator
from contextlib import AbstractContextManager, suppress
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

import click
import yaml

from nvdp.cli import cluster_access, nodes, options
from nvdp.cli.cluster_access import counted
from nvdp.cli.preview import settled_plan
from nvdp.cli.tables import table
from nvdp.config.name_table import STOCK_NAME, NameTable
from nvdp.fleet import quota
from nvdp.fleet.documents import AuditDocument, WarningDetail
from nvdp.planning.steps.partitioning import PROFILES_ASSUMED
from nvdp.support.errors import InputError, NvdpError, quoted

if TYPE_CHECKING:
    from nvdp.cluster.census import Census

_Connect = Callable[[], AbstractContextManager["Census"]]


class _Offered(NamedTuple):
    """The names that a quota must list, from the cluster or from a config's plan."""

    names: Collection[str]
    base_of: Callable[[str], str | None]
    closes_quotas: bool = False


@options.command(
    "Print a namespace's GPU quota, with 0 for every other name on offer. The names come from the "
    "cluster, or with --node or --config-file from that config's plan. A count is written like a100=1."
)
@click.argument("counts", nargs=-1, metavar="[NAME=COUNT ...]")
@options.flag("--namespace -n", "the namespace, if not the one that the context names", options.object_name)
@options.flag("--selector -l", "every namespace that has these labels")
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
    options.one_of(*quota.FORMATS),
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
    wanted = quota.parse(counts)
    is_offline = bool(node_names or config.file)
    aliases = given.text.split(",") if (given := config.overrides.get("aliases")) else []
    if namespace and selector:
        raise InputError("--namespace and --selector both choose the namespaces; give one")
    if check:
        if wanted or is_offline:
            raise InputError(
                "--check reads the cluster's own quotas; leave out counts, --node and --config-file"
            )
        with cluster_access.census(kubeconfig, context, resource, aliases) as census:
            document = _audit(census, None if all_namespaces else namespace, selector)
        _report_audit(document, output)
        return
    if all_namespaces:
        raise InputError(
            "-A works with --check; to write a quota for several namespaces, choose them with -l"
        )

    connect = partial(cluster_access.census, kubeconfig, context, [*resource, *wanted], aliases)
    namespaces = [namespace] if namespace else _namespaces_without_flag(connect, selector)
    offered = _planned(config, node_names) if is_offline else _in_cluster(connect)
    limits = quota.limits(wanted, offered.names, offered.base_of, force=force)
    cluster_access.warn_of(quota.caveats(limits, format_name, closes_quotas=offered.closes_quotas))
    _print_manifests(quota.manifests(format_name, namespaces, name, limits), output)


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


def _planned(config: options.ConfigOptions, node_names: tuple[str, ...]) -> _Offered:
    settings = config.settings()
    bases: dict[str, str | None] = {STOCK_NAME: None}  # other nodes, or other plugins, may still offer it
    for node_name in node_names or [None]:
        plan = settled_plan(settings, *nodes.read_node(node_name, settings.flags))
        nodes.tell(notice for notice in plan.notices if notice.text.code == PROFILES_ASSUMED.code)
        bases |= {name: resource.base for name, resource in plan.resources.items()}
    # With --force, a count may name an alias that only other hardware would offer.
    declared = NameTable.of([settings])
    return _Offered(bases.keys(), lambda name: bases[name] if name in bases else declared.base_of(name))


def _in_cluster(connect: _Connect) -> _Offered:
    with connect() as census:
        census.nodes()
    names = census.names
    cluster_access.warn_of(names.doubts() + names.unrecognised())
    return _Offered(names.on_nodes(), names.base_of, names.closes_quotas)


def _print_manifests(manifests: list[quota.Manifest], output: str | None) -> None:
    if output == "json":
        listed = {"apiVersion": "v1", "kind": "List", "items": manifests}
        print(json.dumps(manifests[0] if len(manifests) == 1 else listed, indent=2))
    else:
        print(yaml.safe_dump_all(manifests, sort_keys=False, width=10_000), end="")


def _audit(census: "Census", namespace: str | None, selector: str | None) -> AuditDocument:
    """A namespace that is asked for by name or by label is checked even if it has no quota at all."""
    census.nodes()
    quotas = census.quotas(namespace)
    if selector:
        namespaces = _selected(census, selector)
        quotas = quotas.within(namespaces)
    else:
        namespaces = [namespace] if namespace else quotas.limited_namespaces()
    names = census.names
    warnings = names.doubts() + names.unrecognised() + quotas.ineffective_keys()
    if census.has_seen_policies:
        warnings += quotas.unenforced()
    return AuditDocument(
        checked=namespaces,
        names=names.on_nodes(),
        open=quotas.open_namespaces(namespaces),
        warning_details=[WarningDetail(**warning.as_dict()) for warning in warnings],
    )


def _report_audit(document: AuditDocument, output: str | None) -> None:
    cluster_access.warn_of(warning.message for warning in document.warning_details)
    cluster_access.show(document, output or "table", _audit_sections)
    if document.open:
        raise InputError(
            f"a GPU name is open in {counted(len(document.open), 'namespace')}; write each quota with "
            "`nvdp quota -n NAMESPACE NAME=COUNT ...`, and keep it closed with admission.closedQuotas.enabled"
        )


def _audit_sections(document: AuditDocument) -> Iterator[str]:
    if document.open:
        rows = ((entry.namespace, ", ".join(entry.quotas), ", ".join(entry.names)) for entry in document.open)
        yield table("NAMESPACE QUOTAS OPEN", rows)
    else:
        names = counted(len(document.names), "GPU name")
        yield f"Checked {names} in {counted(len(document.checked), 'namespace')}: none is open."
