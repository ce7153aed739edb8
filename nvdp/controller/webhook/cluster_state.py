"""This module keeps what the choice of a model needs to know of the cluster. It does no I/O.

Each `put_` method takes an object's path, with the object or with None once it has gone.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TypeVar

from nvdp.controller.webhook.ledger import Ledger
from nvdp.fleet.census import quota_marks
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.choice import groups, pod_marks
from nvdp.fleet.choice.admission import Admission, default_model
from nvdp.fleet.choice.groups import Siblings
from nvdp.kube import published
from nvdp.kube.objects import (
    ApiCondition,
    ApiNode,
    Controller,
    LimitRange,
    Metadata,
    NodeSelector,
    NodeState,
    Object,
    PersistentVolume,
    Pod,
    ResourceQuota,
    VolumeClaim,
)

_Item = TypeVar("_Item")
_DOWN = (ApiCondition("Ready", "False"),)


@dataclass
class OwnerHistory:
    """How the waiting pods of one ReplicaSet or StatefulSet have fared."""

    passed_over: dict[str, float] = field(default_factory=dict)  # until when each model counts as that
    rounds: int = 0  # of deletions, since one of its pods was last bound
    next_round_at: float = 0.0


class ClusterState:
    def __init__(self, names: ResourceNames) -> None:
        self.names = names
        self.ledger = Ledger()
        self.waiting: dict[str, Pod] = {}  # those that may have a second try
        self.histories: dict[str, OwnerHistory] = {}  # by the owner's UID
        self.closed_namespaces: set[str] = set()
        self.on_closed_change: Callable[[], None] = lambda: None
        self._node_marks: dict[str, int] = {}
        self._default_models: dict[str, str | None] = {}  # of every namespace
        self._quotas: dict[str, dict[str, ResourceQuota]] = {}
        self._defaulted: dict[str, dict[str, frozenset[str]]] = {}  # what each LimitRange adds to a container
        self._volume_names: dict[str, str] = {}  # by the claim's path; empty until it is bound
        self._volumes: dict[str, NodeSelector] = {}
        self._job_sizes: dict[str, tuple[str, int]] = {}  # with the UID

    def admission(self, pod: Pod, *, counts_pods: bool = True) -> Admission:
        namespace = pod.metadata.namespace
        quotas = [quota for _, quota in sorted(self._quotas.get(namespace, {}).items())]
        volume_names = {
            claim: self._volume_names.get(f"{namespace}/{claim}") for claim in pod.spec.claim_names
        }
        return Admission(
            self.names,
            list(map(self.ledger.charged, quotas)) if counts_pods else quotas,
            self._default_models.get(namespace),
            self.ledger.supply,
            {claim: self._volumes[name] for claim, name in volume_names.items() if name in self._volumes},
            tolerates_stock=bool(self.names.default_model_label),
        )

    def siblings(self, metadata: Metadata, now: float) -> Siblings:
        owner = metadata.controller
        if group := groups.group_of(metadata):
            size = groups.stated_size(metadata) or (
                self._job_size(metadata) if owner and group == owner.uid else None
            )
            return Siblings(size, self.ledger.names_of_group(metadata.namespace, group), is_group=True)
        history = self.histories.get(owner.uid) if owner else None
        passed_over = history.passed_over if history else {}
        return Siblings(passed_over=frozenset(name for name, until in passed_over.items() if now < until))

    def defaulted_names(self, namespace: str) -> frozenset[str]:
        return frozenset().union(*self._defaulted.get(namespace, {}).values())

    def lags_behind(self, pod: Pod) -> bool:
        """Whether the pod names something that the watches have yet to bring, and that may sway its model."""
        metadata, owner = pod.metadata, pod.metadata.controller
        if metadata.namespace not in self._default_models:
            return True
        if not (metadata.namespace in self.closed_namespaces or pod_marks.MODELS in metadata.annotations):
            return False
        volumes = (self._volume_names.get(f"{metadata.namespace}/{claim}") for claim in pod.spec.claim_names)
        lacks_volume = any(name is None or (name and name not in self._volumes) for name in volumes)
        return lacks_volume or bool(owner and owner.is_builtin("Job") and not self._job_size(metadata))

    def put_node(self, path: str, node: ApiNode | None) -> None:
        name = path.removeprefix("/")
        if node is None or not any("/" in resource for resource in node.status.capacity):
            self._node_marks.pop(name, None)
            self.ledger.supply.remove_node(name)
            return
        metadata, status = node.metadata, node.status
        # Most changes are heartbeats, which alter nothing that is kept.
        amounts = (
            tuple((key, value.milli) for key, value in each.items())
            for each in (status.capacity, status.allocatable)
        )
        facts = (
            *metadata.labels.items(),
            metadata.annotations.get(published.ANNOTATION),
            node.spec,
            node.is_down,
        )
        mark = hash((*facts, *amounts))
        if self._node_marks.get(name) == mark:
            return
        self._node_marks[name] = mark
        self.names.add_node(node)
        labels = {sys.intern(key): sys.intern(value) for key, value in metadata.labels.items()}
        state = NodeState(status.capacity, status.allocatable, _DOWN if node.is_down else ())
        self.ledger.supply.put_node(ApiNode(Metadata(name, labels=labels), node.spec, state))

    def put_pod(self, path: str, pod: Pod | None) -> None:
        was_bound = self.ledger.node_of(path)
        self.ledger.put(path, pod)
        self.waiting.pop(path, None)
        if pod is None or not (given := pod_marks.given(pod.metadata)).request:
            return
        self.ledger.settle(given.request)
        owner = pod.metadata.controller
        if pod.spec.node_name and not was_bound and owner and (history := self.histories.get(owner.uid)):
            history.rounds, history.next_round_at = 0, 0.0
            for model in given.models:
                history.passed_over.pop(model, None)
        if given.models and _may_try_again(pod):
            self.waiting[path] = pod

    def put_namespace(self, path: str, namespace: Object | None) -> None:
        if namespace is None:
            self._default_models.pop(path.removeprefix("/"), None)
        else:
            self._default_models[namespace.metadata.name] = default_model(namespace, self.names)

    def put_quota(self, path: str, quota: ResourceQuota | None) -> None:
        matters = quota and (quota.limits or quota_marks.is_labelled_closed(quota))
        namespace = _put_in_namespace(self._quotas, path, quota if matters else None)
        is_closed = any(map(quota_marks.is_labelled_closed, self._quotas.get(namespace, {}).values()))
        if is_closed != (namespace in self.closed_namespaces):
            self.closed_namespaces ^= {namespace}
            self.on_closed_change()

    def put_limit_range(self, path: str, limit_range: LimitRange | None) -> None:
        items = limit_range.spec.limits if limit_range else ()
        names = frozenset(
            name for item in items for name in item.default | item.default_request if "/" in name
        )
        _put_in_namespace(self._defaulted, path, names or None)

    def put_claim(self, path: str, claim: VolumeClaim | None) -> None:
        _put(self._volume_names, path, claim.spec.volume_name if claim else None)

    def put_volume(self, path: str, volume: PersistentVolume | None) -> None:
        _put(self._volumes, path.removeprefix("/"), volume.selector if volume else None)

    def put_job(self, path: str, job: Controller | None) -> None:
        _put(self._job_sizes, path, (job.metadata.uid, job.wanted) if job and not job.has_ended else None)

    def _job_size(self, metadata: Metadata) -> int | None:
        owner = metadata.controller
        uid, size = self._job_sizes.get(f"{metadata.namespace}/{owner.name}" if owner else "", (None, None))
        return size if owner and owner.uid == uid else None


def _may_try_again(pod: Pod) -> bool:
    """A Job would count a deleted pod as a failure, and nothing replaces a bare one."""
    owner = pod.metadata.controller
    unscheduled = pod.status.condition("PodScheduled", "False")
    return bool(
        owner
        and owner.is_builtin("ReplicaSet", "StatefulSet")
        and unscheduled
        and unscheduled.reason == "Unschedulable"
        and not (pod.spec.node_name or pod.status.nominated_node_name or pod.metadata.deletion_timestamp)
        and not (pod.has_ended or groups.group_of(pod.metadata))
    )


def _put(items: dict[str, _Item], key: str, item: _Item | None) -> None:
    if item is None:
        items.pop(key, None)
    else:
        items[key] = item


def _put_in_namespace(items: dict[str, dict[str, _Item]], path: str, item: _Item | None) -> str:
    namespace, _, name = path.partition("/")
    _put(own := items.get(namespace, {}), name, item)
    _put(items, namespace, own or None)
    return namespace
