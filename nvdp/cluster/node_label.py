"""A label of the Node picks the config, and this module follows it.

An outage leaves the last answer standing, because a node without an answer is not a node without a label.
"""

import logging

from nvdp.cluster.own_node import ApiObject, Feature, OwnNode
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)


class NodeLabel:
    def __init__(self, own_node: OwnNode, label: str, workers: Workers) -> None:
        self._label = label
        self._workers = workers
        self._value: str | None = None
        job = f"follow the label {label}, so the config stays as it is"
        own_node.subscribe(Feature(job, chart_value="config.map or config.name"), self._on_node)

    def value(self) -> str | None:
        """Empty if the node has no such label; None until the API server has said."""
        return self._value

    def _on_node(self, node: ApiObject) -> None:
        value = node["metadata"].get("labels", {}).get(self._label, "")
        if value != self._value:
            log.info("the node's label %s is %s", self._label, value or "not set")
            self._value = value
            self._workers.wake("the node's label")
