"""This module reads the status that a daemon published on its Node, and decides whether to believe it.

The annotation is foreign text. It may be broken, come from a newer release, or have outlived its daemon.
"""

from collections.abc import Iterable
from datetime import datetime
from typing import NamedTuple

from nvdp.kube import published
from nvdp.kube.objects import ApiNode, Pod
from nvdp.kube.published import CONFIG_CONDITION, HEALTHY_CONDITION, NodeStatus
from nvdp.support.reasons import Reason, ReasonType

# The pods of the stock chart and of the stock static manifest. nvdp's chart has the same labels.
PLUGIN_SELECTORS = ("app.kubernetes.io/name=nvidia-device-plugin", "name=nvidia-device-plugin-ds")
STOCK_CONTAINER = "nvidia-device-plugin-ctr"
_KUBELET_LAG_SECONDS = 20  # it writes its counts every 10 s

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
_AFTER_ROLLBACK = (
    "A rollback or an uninstall takes nvdp's rights before its pods end, so it cannot mark its status as "
    "stopped. Its cordons and faults no longer keep any GPU out of service. `nvdp cleanup` removes it."
)
STATUS_CONTRADICTED = ReasonType(
    "StatusContradicted",
    "the Node offers {allocatable} of {name}, and nvdp last listed {healthy} as healthy",
    "Another plugin serves the node, or nvdp cannot write its status. " + _AFTER_ROLLBACK,
)
STATUS_OF_REPLACED_PLUGIN = ReasonType(
    "StatusOfReplacedPlugin",
    "the stock plugin has taken nvdp's place on this node",
    _AFTER_ROLLBACK,
)


class Publication(NamedTuple):
    status: NodeStatus | None = None  # a stale one too
    problem: Reason | None = None

    @property
    def current(self) -> NodeStatus | None:
        return None if self.problem else self.status


def read(node: ApiNode, plugin_pods: Iterable[Pod] = ()) -> Publication:
    """Only the node's `plugin_pods` can show that the stock plugin serves the very counts that nvdp did."""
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
    written_at = _written_at(node)
    if not staleness and written_at:
        if _is_replaced(list(plugin_pods), written_at):
            staleness = STATUS_OF_REPLACED_PLUGIN()
        elif node.read_at - written_at.timestamp() > _KUBELET_LAG_SECONDS:
            staleness = _contradiction(status, node)
    return Publication(status, staleness)


def _written_at(node: ApiNode) -> datetime | None:
    """When nvdp last changed a condition, which it does whenever it withdraws a device."""
    conditions = filter(None, map(node.condition, (HEALTHY_CONDITION, CONFIG_CONDITION)))
    times = [each.last_heartbeat_time for each in conditions if each.last_heartbeat_time]
    return max(times, default=None)


def _is_replaced(plugin_pods: list[Pod], written_at: datetime) -> bool:
    """A stock pod that is older than nvdp's last write proves nothing: nvdp may run on the host beside it."""
    since = written_at.strftime("%Y-%m-%dT%H:%M:%SZ")
    live = [pod for pod in plugin_pods if not pod.has_ended and not pod.metadata.deletion_timestamp]
    return bool(live) and all(
        pod.metadata.creation_timestamp >= since
        and any(container.name == STOCK_CONTAINER for container in pod.spec.containers)
        for pod in live
    )


def _contradiction(status: NodeStatus, node: ApiNode) -> Reason | None:
    """A count that is merely lower proves nothing, since the fence and new faults lower counts first."""
    for name, resource in status.resources.items():
        allocatable = int(node.status.allocatable.get(name, 0))
        is_in_service = allocatable > resource.healthy and not resource.base
        is_unserved = resource.healthy and not allocatable and not resource.carriers
        is_forgotten = node.status.capacity.get(name) == 0
        if is_in_service or is_unserved or is_forgotten:
            return STATUS_CONTRADICTED(name=name, allocatable=allocatable, healthy=resource.healthy)
    return None
