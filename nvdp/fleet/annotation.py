"""This module reads the status that a daemon published on its Node, and decides whether to believe it.

The annotation is foreign text. It may be broken, come from a newer release, or have outlived its daemon.
"""

from typing import NamedTuple

from nvdp.fleet import published
from nvdp.fleet.objects import ApiNode
from nvdp.fleet.published import NodeStatus
from nvdp.support.reasons import NO_REASON, Reason, ReasonType

NO_STATUS = ReasonType(
    "NoStatus",
    "no status is published",
    "The node has GPUs but no status annotation. Check that nvdp runs there, with the chart value "
    "`status.enabled`.",
)
UNREADABLE_STATUS = ReasonType(
    "UnreadableStatus",
    "its status annotation cannot be read: {problem}",
    "If the node runs a newer nvdp, upgrade this command. Otherwise something else changed the annotation: "
    "restart nvdp's pod on that node.",
)
STATUS_OF_UNREADY_NODE = ReasonType(
    "StatusOfUnreadyNode",
    "the node is not ready, so its status may be old",
    "Bring the node back. Its daemon cannot publish while the node is cut off.",
)


class Publication(NamedTuple):
    status: NodeStatus | None = None  # a stale one too
    problem: Reason = NO_REASON

    @property
    def current(self) -> NodeStatus | None:
        return None if self.problem else self.status


def read(node: ApiNode) -> Publication:
    text = node.metadata.annotations.get(published.ANNOTATION)
    if text is None:
        return Publication(problem=NO_STATUS())
    try:
        status = published.decode(text)
    except ValueError as error:
        return Publication(problem=UNREADABLE_STATUS(problem=str(error)))
    if node.is_down:
        return Publication(status, STATUS_OF_UNREADY_NODE())
    # Until the kubelet has listed any of the names, it has said nothing against the status.
    allocatable = (
        node.status.allocatable if node.status.allocatable.keys() & status.resources.keys() else None
    )
    staleness = published.staleness(status, node.status.node_info.boot_id, allocatable)
    return Publication(status, staleness or NO_REASON)
