"""Replicas of the controller's recovery on the fake API server, in virtual time."""

from datetime import UTC, datetime
from types import SimpleNamespace
from unittest import mock

from msgspec.structs import replace
from prometheus_client import CollectorRegistry

from nvdp.controller.controller_options import ControllerOptions
from nvdp.controller.parts import ControllerParts
from nvdp.controller.recovery.recovery import Recovery
from nvdp.controller.watches import Watches
from nvdp.features.switches import OF_CONTROLLER
from nvdp.kube import published
from nvdp.kube.client.events import EventQueue
from nvdp.kube.client.watch import Watch
from nvdp.kube.published import ANNOTATION, BrokenCard, NodeStatus, PublishedResource
from nvdp.kube.purpose import Purpose
from tests.support.api_node import container, controlled_by, pod
from tests.support.api_server import FakeApi
from tests.support.virtual_time import VirtualWorkers

GPU = "nvidia.com/gpu"
EPOCH = 1_800_000_000


class Cluster(FakeApi):
    def __init__(self, **cards):
        """`cards` gives each node's number of GPUs."""
        self.workers = VirtualWorkers()
        super().__init__(self.workers.clock)
        self._statuses = {}
        for name, count in cards.items():
            self.store("nodes", {"metadata": {"name": name}, "status": {"nodeInfo": {"bootID": "boot"}}})
            self._statuses[name] = NodeStatus(1, "test", "boot", models={"Tesla T4": count})
            self.publish(name)

    def unix_time(self):
        return EPOCH + self.workers.now

    def replica(self, *switches, leads=True, grace=5):
        client = self.client(self.workers)
        api = client.api(Purpose("follow the cluster", "controller.enabled=true"))
        options = ControllerOptions(switches=frozenset(switches or OF_CONTROLLER), evict_grace_seconds=grace)
        events = EventQueue(api, self.workers, "replica", 100, 0.1)
        watches, election = Watches(api, self.workers), SimpleNamespace(is_leader=leads)
        parts = ControllerParts(
            options, "nvdp", self.workers, client, watches, election, events, CollectorRegistry()
        )
        Recovery(parts, self.unix_time)
        self.open_watches(parts)
        return parts

    def open_watches(self, parts):
        with mock.patch.object(Watch, "start", lambda watch, _: self.attach(watch)):
            parts.watches.start()

    def publish(self, node, is_counted=True, **fields):
        """`is_counted` says that the Node's allocatable follows."""
        status = replace(self._statuses[node], **fields)
        cards = status.models["Tesla T4"]
        healthy = cards - len(status.broken)
        resources = fields.get("resources", {GPU: PublishedResource(cards, healthy)})
        self._statuses[node] = status = replace(status, resources=resources)
        counts = {"status": {"allocatable": {GPU: str(healthy)}}} if is_counted else {}
        self.merge(
            "nodes", node, {"metadata": {"annotations": {ANNOTATION: published.encode(status)}}} | counts
        )
        return self

    def fault(self, node, index, *pods, **options):
        status = self._statuses[node]
        card = BrokenCard(str(index), ("xid",), f"GPU {index} has a fault: XID 48", int(self.unix_time()))
        named = status.on_broken | {f"uid-{name}": card.index for name in pods}
        return self.publish(node, broken=(*status.broken, card), on_broken=named, **options)

    def heal(self, node):
        return self.publish(node, broken=(), on_broken={})

    def run(self, name, node, kind="ReplicaSet", owner="web", asks=None, **metadata):
        now = datetime.fromtimestamp(self.unix_time(), UTC).strftime("%Y-%m-%dT%H:%M:%SZ")
        metadata = {"creationTimestamp": now} | (controlled_by(kind, name=owner) if kind else {}) | metadata
        asks = asks or container(gpu=1)
        self.store("pods", pod(name, asks, node=node, metadata=metadata, phase="Running", startTime=now))
        return self

    def after(self, seconds):
        """The pods that are left."""
        self.workers.advance(seconds)
        assert self.workers.failures() == []
        return self.pod_names()

    def told(self, name):
        return [(event["reason"], event["count"]) for event in self.events_on(name)]

    def message(self, name):
        return self.events_on(name)[-1]["message"]
