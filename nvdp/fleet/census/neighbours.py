"""This module warns of GPU names that Karpenter or the GPU Operator would overlook.

Both know the stock plugin's names alone, and say nothing of others. Each labels the nodes that it manages, so
finding them needs no further right.
"""

from collections.abc import Collection, Iterable

from nvdp.config.name_table import STOCK_NAME
from nvdp.kube.objects import ApiNode
from nvdp.support.reasons import Reason, ReasonType

KARPENTER_LACKS_NAME = ReasonType(
    "KarpenterLacksName",
    "Karpenter adds no node for a pod that asks for {names}, unless a NodeOverlay declares that name; "
    "see docs/migration.md#karpenter",
    "Karpenter fits a pod only to the resources that it knows its instance types to have. nvdp does not read "
    "NodeOverlays, so this warning stays once you have them.",
)
DRIVER_UPGRADE_SKIPS_NAME = ReasonType(
    "DriverUpgradeSkipsName",
    "the GPU Operator's driver upgrade would not evict the pods that hold {name}, and they would stall it; "
    'start the name with "nvidia.com/gpu" or "nvidia.com/mig-"',
    "The Operator knows a GPU pod by those two prefixes, and its validator looks for them too. Rename the "
    "resource, or use an alias, which keeps its base in every pod.",
)

_KARPENTER_LABEL = "karpenter.sh/nodepool"
_OPERATOR_LABELS = "nvidia.com/gpu.deploy."
_EVICTED_PREFIXES = (STOCK_NAME, "nvidia.com/mig-")


def is_karpenters(node: ApiNode) -> bool:
    return _KARPENTER_LABEL in node.metadata.labels


def karpenter_warnings(names: Collection[str], karpenter_nodes: Collection[str]) -> list[Reason]:
    """`names` are those that pods will ask for. Any node of Karpenter's counts: a GPU pool may be empty."""
    unknown = sorted(set(names) - {STOCK_NAME})
    return [KARPENTER_LACKS_NAME(names=unknown)] if unknown and karpenter_nodes else []


def driver_upgrade_warnings(names: Iterable[str], node: ApiNode) -> list[Reason]:
    """`names` are the real names of the node's GPUs and slices."""
    labels = node.metadata.labels
    has_operator = any(key.startswith(_OPERATOR_LABELS) for key in labels)
    if not has_operator or labels.get(f"{_OPERATOR_LABELS}driver") == "pre-installed":
        return []
    return [DRIVER_UPGRADE_SKIPS_NAME(name=name) for name in names if not name.startswith(_EVICTED_PREFIXES)]
