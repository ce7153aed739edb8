"""This module holds what `nvdp explain` has read of the cluster."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from nvdp.fleet.census.quotas import Quotas
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.choice.admission import Admission
from nvdp.fleet.choice.supply import Supply
from nvdp.kube.objects import ApiEvent, ApiNode, Controller, LimitRange, NodeSelector, Pod, PodSpec
from nvdp.model import EMPTY


class ClusterView(NamedTuple):
    """What the user was allowed to see. None stands for what was hidden."""

    names: ResourceNames
    quotas: Quotas
    nodes: list[ApiNode] | None = None
    requested: Mapping[str, Counter[str]] | None = None  # by node
    default_model: str | None = None  # of the namespace in question
    supply: Supply | None = None
    volumes: Mapping[str, NodeSelector] = EMPTY  # by the claim's name
    limit_ranges: Sequence[LimitRange] = ()
    lacks_controller: bool = False  # the chart has nvdp's controller change pods, and no replica of it runs
    events: Sequence[ApiEvent] = ()  # of the pod, or of the controller and its pods; the oldest first

    def node(self, name: str | None) -> ApiNode | None:
        return next((node for node in self.nodes or () if node.name == name), None)

    def admission(self, namespace: str) -> Admission:
        return Admission(
            self.names,
            self.quotas.of(namespace),
            self.default_model,
            self.supply,
            self.volumes,
            self.names.tolerates_stock,
        )

    def events_of(self, subject: Pod | Controller) -> list[ApiEvent]:
        return [event for event in self.events if event.involved_object.uid == subject.metadata.uid]


def gpu_requests(spec: PodSpec, names: ResourceNames) -> dict[str, int]:
    """A name that says "gpu" counts under any domain, so that a misspelt domain is explained too."""
    return {name: count for name, count in spec.requests().items() if names.is_gpu(name) or "gpu" in name}


def requested_by_node(pods: Iterable[Pod]) -> dict[str, Counter[str]]:
    requested: dict[str, Counter[str]] = defaultdict(Counter)
    for pod in pods:
        if pod.spec.node_name and not pod.has_ended:
            requested[pod.spec.node_name].update(pod.spec.requests())
    return requested
