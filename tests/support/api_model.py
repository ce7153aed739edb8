"""The kubelet's and the scheduler's side of the fake API server: typed pods, and a Node's counts."""

import time
from datetime import UTC, datetime

import msgspec

from nvdp.kube import objects
from nvdp.kube.client.api import parse_amount
from tests.support.api_node import NODE, NodeApi
from tests.support.api_server import DOWN, Trouble
from tests.support.configs import short
from tests.support.virtual_time import VirtualWorkers


def container(name="main", restart=None, **counts):
    limits = {f"nvidia.com/{resource}": objects.Quantity(count) for resource, count in counts.items()}
    return objects.Container(name=name, resources=objects.Resources(limits), restart_policy=restart)


def bound_pod(name, *containers, init=(), namespace="default", deleted_at=None, **status):
    metadata = objects.Metadata(name, namespace, uid=f"uid-{namespace}/{name}", deletion_timestamp=deleted_at)
    spec = objects.PodSpec(containers=containers, init_containers=tuple(init))
    return objects.Pod(metadata=metadata, spec=spec, status=objects.PodStatus(**status))


class ApiModel(NodeApi):
    def __init__(self, clock):
        self.zero_since = {}
        self._pods = ()
        self._beats = 0
        self._pod_watch = None
        super().__init__(clock)
        self.node["status"] |= {"capacity": {}, "allocatable": {}}

    def connect(self):
        """For a new daemon, so the last one's watches end."""
        self.watchers.clear()
        return self.own_node(VirtualWorkers())

    def attach(self, watch):
        if watch.kind.plural == "pods":
            self._pod_watch = watch
        if watch.kind.plural != "pods" or self.watches_pods:
            super().attach(watch)

    def store(self, plural, item):
        if plural == "nodes":
            zeros = [name for name, count in item["status"]["allocatable"].items() if count == "0"]
            self.zero_since = {name: self.zero_since.get(name, self._clock()) for name in zeros}
        return super().store(plural, item)

    @property
    def capacity(self):
        return self._counts("capacity")

    @property
    def allocatable(self):
        return self._counts("allocatable")

    def offered(self):
        return short(self.allocatable)

    def _refuse(self, refusals):
        """The status by right, None for no answer."""
        self.troubles = {right: Trouble(status or DOWN) for right, status in refusals.items()}

    refusals = property(fset=_refuse)
    watches_pods = True

    @property
    def pods(self):
        return self._pods

    def bind(self, *pods):
        """These are now the node's pods."""
        self._pods = pods
        self.objects["pods"] = list(map(_as_json, pods))
        if self.watches_pods and self._pod_watch and not self.watching("pods"):
            super().attach(self._pod_watch)

    def break_pod_watch(self):
        self.watches_pods = False
        self.send_to_watches(None, "pods")

    def kubelet_writes(self, counts, heartbeat_age=0):
        self._beats += 1
        heartbeat = datetime.fromtimestamp(time.time() - heartbeat_age + self._beats / 1e4, UTC)
        counts = {name: str(count) for name, count in counts.items()}
        ready = {"type": "Ready", "lastHeartbeatTime": heartbeat.isoformat()}
        self.patch_node({"status": {"capacity": counts, "allocatable": counts, "conditions": [ready]}})

    def _counts(self, field):
        return {name: int(parse_amount(text)) for name, text in self.node["status"][field].items()}


def _as_json(pod):
    document = msgspec.to_builtins(pod, enc_hook=str)
    document["spec"]["nodeName"] = NODE
    return document
