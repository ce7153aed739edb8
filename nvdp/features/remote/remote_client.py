"""This module sends one request to a node's daemon through the Node's annotations, and waits for the answer.

It is the command's end of `remote_requests`. However it ends, it removes what it has put on the Node.
"""

import secrets
import time
from contextlib import suppress

from nvdp.features.remote import remote_requests
from nvdp.features.remote.remote_requests import ANSWER_PREFIX, REQUEST_PREFIX
from nvdp.features.switches import REMOTE_COMMANDS
from nvdp.kube import annotation
from nvdp.kube.client.api import NODES, Api, NotFound
from nvdp.kube.objects import ApiNode
from nvdp.support.errors import InputError, MachineError, NvdpError, one_line

_TAKE_SECONDS = 8.0
_ANSWER_SECONDS = 40.0  # closing a slow driver takes the longest
_POLL_SECONDS = 0.2


class NotTaken(MachineError):
    def __init__(self, why: str) -> None:
        super().__init__(f"nothing was done, since {why}")
        self.why = why


def exchange(api: Api, node_name: str, line: bytes) -> bytes:
    node = read_node(api, node_name)
    if node.is_down:
        raise MachineError(
            f"{node_name} is not ready, so its daemon cannot answer; bring the node back first"
        )
    request_id = secrets.token_hex(8)
    request_key, answer_key = REQUEST_PREFIX + request_id, ANSWER_PREFIX + request_id

    def annotate(changes: dict[str, str | None]) -> ApiNode:
        return api.patch(NODES, node_name, {"metadata": {"annotations": changes}})

    try:
        annotate({request_key: remote_requests.encode(line, time.time())})
        node = _await_answer(api, node_name, answer_key, _TAKE_SECONDS, is_taken_enough=True)
        if answer_key not in node.metadata.annotations:
            # The Node as this write leaves it says for certain whether the daemon came first.
            node = annotate({request_key: None})
            if answer_key not in node.metadata.annotations:
                raise NotTaken(_why_not_taken(node))
        if not node.metadata.annotations[answer_key]:
            node = _await_answer(api, node_name, answer_key, _ANSWER_SECONDS, is_taken_enough=False)
        if answer := node.metadata.annotations.get(answer_key):
            return answer.encode()
        raise MachineError(
            f"the daemon on {node_name} took the request but has not answered, so it may have been done; "
            f"see `nvdp status --on {node_name}` and its log"
        )
    finally:
        with suppress(NvdpError):  # the daemon removes what is left
            annotate({request_key: None, answer_key: None})


def read_node(api: Api, name: str) -> ApiNode:
    try:
        return api.get(NODES, None, name)
    except NotFound:
        raise InputError(f"the cluster has no Node {name}; `kubectl get nodes` lists them") from None


def _await_answer(api: Api, node_name: str, key: str, seconds: float, *, is_taken_enough: bool) -> ApiNode:
    """It polls, so that the user needs no right to watch."""
    deadline = time.monotonic() + seconds
    while True:
        time.sleep(_POLL_SECONDS)
        node = read_node(api, node_name)
        answer = node.metadata.annotations.get(key)
        if answer or (is_taken_enough and answer is not None) or time.monotonic() >= deadline:
            return node


def _why_not_taken(node: ApiNode) -> str:
    silence = f"no daemon on {node.name} took the request in {_TAKE_SECONDS:.0f} s"
    switch = f"set the chart value {REMOTE_COMMANDS.chart_value}=true (the flag {REMOTE_COMMANDS.flag})"
    publication = annotation.read(node)
    if publication.status is None:
        return f"{silence}; check that nvdp runs there, {switch}"
    if publication.problem:
        return f"{silence}: {publication.problem}; look at nvdp's pod on that node"
    refusals = [warning.message for warning in publication.status.warnings if warning.code == "ApiForbidden"]
    if refusals:
        return f"{silence}; it reports: {one_line('; '.join(refusals))}"
    version = one_line(publication.status.nvdp)
    return (
        f"{silence}, though nvdp {version} runs there; {switch}. If it is on, the daemon is busy: try again"
    )
