"""This module starts the daemon's features that need the API server, as the table of switches names them.

Their client is in the optional `cluster` extra, so it is imported only once one of them is wanted. Without
the extra the daemon serves on, with a warning.
"""

from collections.abc import Callable
from functools import cached_property, partial
from pkgutil import resolve_name
from typing import TYPE_CHECKING, cast

from nvdp.daemon import control_socket
from nvdp.daemon.config.config_store import NO_LABEL
from nvdp.daemon.serve_options import Options
from nvdp.features import switches
from nvdp.features.feature import Feature, Host, Responder
from nvdp.features.switches import Switch
from nvdp.kube.objects import Pod
from nvdp.reporting.view import View
from nvdp.support.errors import MachineError
from nvdp.support.reasons import Reason
from nvdp.support.workers import NEVER, Workers

if TYPE_CHECKING:
    from nvdp.features.fence.node_fence import FenceFeature, NodeFence
    from nvdp.features.node_label import NodeLabel
    from nvdp.kube.client.own_node import OwnNode


class ApiFeatures:
    def __init__(self, options: Options, workers: Workers, boot: str) -> None:
        self._options = options
        self._workers = workers
        self._node: OwnNode | None = None
        self._features: dict[Switch, Feature] = {}
        if options.switches and (node := self._connect()):
            host = Host(node, workers, boot, options.alias_flags, options.fence_seconds)
            wanted = (switch for switch in switches.OF_DAEMON if switch in options.switches)
            self._features = {switch: resolve_name(switch.feature)(host) for switch in wanted}

    @property
    def fence(self) -> "NodeFence | None":
        """The one feature that the reconciler asks before it acts."""
        feature = self._features.get(switches.FENCE)
        return cast("FenceFeature", feature).fence if feature else None

    def serve_remote_commands(self, answer: Callable[[control_socket.Request], control_socket.Reply]) -> None:
        for feature in self._features.values():
            feature.take_commands(Responder(partial(control_socket.respond, answer), control_socket.refusal))

    def node_label(self) -> str | None:
        if self._options.node_name is None:
            return NO_LABEL
        return self._label.value() if self._label else None

    def follow(self, view: View) -> None:
        for feature in self._features.values():
            feature.follow(view)

    def pods(self) -> tuple[Pod, ...]:
        """The node's pods, if a feature watches them. It never blocks."""
        return (self._node and self._node.watched_pods) or ()

    def live_pods(self) -> dict[str, str] | None:
        """The names by UID of those that have not ended, or None without a live watch."""
        if self._node is None or (pods := self._node.watched_pods) is None:
            return None
        return {pod.metadata.uid: pod.metadata.path for pod in pods if not pod.has_ended}

    def problems(self) -> tuple[Reason, ...]:
        return self._node.client.problems() if self._node else ()

    def error_counts(self) -> dict[str, int]:
        return self._node.client.error_counts() if self._node else {}

    def stop(self, seconds: float) -> None:
        deadline = self._workers.clock() + seconds
        for feature in self._features.values():
            feature.stop(max(min(deadline - self._workers.clock(), seconds / 2), 0))

    @cached_property
    def _label(self) -> "NodeLabel | None":
        if (node := self._connect()) is None:
            return None
        from nvdp.features import node_label

        return node_label.NodeLabel(node, self._options.node_label, self._workers)

    def _connect(self) -> "OwnNode | None":
        try:
            from nvdp.kube.client import own_node
        except MachineError as error:
            self._workers.show_failure("api-client", error, until=NEVER)
            return None
        self._node = self._node or own_node.OwnNode(self._options.node_name or "", self._workers)
        return self._node
