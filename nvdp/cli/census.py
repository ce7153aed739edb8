"""This module reads the GPU nodes and their names, with which every cluster command starts.

A tenant may not list everything, so it also keeps a record of what had to be left out.
"""

import time
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from datetime import datetime

import msgspec
from msgspec.structs import replace

from nvdp.fleet.census import neighbours, node_gpus
from nvdp.fleet.census.quotas import Quotas
from nvdp.fleet.census.resource_names import POLICY_LABEL, ResourceNames
from nvdp.kube import objects
from nvdp.kube.annotation import PLUGIN_SELECTORS
from nvdp.kube.client.api import NAMESPACES, NODES, PODS, POLICIES, QUOTAS, Api, Forbidden, Kind, NotFound
from nvdp.kube.objects import ApiEvent, ApiNode, Namespace, Pod
from nvdp.kube.published import ANNOTATION
from nvdp.support.errors import MachineError

_CONTROLLER = "app.kubernetes.io/part-of=nvdp,app.kubernetes.io/component=controller"
_LEASE_SECONDS = 60  # it is renewed every few seconds, but by another clock than this one


class _LeaseSpec(msgspec.Struct, frozen=True, rename="camel"):
    holder_identity: str = ""
    renew_time: datetime | None = None


class _Lease(objects.Object, frozen=True):
    spec: _LeaseSpec = _LeaseSpec()


_EVENTS = Kind("Event", "events", ApiEvent)
_LEASES = Kind("Lease", "leases", _Lease, "coordination.k8s.io")
_LIMIT_RANGES = Kind("LimitRange", "limitranges", objects.LimitRange)
_CLAIMS = Kind("PersistentVolumeClaim", "persistentvolumeclaims", objects.VolumeClaim)
_VOLUMES = Kind("PersistentVolume", "persistentvolumes", objects.PersistentVolume, namespaced=False)


class Census:
    def __init__(self, api: Api, resources: Iterable[str] = (), aliases: Iterable[str] = ()) -> None:
        self.api = api
        self.names = ResourceNames(resources, aliases)
        self.hidden: list[str] = []  # for each thing that was skipped, the right that the user lacks
        self.karpenter_nodes: set[str] = set()  # with GPUs or without; `nodes` finds them

    def nodes(self, selector: str | None = None) -> list[ApiNode]:
        """Those that have or might have GPUs. Their names, and the policies' aliases, go into `names`."""
        nodes = []
        for node in self.api.list(NODES, selector=selector):
            self.names.add_node(node)
            if neighbours.is_karpenters(node):
                self.karpenter_nodes.add(node.name)
            is_extended = any("/" in name for name in node.status.capacity)
            if is_extended or ANNOTATION in node.metadata.annotations or node_gpus.has_gpus(node, self.names):
                nodes.append(replace(node, read_at=time.time()))
        # Policies are the last source of aliases. Old clusters have none, and few users may read them.
        with suppress(MachineError):
            with suppress(NotFound):
                for policy in self.api.list(POLICIES, selector=f"{POLICY_LABEL}=true"):
                    self.names.add_policy(policy)
            self.names.has_seen_policies = True
        return nodes

    def plugin_pods(self) -> dict[str, list[Pod]]:
        """By node."""
        pods = defaultdict(list)
        for selector in PLUGIN_SELECTORS:
            for pod in self.api.list(PODS, selector=selector):
                pods[pod.spec.node_name or ""].append(pod)
        return pods

    def events(self, namespace: str, uids: Collection[str]) -> list[ApiEvent]:
        """Those of these objects, the oldest first."""
        events = (event for event in self.api.list(_EVENTS, namespace) if event.involved_object.uid in uids)
        return sorted(events, key=lambda event: event.time)

    def namespaces(self, selector: str | None = None) -> Iterator[Namespace]:
        return self.api.list(NAMESPACES, selector=selector)

    def namespace(self, name: str) -> Namespace | None:
        """None if it does not exist yet."""
        try:
            return self.api.get(NAMESPACES, None, name)
        except NotFound:
            return None

    def quotas(self, namespace: str | None = None) -> Quotas:
        return Quotas(self.api.list(QUOTAS, namespace), self.names)

    def limit_ranges(self, namespace: str | None = None) -> list[objects.LimitRange]:
        return list(self.api.list(_LIMIT_RANGES, namespace))

    def volumes(self, namespace: str, claims: Collection[str]) -> dict[str, objects.NodeSelector]:
        """The nodes that can mount each of these claims, for those that are bound."""
        listed = self.api.list(_CLAIMS, namespace) if claims else ()
        bound = {each.spec.volume_name: each.metadata.name for each in listed if each.metadata.name in claims}
        volumes = self.api.list(_VOLUMES) if bound else ()
        return {bound[each.metadata.name]: each.selector for each in volumes if each.metadata.name in bound}

    def has_live_controller(self) -> bool:
        leases = (lease.spec for lease in self.api.list(_LEASES, selector=_CONTROLLER))
        renewals = (each.renew_time for each in leases if each.holder_identity and each.renew_time)
        return any(time.time() - renewal.timestamp() < _LEASE_SECONDS for renewal in renewals)

    @contextmanager
    def if_allowed(self) -> Iterator[None]:
        try:
            yield
        except Forbidden as error:
            self.hidden.append(error.lack)
