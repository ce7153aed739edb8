"""This module starts the parts of recovery that are switched on, and hands them the fleet's changes."""

import time

from nvdp.controller.parts import ControllerParts
from nvdp.controller.recovery import evictor
from nvdp.controller.recovery.evictor import Evictor
from nvdp.controller.recovery.facts import NodeFacts, node_facts
from nvdp.controller.recovery.rejected_pods import RejectedPods
from nvdp.features.switches import DELETE_REJECTED_PODS
from nvdp.kube.client.api import NODES, PODS
from nvdp.kube.objects import ApiNode
from nvdp.support.workers import Clock


class Recovery:
    def __init__(self, parts: ControllerParts, unix_time: Clock = time.time) -> None:
        switches = parts.options.switches
        self._nodes: dict[str, NodeFacts] = {}
        self._evictor = None if switches.isdisjoint(evictor.SWITCHES.values()) else Evictor(parts, unix_time)
        self._rejected = RejectedPods(parts, self._nodes) if DELETE_REJECTED_PODS in switches else None
        parts.watches.follow(NODES, self._put_node)
        if self._evictor:
            parts.watches.follow(PODS, self._evictor.put_pod)
        if self._rejected:
            parts.watches.follow(PODS, self._rejected.put_pod)

    def _put_node(self, path: str, node: ApiNode | None) -> None:
        name = path.removeprefix("/")
        before = self._nodes.pop(name, NodeFacts())
        after = node_facts(node) if node else NodeFacts()
        if after != NodeFacts():
            self._nodes[name] = after
        if self._evictor and after != before:
            self._evictor.put_node(name, before, after)
        if self._rejected and after.names != before.names:
            self._rejected.wake()
