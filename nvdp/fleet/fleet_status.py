"""The state of every GPU node, from the status that each daemon publishes.

On a large fleet nearly every node is fine, so the result lists what is not, and only counts the rest.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from nvdp.fleet import annotation, node_gpus
from nvdp.fleet.objects import ApiNode
from nvdp.fleet.published import ANNOTATION, NodeStatus, WithheldDevice
from nvdp.fleet.resource_names import ResourceNames
from nvdp.model import State
from nvdp.support.reasons import Reason, ReasonType

Document = dict[str, Any]
# What needs attention, the most urgent first.
CATEGORIES = (
    "fault",
    "waiting",
    "rejected-config",
    "unavailable",
    "cordoned",
    "stale",
    "no-status",
    "other-config",
    "other-version",
    "warning",
)
_CATEGORY_BY_STATE: dict[str, str] = {
    State.UNHEALTHY: "fault",
    State.WAITING: "waiting",
    State.CORDONED: "cordoned",
}
_CATEGORY_BY_CODE = {"GpuUnreadable": "fault", "Ignored": None, annotation.NO_STATUS.code: "no-status"}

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

    def as_dict(self) -> Document:
        return {
            "category": self.category,
            "node": self.node,
            **self.reason.as_dict(),
            "gpu": self.device and self.device.index,
            "uuid": self.device and self.device.uuid,
            "resource": self.device and self.device.resource,
            "waitsFor": list(self.device.waits_for) if self.device else [],
        }


def describe(nodes: Iterable[ApiNode], names: ResourceNames) -> Document:
    publications = {
        node.name: annotation.read(node)
        for node in sorted(nodes, key=lambda node: node.name)
        if node_gpus.has_gpus(node, names) or ANNOTATION in node.metadata.annotations
    }
    current = {name: status for name, publication in publications.items() if (status := publication.current)}

    findings = [
        _Finding(_CATEGORY_BY_CODE.get(publication.problem.code) or "stale", name, publication.problem)
        for name, publication in publications.items()
        if publication.problem
    ]
    for name, status in current.items():
        findings += _reported(name, status)
    findings += _outliers(current)
    findings.sort(key=lambda finding: CATEGORIES.index(finding.category))

    configs = Counter((status.config.key, status.config.hash) for status in current.values())
    return {
        "exceptions": [finding.as_dict() for finding in findings],
        "summary": {
            "nodes": len(publications),
            "reporting": len(current),
            "withExceptions": len({finding.node for finding in findings}),
            "resources": _resource_totals(current.values()),
            "configs": [
                {"key": key, "hash": digest, "nodes": count} for (key, digest), count in configs.most_common()
            ],
            "versions": dict(Counter(status.nvdp for status in current.values()).most_common()),
        },
        "nodes": {name: _describe_node(publication) for name, publication in publications.items()},
    }


def _reported(node: str, status: NodeStatus) -> Iterator[_Finding]:
    for device in status.withheld:
        category = _CATEGORY_BY_CODE.get(device.code, _CATEGORY_BY_STATE.get(device.state, "unavailable"))
        if category:
            yield _Finding(category, node, Reason(device.message or device.state, device.code), device)
    for problem in status.config.problems:
        yield _Finding("rejected-config", node, CONFIG_NOT_IN_FORCE(problem=problem))
    for warning in status.warnings:
        yield _Finding("warning", node, Reason(warning.message, warning.code))
    if status.omitted:
        yield _Finding("warning", node, STATUS_CUT_SHORT(omitted=status.omitted))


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


def _resource_totals(statuses: Iterable[NodeStatus]) -> Document:
    totals: Document = defaultdict(lambda: {"nodes": 0, "capacity": 0, "healthy": 0})
    for status in statuses:
        for name, resource in status.resources.items():
            totals[name]["nodes"] += 1
            totals[name]["capacity"] += resource.capacity
            totals[name]["healthy"] += resource.healthy
            if resource.base:
                totals[name]["aliasOf"] = resource.base
    return dict(sorted(totals.items()))


def _describe_node(publication: annotation.Publication) -> Document:
    status = publication.status
    return {
        "current": publication.current is not None,
        "version": status and status.nvdp,
        "config": status and {"key": status.config.key, "hash": status.config.hash},
        "resources": {
            name: {"capacity": resource.capacity, "healthy": resource.healthy, "aliasOf": resource.base}
            for name, resource in (status.resources if status else {}).items()
        },
    }
