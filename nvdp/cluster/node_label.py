"""Follows one label of this node. An outage leaves the last answer standing."""

import logging
import time
from contextlib import closing

from nvdp.cluster.api import Api
from nvdp.support.errors import NvdpError
from nvdp.support.threads import Workers

log = logging.getLogger(__name__)
_LONGEST_PAUSE = 10.0


class NodeLabel:
    def __init__(self, node: str, label: str, workers: Workers) -> None:
        self._node, self._label, self._workers = node, label, workers
        self._value: str | None = None
        workers.start("node-label", self._run)

    def value(self) -> str | None:
        """Empty if the node has no such label; None until the API server has said."""
        return self._value

    def _run(self) -> None:
        delay, reported = 0.0, None
        while True:
            try:
                with closing(Api()) as api:  # a new client reads the token anew
                    for node in api.follow_node(self._node):
                        delay = 0.0
                        self._set((node["metadata"].get("labels") or {}).get(self._label, ""))
            except NvdpError as error:
                if str(error) != reported:
                    log.warning(
                        "cannot follow the label %s, so the config stays as it is: %s", self._label, error
                    )
                reported = str(error)
            delay = min(2 * delay or 1.0, _LONGEST_PAUSE)
            time.sleep(delay)

    def _set(self, value: str) -> None:
        if value != self._value:
            log.info("the node's label %s is %s", self._label, value or "not set")
            self._value = value
            self._workers.wake()
