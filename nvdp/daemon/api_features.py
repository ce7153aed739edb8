"""The node label, the fence and the published status need the API server, and the daemon must not.

So their client is loaded by a side job, and only once one of them is wanted.
"""

import threading
from typing import TYPE_CHECKING

from nvdp.daemon.config_store import NO_LABEL
from nvdp.daemon.serve_options import Options
from nvdp.reporting.view import View
from nvdp.support.reasons import Reason
from nvdp.support.workers import Workers

if TYPE_CHECKING:
    from nvdp.cluster.fence import Fence
    from nvdp.cluster.node_label import NodeLabel
    from nvdp.cluster.own_node import OwnNode
    from nvdp.cluster.publisher import StatusPublisher


class ApiFeatures:
    def __init__(self, options: Options, workers: Workers, boot: str) -> None:
        self._options = options
        self._workers = workers
        self._boot = boot
        self._lock = threading.Lock()
        self._own_node: OwnNode | None = None
        self._fence: Fence | None = None
        self._publisher: StatusPublisher | None = None
        self._label: NodeLabel | None = None
        self._wants_label = False
        if options.fence or options.publish_status:
            workers.start_side_job("api-client", self._start_writers)

    def fence(self) -> "Fence | None":
        return self._fence

    def node_label(self) -> str | None:
        if self._options.node_name is None:
            return NO_LABEL
        if not self._wants_label:
            self._wants_label = True
            self._workers.start_side_job("node-label", self._start_label)
        return self._label.value() if self._label else None

    def publish(self, view: View) -> None:
        if self._publisher:
            from nvdp.reporting.node_report import report_of

            self._publisher.publish(report_of(view, self._boot))

    def problems(self) -> tuple[Reason, ...]:
        return self._own_node.problems() if self._own_node else ()

    def error_counts(self) -> dict[str, int]:
        return self._own_node.error_counts() if self._own_node else {}

    def stop(self, seconds: float) -> None:
        if self._fence:
            self._fence.flush(seconds / 2)
        if self._publisher:
            self._publisher.stop(seconds / 2)
        if self._own_node:
            self._own_node.stop()

    def _client(self) -> "OwnNode":
        from nvdp.cluster.own_node import OwnNode

        with self._lock:
            self._own_node = self._own_node or OwnNode(self._options.node_name or "", self._workers)
            return self._own_node

    def _start_writers(self) -> None:
        client = self._client()
        if self._options.fence and self._fence is None:
            from nvdp.cluster.fence import Fence

            self._fence = Fence(client, self._workers)
        if self._options.publish_status:
            from nvdp.cluster.publisher import StatusPublisher

            self._publisher = StatusPublisher(client, self._workers)
        self._workers.wake("the API client")

    def _start_label(self) -> None:
        client = self._client()
        from nvdp.cluster.node_label import NodeLabel

        self._label = NodeLabel(client, self._options.node_label, self._workers)
        self._workers.wake("the API client")
