"""This module makes the request that evicts a pod, which the daemon and `nvdp drain` both send."""

from collections.abc import Mapping
from typing import Any

from nvdp.kube.objects import Pod
from nvdp.model import EMPTY

BUDGET_CAUSE = "DisruptionBudget"  # tells a budget's 429 from that of a busy server
POD_IS_GONE = ("NotFound", "Conflict")  # the latter: another pod has its name now
OWN_LABELS = {"nvdp.local/eviction": "true"}  # the chart's policy finds the daemon's evictions by this


def eviction_of(pod: Pod, labels: Mapping[str, str] = EMPTY) -> dict[str, Any]:
    """The UID keeps it from a later pod of the same name."""
    metadata = pod.metadata
    return {
        "apiVersion": "policy/v1",
        "kind": "Eviction",
        "metadata": {"name": metadata.name, "namespace": metadata.namespace, "labels": dict(labels)},
        "deleteOptions": {"preconditions": {"uid": metadata.uid}},
    }
