"""This module picks what recovery needs of a Node and of a pod, since a large fleet must fit in memory."""

from collections.abc import Mapping
from datetime import datetime
from sys import intern
from typing import NamedTuple

from msgspec.structs import astuple

from nvdp.kube import annotation
from nvdp.kube.objects import ApiNode, Metadata, Pod
from nvdp.kube.published import BrokenCard
from nvdp.kube.removal import has_lower_counts, is_static
from nvdp.model import EMPTY

EVICT_ANNOTATION = "nvdp.local/evict"


class NodeFacts(NamedTuple):
    cards: int = 0
    names: tuple[str, ...] = ()  # the resources that nvdp serves there
    broken: tuple[BrokenCard, ...] = ()  # also those of a daemon that has stopped since, for the brake
    faults: Mapping[str, str] = EMPTY  # in words, by the UID of each pod that one hits
    excesses: Mapping[str, str] = EMPTY  # likewise, of the pods that are over their share
    overcounted: frozenset[str] = frozenset()  # the names of which the Node still offers too many

    @property
    def is_troubled(self) -> bool:
        return bool(self.broken or self.excesses)


class Workload(NamedTuple):
    """By name, since some controllers answer a failure by making the pod's owner anew."""

    namespace: str
    group: str
    kind: str
    name: str


class PodFacts(NamedTuple):
    """A pod that is bound, asks for an extended resource, and is neither over nor going."""

    path: str
    uid: str
    node: str
    names: tuple[str, ...]  # the resources that it asks for
    workload: Workload | None
    why_spared: str | None  # completes "because ..."
    created_at: float  # in Unix time
    started_at: float

    @property
    def metadata(self) -> Metadata:
        namespace, _, name = self.path.partition("/")
        return Metadata(name=name, namespace=namespace, uid=self.uid)


def node_facts(node: ApiNode) -> NodeFacts:
    """Only a daemon that still runs can name a pod, since only that would say when the cause has ended."""
    publication = annotation.read(node)
    status = publication.status
    if status is None:
        return NodeFacts()
    broken = status.broken if status.is_of_boot(node.status.node_info.boot_id) else ()
    facts = NodeFacts(max(sum(status.models.values()), len(broken)), tuple(status.resources), broken)
    if publication.problem or not (broken or status.over_share):
        return facts
    messages = {card.index: card.message for card in broken}
    healthy = {name: resource.healthy for name, resource in status.resources.items()}
    return facts._replace(
        faults={uid: messages[index] for uid, index in status.on_broken.items() if index in messages},
        excesses={
            uid: f"container {container} uses more than its share of GPU {index}, which is {mib} MiB"
            for uid, container, index, mib in map(astuple, status.over_share)
        },
        overcounted=frozenset(
            name for name in healthy if not has_lower_counts(node.status.allocatable, healthy, [name])
        ),
    )


def pod_facts(path: str, pod: Pod) -> PodFacts | None:
    metadata, node = pod.metadata, pod.spec.node_name
    if not node or pod.has_ended or metadata.deletion_timestamp or not (names := pod.spec.requests()):
        return None
    owner = metadata.controller
    parts = (metadata.namespace, owner.group, owner.kind, owner.name) if owner else ()
    return PodFacts(
        path=path,
        uid=metadata.uid,
        node=intern(node),
        names=tuple(map(intern, names)),
        workload=Workload(*map(intern, parts)) if parts else None,
        why_spared=_why_spared(pod),
        created_at=_unix_time(metadata.creation_timestamp),
        started_at=_unix_time(pod.status.start_time or metadata.creation_timestamp),
    )


def _why_spared(pod: Pod) -> str | None:
    if pod.metadata.annotations.get(EVICT_ANNOTATION, "").strip().lower() == "false":
        return f'it has the annotation {EVICT_ANNOTATION}: "false"'
    if is_static(pod):
        return "it is a static pod"
    return None if pod.metadata.controller else "no controller would replace it"


def _unix_time(stamp: str) -> float:
    return datetime.fromisoformat(stamp).timestamp() if stamp else 0.0
