"""This module reads the GPU nodes and their names, with which every cluster command starts.

A tenant may not list everything, so it also keeps a record of what had to be left out.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress

from nvdp.cluster.api import NAMESPACES, NODES, POLICIES, QUOTAS, Api, Forbidden, NotFound
from nvdp.fleet import neighbours, node_gpus
from nvdp.fleet.objects import ApiNode, Namespace
from nvdp.fleet.published import ANNOTATION
from nvdp.fleet.quota_audit import Quotas
from nvdp.fleet.resource_names import POLICY_LABEL, ResourceNames
from nvdp.support.errors import MachineError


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
                nodes.append(node)
        # Policies are the last source of aliases. Old clusters have none, and few users may read them.
        with suppress(MachineError):
            for policy in self.api.list(POLICIES, selector=f"{POLICY_LABEL}=true"):
                self.names.add_policy(policy)
            self.names.has_seen_policies = True
        return nodes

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

    @contextmanager
    def if_allowed(self) -> Iterator[None]:
        try:
            yield
        except Forbidden as error:
            self.hidden.append(error.lack)
