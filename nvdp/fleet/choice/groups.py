"""This module says which pods work together, and so must get one model."""

from typing import NamedTuple

from nvdp.kube.objects import Metadata

# JobSet, LeaderWorkerSet, the coscheduling plugin, Kueue and Volcano. These reach across owners.
_GROUP_KEYS = (
    "jobset.sigs.k8s.io/jobset-name",
    "leaderworkerset.sigs.k8s.io/group-key",
    "scheduling.x-k8s.io/pod-group",
    "kueue.x-k8s.io/pod-group-name",
    "scheduling.k8s.io/group-name",
)
_SIZE_KEYS = ("leaderworkerset.sigs.k8s.io/size", "kueue.x-k8s.io/pod-group-total-count")
_GROUP_KINDS = ("Job", "RayCluster", "Pod")  # as endings. A Spark driver's pod owns its executors


class Siblings(NamedTuple):
    """What is known of a pod's group, or of the other pods of its owner."""

    size: int | None = 1  # how many pods run together; None if their owner does not say
    models: frozenset[str] = frozenset()  # those that the group's other pods have
    passed_over: frozenset[str] = frozenset()  # models with free cards on which the scheduler placed none
    is_group: bool = False  # so no second try can change its model


ALONE = Siblings()


def group_of(metadata: Metadata) -> str | None:
    """A key that the pods of one group share within their namespace, or None for a pod on its own."""
    marks = metadata.annotations | metadata.labels
    if key := next((key for key in _GROUP_KEYS if key in marks), None):
        return f"{key}={marks[key]}"
    owner = metadata.controller
    return owner.uid if owner and owner.kind.endswith(_GROUP_KINDS) else None


def stated_size(metadata: Metadata) -> int | None:
    texts = (metadata.annotations.get(key, "") for key in _SIZE_KEYS)
    return next((max(int(text), 1) for text in texts if text.isdecimal() and len(text) < 7), None)
