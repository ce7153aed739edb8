"""This module says what nvdp has left on a Node, and whether nvdp still runs there.

Helm does not own the Nodes, so an uninstall leaves the annotations, the conditions and the resource names.
"""

from typing import Any, NamedTuple

from nvdp.config.name_table import STOCK_NAME
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.kube import annotation
from nvdp.kube.objects import ApiNode, Pod
from nvdp.kube.published import CONFIG_CONDITION, HEALTHY_CONDITION

_ANNOTATION_PREFIX = "nvdp.local/"
# As each plugin's chart and static manifest name it.
_OWN_CONTAINER = "nvdp"


class Leftovers(NamedTuple):
    annotations: list[str]
    conditions: list[str]
    names: list[str]  # those at 0, which the kubelet never removes

    def listed(self) -> list[str]:
        return [*self.annotations, *self.conditions, *self.names]

    def removal(self) -> dict[str, Any]:
        """A strategic merge patch of the Node's status."""
        counts = dict.fromkeys(self.names)
        conditions = [{"type": kind, "$patch": "delete"} for kind in self.conditions]
        status = {"conditions": conditions, "capacity": counts, "allocatable": counts}
        return {
            "metadata": {"annotations": dict.fromkeys(self.annotations)},
            "status": {field: value for field, value in status.items() if value},
        }


def on(node: ApiNode, names: ResourceNames) -> Leftovers:
    own_conditions = (HEALTHY_CONDITION, CONFIG_CONDITION)
    return Leftovers(
        sorted(key for key in node.metadata.annotations if key.startswith(_ANNOTATION_PREFIX)),
        sorted(entry.type for entry in node.status.conditions if entry.type in own_conditions),
        [name for name in _unserved_names(node, names) if not node.status.capacity[name]],
    )


def still_counted(node: ApiNode, names: ResourceNames) -> list[str]:
    """The names that the kubelet would write back, as it does for five minutes after their plugin's end."""
    return [name for name in _unserved_names(node, names) if node.status.capacity[name]]


def is_plugin(pod: Pod) -> bool:
    return not pod.has_ended and (_has(pod, _OWN_CONTAINER) or _has(pod, annotation.STOCK_CONTAINER))


def runs_nvdp(node: ApiNode, plugin_pods: list[Pod]) -> bool:
    """A pod shows nvdp between two of its starts too, and a current status shows it outside a pod."""
    # A node that is down cannot confirm that a deleted pod has ended.
    pods = [pod for pod in plugin_pods if not (node.is_down and pod.metadata.deletion_timestamp)]
    if pods:
        # A rollback takes nvdp's rights before its pods end, so their last status may still look current.
        return any(_has(pod, _OWN_CONTAINER) for pod in pods)
    return annotation.read(node).current is not None


def _has(pod: Pod, container_name: str) -> bool:
    return any(container.name == container_name for container in pod.spec.containers)


def _unserved_names(node: ApiNode, names: ResourceNames) -> list[str]:
    """The stock name is never among them, since any plugin may be about to serve it."""
    return sorted(
        name
        for name in node.status.capacity
        if names.is_gpu(name) and name != STOCK_NAME and not node.status.allocatable.get(name)
    )
