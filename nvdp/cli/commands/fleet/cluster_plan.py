"""`nvdp plan --cluster` shows what a config would do to a whole fleet, before nvdp is on it.

It only reads. With --strict its exit status tells a pipeline whether the config is safe to roll out.
"""

from typing import TYPE_CHECKING

from nvdp.cli import cluster_access, options
from nvdp.cli.render import cluster_plan_tables
from nvdp.cli.render.words import some_of
from nvdp.config import reader
from nvdp.fleet.preflight.document import PreflightDocument
from nvdp.fleet.preflight.impact import Candidate, Preflight
from nvdp.support.errors import InputError, quoted

if TYPE_CHECKING:
    from nvdp.cli.census import Census


def show(
    config: options.ConfigOptions,
    *,
    kubeconfig: str | None,
    context: str | None,
    resources: tuple[str, ...],
    selector: str | None,
    node_label: str,
    strict: bool,
    output: str,
) -> None:
    choices = config.choices()
    if len(choices.configs) == 1:  # a mistake in the only config is refused before any node is asked
        reader.read(choices, next(iter(choices.configs)), config.overrides)
    candidate = Candidate(choices, config.selection, config.overrides, node_label)
    with cluster_access.census(kubeconfig, context, resources) as census:
        document = _describe(census, candidate, selector)
    cluster_access.warn_of(
        f"{some_of(warning.nodes)}: {warning.message}" for warning in document.warning_details
    )
    cluster_access.show(document, output, cluster_plan_tables.sections)
    if strict and (breaks := cluster_plan_tables.breaks(document)):
        raise InputError(f"--strict: {'; '.join(breaks)}")


def _describe(census: "Census", candidate: Candidate, selector: str | None) -> PreflightDocument:
    from nvdp.kube.client.api import CONTROLLERS, NODES, PODS

    api = census.api
    nodes = census.nodes()
    targets = {node.name for node in (api.list(NODES, selector=selector) if selector else nodes)}
    if selector and not targets:
        raise InputError(f"no node has the labels {quoted(selector)}; see `kubectl get nodes --show-labels`")
    preflight = Preflight(candidate, nodes, census.names, targets)
    with census.if_allowed():
        for namespace in census.namespaces():
            preflight.add_namespace(namespace)
    with census.if_allowed():
        preflight.add_quotas(census.quotas())
    with census.if_allowed():
        preflight.add_limit_ranges(census.limit_ranges())
    for name, kind in CONTROLLERS.items():
        with census.if_allowed():
            for controller in api.list(kind):
                preflight.add_controller(name, controller)
    with census.if_allowed():
        for pod in api.list(PODS):
            preflight.add_pod(pod)
    return preflight.describe(census.hidden, census.karpenter_nodes)
