"""This module gives the daemon's features what they share of the API server: its Node and its pods.

Each watch serves every feature that needs it, and starts with its first subscriber.
"""

import threading
from collections.abc import Callable, Iterator
from typing import Any

from nvdp.kube.client.api import NODES, PODS, ApiObject
from nvdp.kube.client.program import Client
from nvdp.kube.client.watch import Watch
from nvdp.kube.objects import ApiNode, Pod
from nvdp.kube.purpose import Purpose
from nvdp.support.workers import Workers

OnNode = Callable[[ApiNode, bool], None]  # with whether the change has only just happened
OnPods = Callable[[tuple[Pod, ...] | None], None]  # None: there is no watch


class OwnNode:
    """Subscribers are called now and after each change, and must not block. A request blocks."""

    def __init__(self, name: str, workers: Workers) -> None:
        self.name = name
        self.client = Client(workers)
        self._workers = workers
        self._lock = threading.Lock()
        self._node: ApiNode | None = None
        self.watched_pods: tuple[Pod, ...] | None = None
        self._pods_by_uid: dict[str, Pod] = {}  # the watch's own, which it keeps while it is not live
        self._on_node: list[OnNode] = []
        self._on_pods: list[OnPods] = []

    def get(self, purpose: Purpose) -> ApiNode:
        return self.client.api(purpose).get(NODES, None, self.name)

    def patch_status(self, purpose: Purpose, patch: ApiObject, *, expect: tuple[str, ...] = ()) -> ApiNode:
        return self.client.api(purpose).patch(NODES, self.name, patch, status=True, expect=expect)

    def list_pods(self, purpose: Purpose) -> tuple[Pod, ...]:
        return tuple(self.client.api(purpose).list(PODS, node=self.name, cached=True))

    def pods(self, purpose: Purpose) -> tuple[Pod, ...]:
        """From the watch, or from a list while that is down."""
        watched = self.watched_pods
        return self.list_pods(purpose) if watched is None else watched

    def follow_node(self, purpose: Purpose, on_node: OnNode) -> None:
        with self._lock:
            is_first = not self._on_node
            self._on_node.append(on_node)
            if self._node:
                on_node(self._node, False)
        if is_first:
            api = self.client.api(purpose)
            self.start_watch(Watch(api, NODES, self._node_read, self._node_changed, name=self.name))

    def follow_pods(self, purpose: Purpose, on_pods: OnPods) -> None:
        with self._lock:
            is_first = not self._on_pods
            self._on_pods.append(on_pods)
            on_pods(self.watched_pods)
        if is_first:
            api, bound_here = self.client.api(purpose), f"spec.nodeName={self.name}"
            callbacks = self._pods_listed, self._pod_changed
            self.start_watch(
                Watch(api, PODS, *callbacks, on_live=self._show_pods, fields=bound_here, cached=True)
            )

    def start_watch(self, watch: Watch[Any]) -> None:
        watch.start(self._workers)

    def _node_read(self, nodes: Iterator[ApiNode]) -> None:
        self._node_changed("ADDED", next(nodes))

    def _node_changed(self, change: str, node: ApiNode) -> None:
        if change != "DELETED":
            with self._lock:
                self._node = node
                for on_node in self._on_node:
                    on_node(node, change == "MODIFIED")

    def _pods_listed(self, pods: Iterator[Pod]) -> None:
        self._pods_by_uid = {pod.metadata.uid: pod for pod in pods}
        if self.watched_pods is not None:
            self._show_pods(is_live=True)

    def _pod_changed(self, change: str, pod: Pod) -> None:
        if change == "DELETED":
            self._pods_by_uid.pop(pod.metadata.uid, None)
        else:
            self._pods_by_uid[pod.metadata.uid] = pod
        self._show_pods(is_live=True)

    def _show_pods(self, is_live: bool) -> None:
        with self._lock:
            self.watched_pods = tuple(self._pods_by_uid.values()) if is_live else None
            for on_pods in self._on_pods:
                on_pods(self.watched_pods)
