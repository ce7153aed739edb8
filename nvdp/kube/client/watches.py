"""This module keeps the daemon's two watches: one of its Node, and one of the pods that are bound to it.

Every feature that needs either shares it, and each starts with its first subscriber. A watch always starts
from the present, because an idle object's resourceVersion is soon too old to resume from.
"""

import logging
import threading
from collections.abc import Callable
from functools import partial

from nvdp.kube.client.own_node import BoundPod, Feature, OwnNode, WatchForbidden
from nvdp.kube.objects import ApiNode
from nvdp.support.pacing import Backoff
from nvdp.support.workers import TryAgain, Workers

log = logging.getLogger(__name__)

_BACKOFF = Backoff(first_seconds=1.0, longest_seconds=10.0)
_SHORTEST_WATCH_SECONDS = 10.0
_ASK_AGAIN_SECONDS = 300.0

OnNode = Callable[[ApiNode, bool], None]  # with whether the change has only just happened
OnPods = Callable[[tuple[BoundPod, ...] | None], None]  # None: there is no watch


class Watches:
    """Subscribers are called now and after each change. They must not block."""

    def __init__(self, own_node: OwnNode, workers: Workers) -> None:
        self.own_node = own_node
        self._workers = workers
        self._lock = threading.Lock()
        self._node: ApiNode | None = None
        self._pods: tuple[BoundPod, ...] | None = None
        self._on_node: list[OnNode] = []
        self._on_pods: list[OnPods] = []

    def follow_node(self, feature: Feature, on_node: OnNode) -> None:
        with self._lock:
            self._on_node.append(on_node)
            if self._node:
                on_node(self._node, False)
            if len(self._on_node) == 1:
                self._workers.side_job("node-watch", partial(self._watch_node, feature), _BACKOFF)

    def follow_pods(self, feature: Feature, on_pods: OnPods) -> None:
        with self._lock:
            self._on_pods.append(on_pods)
            on_pods(self._pods)
            if len(self._on_pods) == 1:
                self._workers.side_job("pod-watch", partial(self._watch_pods, feature), _BACKOFF)

    def pods(self, feature: Feature) -> tuple[BoundPod, ...]:
        """From the watch, or from a list where there is none."""
        watched = self._pods
        return self.own_node.list_pods(feature).pods if watched is None else watched

    def show_node(self, node: ApiNode, *, is_news: bool) -> None:
        with self._lock:
            self._node = node
            for on_node in self._on_node:
                on_node(node, is_news)

    def show_pods(self, pods: tuple[BoundPod, ...] | None) -> None:
        with self._lock:
            self._pods = pods
            for on_pods in self._on_pods:
                on_pods(pods)

    def _watch_node(self, feature: Feature, now: float) -> float:
        self.show_node(self.own_node.get(feature), is_news=False)  # a watch is silent about a missing Node
        for kind, node in self.own_node.watch_node(feature):
            if kind != "DELETED":
                self.show_node(node, is_news=kind == "MODIFIED")
        return self._renew(now)

    def _watch_pods(self, feature: Feature, now: float) -> float:
        try:
            listed = self.own_node.list_pods(feature)
            pods = {pod.metadata.uid: pod for pod in listed.pods}
            on_open = partial(self.show_pods, listed.pods)
            for kind, pod in self.own_node.watch_pods(feature, listed.version, on_open):
                if kind == "DELETED":
                    pods.pop(pod.metadata.uid, None)
                else:
                    pods[pod.metadata.uid] = pod
                self.show_pods(tuple(pods.values()))
            return self._renew(now)
        except TryAgain as failure:
            self.show_pods(None)
            if isinstance(failure, WatchForbidden):
                log.debug("nvdp may not watch pods, so it lists them when it needs to")
                return now + _ASK_AGAIN_SECONDS
            raise

    def _renew(self, started_at: float) -> float:
        now = self._workers.clock()
        if now - started_at < _SHORTEST_WATCH_SECONDS:
            raise TryAgain
        return now
