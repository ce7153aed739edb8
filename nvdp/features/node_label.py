"""This module follows the label of the Node that picks the config.

An outage leaves the last answer standing, because a node without an answer is not a node without a label.
"""

import logging

from nvdp.kube.client.own_node import OwnNode
from nvdp.kube.objects import ApiNode
from nvdp.kube.purpose import Purpose
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)


class NodeLabel:
    def __init__(self, own_node: OwnNode, label: str, workers: Workers) -> None:
        self._label = label
        self._workers = workers
        self._value: str | None = None
        job = f"follow the label {label}, so the config stays as it is"
        own_node.follow_node(Purpose(job, chart_value="config.map or config.name"), self._on_node)

    def value(self) -> str | None:
        """Empty if the node has no such label; None until the API server has said."""
        return self._value

    def _on_node(self, node: ApiNode, _is_news: bool) -> None:
        value = node.metadata.labels.get(self._label, "")
        if value != self._value:
            log.info("the node's label %s is %s", self._label, value or "not set")
            self._value = value
            self._workers.wake("the node's label")
