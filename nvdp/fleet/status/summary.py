"""This module sums up the state of every GPU node, from the status that each daemon publishes.

On a large fleet nearly every node is fine, so the result lists what is not, and only counts the rest.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec import UNSET

from nvdp.fleet.census import node_gpus, partial_aliases
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.status.document import (
    FleetConfig,
    FleetDocument,
    FleetNode,
    FleetNodeResource,
    FleetResource,
    FleetSummary,
    NodeException,
)
from nvdp.kube import annotation
from nvdp.kube.objects import ApiNode, Pod
from nvdp.kube.published import ANNOTATION, HEALTHY_CONDITION, NodeStatus, PublishedWarning, WithheldDevice
from nvdp.model import State
from nvdp.support.reasons import Reason, ReasonType

# What needs attention, the most urgent first.
CATEGORIES = (
    "fault",
    "released",
    "waiting",
    "rejected-config",
    "unavailable",
    "cordoned",
    "stale",
    "no-status",
    "other-config",
    "other-version",
    "warning",
    "note",
)
_CATEGORY_BY_STATE: dict[str, str] = {
    State.UNHEALTHY: "fault",
    State.WAITING: "waiting",
    State.CORDONED: "cordoned",
}
_CATEGORY_BY_CODE = {"GpuUnreadable": "fault", "Ignored": None, annotation.NO_STATUS.code: "no-status"}

DRIVER_RELEASED = ReasonType(
    "DriverReleased",
    "nvdp has released the driver, and does not watch health meanwhile",
    "Someone has run `nvdp release`, as for a reset. nvdp opens the driver again when that time is up.",
)
FAULT_IN_CONDITION = ReasonType(
    "FaultInCondition",
    "{message}",
    "The Node's condition has a fault that its annotation lacks, as when the annotation cannot be written. "
    "`nvdp status --on NODE` has the whole picture.",
)
CONFIG_NOT_IN_FORCE = ReasonType(
    "ConfigNotInForce",
    "{problem}",
    "The node has rejected its config, and serves the last good one. Mend the config.",
)
OTHER_CONFIG = ReasonType(
    "OtherConfig",
    "serves the config {hash}, and most nodes with the same key serve {usual}",
    "A ConfigMap edit takes a minute or so to reach every node. If this lasts, read that pod's log.",
)
OTHER_VERSION = ReasonType(
    "OtherVersion",
    "runs nvdp {version}, and most nodes run {usual}",
    "A rollout is under way or stuck. See `kubectl rollout status` for the DaemonSet.",
)
STATUS_CUT_SHORT = ReasonType(
    "StatusCutShort",
    "{omitted} more entries did not fit in the annotation",
    "Run `nvdp status` in that node's pod for the whole list.",
)


class _Finding(NamedTuple):
    category: str
    node: str
    reason: Reason
    device: WithheldDevice | None = None

    def as_exception(self) -> NodeException:
        entry = NodeException(self.category, self.node, **self.reason.as_dict())
        if device := self.device:
            entry.gpu, entry.uuid, entry.resource = device.index, device.uuid, device.resource
            entry.waits_for, entry.pods = list(device.waits_for), list(device.pods)
        return entry


def describe(
    nodes: Iterable[ApiNode], names: ResourceNames, plugin_pods: Mapping[str, list[Pod]]
) -> FleetDocument:
    gpu_nodes = [
        node
        for node in sorted(nodes, key=lambda node: node.name)
        if node_gpus.has_gpus(node, names) or ANNOTATION in node.metadata.annotations
    ]
    publications = {node.name: annotation.read(node, plugin_pods.get(node.name, ())) for node in gpu_nodes}
    current = {name: status for name, publication in publications.items() if (status := publication.current)}

    findings = [
        _Finding(_CATEGORY_BY_CODE.get(publication.problem.code) or "stale", name, publication.problem)
        for name, publication in publications.items()
        if publication.problem
    ]
    for node in gpu_nodes:
        findings += _from_condition(node, publications[node.name])
    for name, status in current.items():
        findings += _reported(name, status)
    findings += _outliers(current)
    findings.sort(key=lambda finding: CATEGORIES.index(finding.category))
    problems = [finding for finding in findings if finding.category != "note"]

    configs = Counter((status.config.key, status.config.hash) for status in current.values())
    return FleetDocument(
        exceptions=[finding.as_exception() for finding in problems],
        notes=[finding.as_exception() for finding in findings[len(problems) :]],
        summary=FleetSummary(
            nodes=len(publications),
            reporting=len(current),
            with_exceptions=len({finding.node for finding in problems}),
            resources=_resource_totals(current.values()),
            configs=[FleetConfig(key, digest, count) for (key, digest), count in configs.most_common()],
            versions=dict(Counter(status.nvdp for status in current.values()).most_common()),
        ),
        nodes={name: _describe_node(publication) for name, publication in publications.items()},
    )


def _from_condition(node: ApiNode, publication: annotation.Publication) -> Iterator[_Finding]:
    """What the annotation lacks."""
    condition = node.condition(HEALTHY_CONDITION)
    status = publication.status
    # Such a condition is newer than the annotation, so it counts even where that is stale.
    if condition and condition.reason == "GpuFault" and not (status and status.faults()):
        yield _Finding("fault", node.name, FAULT_IN_CONDITION(message=condition.message))


def _reported(node: str, status: NodeStatus) -> Iterator[_Finding]:
    for device in dict.fromkeys((*status.withheld, *status.faults())):
        category = _CATEGORY_BY_CODE.get(device.code, _CATEGORY_BY_STATE.get(device.state, "unavailable"))
        if category:
            yield _Finding(category, node, Reason(device.message or device.state, device.code), device)
    if status.released:
        yield _Finding("released", node, DRIVER_RELEASED())
    for problem in status.config.problems:
        yield _Finding("rejected-config", node, CONFIG_NOT_IN_FORCE(problem=problem))
    for warning in status.warnings:
        category = "note" if _follows_from_two_models(warning) else "warning"
        yield _Finding(category, node, Reason(warning.message, warning.code))
    if status.omitted:
        yield _Finding("warning", node, STATUS_CUT_SHORT(omitted=status.omitted))


def _follows_from_two_models(warning: PublishedWarning) -> bool:
    """Such a node lacks these aliases while it has its cards. Only the words tell the causes apart."""
    causes = ("which does not carry it", "also fits only some")
    return bool(warning.alias) and any(cause in warning.message for cause in causes)


def _outliers(current: dict[str, NodeStatus]) -> Iterator[_Finding]:
    """Nodes under different keys are meant to differ, so a config is compared within its key."""
    versions = Counter(status.nvdp for status in current.values())
    hashes: dict[str | None, Counter[str]] = defaultdict(Counter)
    for status in current.values():
        hashes[status.config.key][status.config.hash] += 1
    for node, status in current.items():
        usual_hash = _most_common(hashes[status.config.key])
        if status.config.hash != usual_hash and not status.config.problems:
            yield _Finding("other-config", node, OTHER_CONFIG(hash=status.config.hash, usual=usual_hash))
        usual_version = _most_common(versions)
        if status.nvdp != usual_version:
            yield _Finding("other-version", node, OTHER_VERSION(version=status.nvdp, usual=usual_version))


def _most_common(counts: Counter[str]) -> str:
    return max(counts, key=counts.__getitem__)


def _resource_totals(statuses: Iterable[NodeStatus]) -> dict[str, FleetResource]:
    totals: dict[str, FleetResource] = defaultdict(FleetResource)
    for status in statuses:
        for name, resource in status.resources.items():
            totals[name].nodes += 1
            totals[name].capacity += resource.capacity
            taken = partial_aliases.taken(status, resource)
            totals[name].healthy += resource.healthy + taken
            totals[name].taken = (totals[name].taken or 0) + taken or UNSET
            if resource.base:
                totals[name].alias_of = resource.base
            if resource.carriers:
                totals[name].partial_nodes = (totals[name].partial_nodes or 0) + 1
    return dict(sorted(totals.items()))


def _describe_node(publication: annotation.Publication) -> FleetNode:
    status = publication.status
    if not status:
        return FleetNode(current=False, version=None, config=None, resources={})
    return FleetNode(
        current=publication.current is not None,
        version=status.nvdp,
        config=FleetConfig(status.config.key, status.config.hash),
        resources={
            name: FleetNodeResource(
                each.capacity, each.healthy + partial_aliases.taken(status, each), each.base
            )
            for name, each in status.resources.items()
        },
    )
