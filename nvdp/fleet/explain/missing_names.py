"""This module finds the nodes that would offer a name, but for a missing plugin or a MIG layout that waits.

Such a node lists nothing of the name, so the scheduler's counts alone make the name look misspelt.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress

from nvdp.config.name_table import STOCK_NAME
from nvdp.fleet.census import node_gpus
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.explain.findings import Finding, finding, listed
from nvdp.kube import annotation
from nvdp.kube.objects import ApiNode
from nvdp.kube.published import NodeStatus, WithheldDevice
from nvdp.model import Layout
from nvdp.planning.mig import geometry, placement
from nvdp.planning.steps import naming, partitioning
from nvdp.support.reasons import ReasonType

NO_PLUGIN_ON_NODE = ReasonType(
    "NoPluginOnNode",
    "no device plugin offers the GPUs of {nodes}: {cause}",
    "An operator must look at the plugin's pod there. If there is none, the DaemonSet's node selector or "
    "tolerations leave the node out.",
)
WAITS_FOR_LAYOUT = ReasonType(
    "WaitsForLayout",
    "{name} {may} come with the new MIG layout of {devices}: {message}",
    "A GPU is cut once its present holders let go, and some cards then need a reset. Wait, or end those.",
)
LAYOUT_NOT_MADE = ReasonType(
    "LayoutNotMade",
    "a MIG layout is missing on {nodes}: {message}",
    "An operator must mend the config or the node. `nvdp status --cluster` lists all such nodes.",
)

_PROFILE = re.compile(r"[1-8]g\.[0-9]+gb")
_LAYOUT_WAITS = {
    kind.code
    for kind in (
        partitioning.MIG_CHANGE_PENDING,
        partitioning.MIG_CHANGE_RUNNING,
        partitioning.RESET_REQUIRED,
        naming.NO_SLICES_YET,
    )
}
_LAYOUT_FAILURES = {partitioning.LAYOUT_REFUSED.code, partitioning.LAYOUT_FAILED.code}


def is_unserved(node: ApiNode, names: ResourceNames) -> bool:
    """Whether the node has GPUs, and no plugin is known to list any, healthy or not."""
    publication = annotation.read(node)
    if node.is_down or any(node.status.allocatable.get(name) for name in node_gpus.offered(node, names)):
        return False
    if status := publication.current:
        return not (status.resources or status.withheld)
    # The kubelet keeps a capacity for five minutes, and with no status that may as well be a fault.
    return bool(publication.status) or (
        node_gpus.has_gpus(node, names) and not node_gpus.offered(node, names)
    )


def has_offered(node: ApiNode, name: str) -> bool:
    status = annotation.read(node).status
    return name in node.status.capacity or (name in status.resources if status else name == STOCK_NAME)


def unserved(nodes: Iterable[ApiNode]) -> Iterator[Finding]:
    by_cause = defaultdict(list)
    for node in nodes:
        publication = annotation.read(node)
        status = publication.current
        warnings = "; ".join(warning.message for warning in status.warnings) if status else ""
        cause = publication.problem if publication.status else "none has registered with the kubelet"
        by_cause[cause or warnings or "nvdp runs there, and has found no GPU yet"].append(node.name)
    for cause, node_names in by_cause.items():
        yield finding(NO_PLUGIN_ON_NODE, nodes=listed(node_names), cause=cause)


def layouts(name: str, nodes: Iterable[ApiNode]) -> Iterator[Finding]:
    """The fact `may` is "will" where a waiting layout is known to have the name's profile."""
    profile = _PROFILE.search(name)
    waits = defaultdict(list)
    failures = defaultdict(list)
    for node in nodes:
        if not (status := annotation.read(node).current):
            continue
        for device in status.withheld:
            if device.code in _LAYOUT_WAITS and device.resource != name:
                coming = _coming_profiles(device, status)
                if not profile or coming is None or profile[0] in coming:
                    waits["will" if profile and coming else "may"].append((node.name, device))
        for warning in status.warnings if profile else ():
            if warning.code in _LAYOUT_FAILURES:
                failures[warning.message].append(node.name)
    for may, entries in waits.items():
        yield finding(
            WAITS_FOR_LAYOUT,
            name=name,
            may=may,
            devices=listed({f"GPU {device.index.partition(':')[0]} of {node}" for node, device in entries}),
            message="; ".join(listed({device.message for _, device in entries})),
            waits_for=sorted({pod for _, device in entries for pod in device.waits_for}),
        )
    for message in sorted(failures)[:1]:
        yield finding(LAYOUT_NOT_MADE, nodes=listed(set(failures[message])), message=message)


def _coming_profiles(device: WithheldDevice, status: NodeStatus) -> set[str] | None:
    """None where the status does not say. The layout is published only as words."""
    layout = re.search(r"the layout ([^:;,]*)", device.message)
    if not layout:
        return None
    count = re.match(r"([1-8]) equal slices", layout[1])
    if not count:
        return set(_PROFILE.findall(layout[1]))
    profiles = set()
    for kind in status.devices:
        memory_mib = kind.card_mib or kind.memory_mib or 0
        if kind.mig_capable and 1024 <= memory_mib < 10**9:
            with suppress(placement.DoesNotFit):
                usual = geometry.usual_profiles(kind.product, memory_mib)
                profiles |= {each.profile.name for each in placement.solve(Layout(int(count[1])), usual)}
    return profiles or None
