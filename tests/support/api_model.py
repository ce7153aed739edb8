"""The API server as the fence sees it, in memory and in virtual time."""

import time
from datetime import UTC, datetime

from nvdp.kube import objects
from nvdp.kube.client.own_node import ApiFailure, PodList
from nvdp.kube.client.watches import Watches
from tests.support.configs import short
from tests.support.virtual_time import VirtualWorkers


def container(name="main", restart=None, **counts):
    limits = {f"nvidia.com/{resource}": objects.Quantity(count) for resource, count in counts.items()}
    return objects.Container(name=name, resources=objects.Resources(limits), restart_policy=restart)


def bound_pod(name, *containers, init=(), namespace="default", deleted_at=None, **status):
    metadata = objects.Metadata(name, namespace, uid=f"uid-{namespace}/{name}", deletion_timestamp=deleted_at)
    spec = objects.PodSpec(containers=containers, init_containers=tuple(init))
    return objects.Pod(metadata=metadata, spec=spec, status=objects.PodStatus(**status))


class ApiModel:
    """It stands in for OwnNode, and feeds real Watches."""

    def __init__(self, clock):
        self.capacity = {}
        self.allocatable = {}
        self.zero_since = {}
        self.pods = ()
        self.requests = []  # each as its right and its time
        self.refusals = {}  # the status by right, None for no answer
        self.watches_node = True
        self.watches_pods = True
        self._clock = clock
        self._heartbeat = None
        self._beats = 0
        self._watches = None

    def connect(self):
        self._watches = Watches(self, VirtualWorkers())  # whose own jobs never run
        self._watches.show_node(self._node(), is_news=False)
        self.bind(*self.pods)
        return self._watches

    def offered(self):
        return short(self.allocatable)

    def made(self, right):
        return [at for made, at in self.requests if made == right]

    def bind(self, *pods):
        """These are now the node's pods."""
        self.pods = pods
        if self._watches and self.watches_pods:
            self._watches.show_pods(pods)

    def break_pod_watch(self):
        self.watches_pods = False
        self._watches.show_pods(None)

    def kubelet_writes(self, counts, heartbeat_age=0):
        self._beats += 1
        self._heartbeat = datetime.fromtimestamp(time.time() - heartbeat_age + self._beats / 1e4, UTC)
        self._write(counts, counts)

    def get(self, feature):
        self._request("get nodes")
        return self._node()

    def list_pods(self, feature):
        self._request("list pods")
        return PodList(self.pods, "1")

    def patch_status(self, feature, patch):
        self._request("patch nodes/status")
        status = patch["status"]
        self._write(*({k: int(n) for k, n in status[field].items()} for field in ("capacity", "allocatable")))

    def _request(self, right):
        self.requests.append((right, self._clock()))
        if right in self.refusals:
            raise ApiFailure("refused", self.refusals[right])

    def _write(self, capacity, allocatable):
        self.capacity |= capacity
        self.allocatable |= allocatable
        zeros = [name for name, count in self.allocatable.items() if not count]
        self.zero_since = {name: self.zero_since.get(name, self._clock()) for name in zeros}
        if self._watches and self.watches_node:
            self._watches.show_node(self._node(), is_news=True)

    def _node(self):
        ready = objects.ApiCondition("Ready", "True", last_heartbeat_time=self._heartbeat)
        return objects.ApiNode(
            status=objects.NodeState(dict(self.capacity), dict(self.allocatable), (ready,))
        )
