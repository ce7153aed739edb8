"""This module starts the features that need the API server, such as the fence, the status and eviction.

Their client is in the optional `cluster` extra, so it is imported only once one of them is wanted. Without
the extra the daemon serves on, with a warning.
"""

from collections.abc import Callable
from functools import cached_property, partial
from typing import TYPE_CHECKING

from nvdp.daemon import control_socket
from nvdp.daemon.config.config_store import NO_LABEL
from nvdp.daemon.serve_options import Options
from nvdp.features.status.node_report import report_of
from nvdp.kube.objects import Pod
from nvdp.planning.faults.faulty_claims import faulty_claims
from nvdp.reporting.view import View
from nvdp.support.errors import MachineError
from nvdp.support.reasons import Reason
from nvdp.support.workers import NEVER, Workers

if TYPE_CHECKING:
    from nvdp.features.fence.node_fence import NodeFence
    from nvdp.features.node_label import NodeLabel
    from nvdp.features.recovery.eviction_schedule import FaultReport
    from nvdp.features.recovery.evictor import Evictor
    from nvdp.features.recovery.rejected_pods import RejectedPods
    from nvdp.features.status.publisher import StatusPublisher
    from nvdp.kube.client.own_node import OwnNode


class ApiFeatures:
    def __init__(self, options: Options, workers: Workers, boot: str) -> None:
        self.fence: NodeFence | None = None
        self._options = options
        self._workers = workers
        self._boot = boot
        self._node: OwnNode | None = None
        self._publisher: StatusPublisher | None = None
        self._evictor: Evictor | None = None
        self._rejected_pods: RejectedPods | None = None
        if options.fence and (node := self._connect()):
            from nvdp.features.fence import node_fence

            self.fence = node_fence.NodeFence(node, workers, options.fence_seconds)
        if options.publish_status and (node := self._connect()):
            from nvdp.features.status import publisher

            self._publisher = publisher.StatusPublisher(node, workers)
        if options.evict_on_fault and (node := self._connect()):
            from nvdp.features.recovery import evictor

            self._evictor = evictor.Evictor(node, workers, options.evict_grace_seconds)
        if options.delete_rejected_pods and (node := self._connect()):
            from nvdp.features.recovery import rejected_pods

            self._rejected_pods = rejected_pods.RejectedPods(node, workers)

    def serve_remote_commands(self, answer: Callable[[control_socket.Request], control_socket.Reply]) -> None:
        if self._options.remote_commands and (node := self._connect()):
            from nvdp.features.remote.remote_commands import RemoteCommands, Responder

            responder = Responder(partial(control_socket.respond, answer), control_socket.refusal)
            RemoteCommands(node, self._workers, responder)

    def node_label(self) -> str | None:
        if self._options.node_name is None:
            return NO_LABEL
        return self._label.value() if self._label else None

    def follow(self, view: View) -> None:
        """Hand each feature what the last pass means for it."""
        if self._evictor:
            self._evictor.follow(fault_report(view))
        if self._rejected_pods and view.plan:
            self._rejected_pods.follow(frozenset(view.plan.resources))
        if self._publisher:
            self._publisher.publish(report_of(view, self._boot))

    def pods(self) -> tuple[Pod, ...]:
        """The node's pods, if a feature watches them. It never blocks."""
        return (self._node and self._node.watched_pods) or ()

    def problems(self) -> tuple[Reason, ...]:
        return self._node.client.problems() if self._node else ()

    def error_counts(self) -> dict[str, int]:
        return self._node.client.error_counts() if self._node else {}

    def stop(self, seconds: float) -> None:
        if self.fence:
            self.fence.flush(seconds / 2)
        if self._publisher:
            self._publisher.stop(seconds / 2)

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
        if self._node is None:
            self._node = own_node.OwnNode(self._options.node_name or "", self._workers)
        return self._node


def fault_report(view: View) -> "FaultReport":
    from nvdp.features.recovery.eviction_schedule import FaultReport

    plan = view.plan
    if plan is None:
        return FaultReport()
    is_watching = view.driver_problem is None and view.released_until is None
    claims = faulty_claims(plan.node, view.faults, view.readings if is_watching else {}, view.holders)
    return FaultReport(claims, {name: resource.healthy for name, resource in plan.resources.items()})
