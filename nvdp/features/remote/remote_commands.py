"""This module takes requests from the Node's annotations, and writes the daemon's answers there.

It lets an operator run a node's commands with `--on NODE` and no exec. `remote_requests` has the rules.
"""

import logging
import time
from collections.abc import Mapping
from http import HTTPStatus

from nvdp.features.feature import Feature, Responder
from nvdp.features.remote import remote_requests
from nvdp.features.remote.remote_requests import (
    ANSWER_PREFIX,
    MOST_ANSWER_BYTES,
    REQUEST_PREFIX,
    TAKEN,
    NewRequest,
)
from nvdp.features.switches import REMOTE_COMMANDS
from nvdp.kube.client.api import ApiFailure
from nvdp.kube.client.own_node import OwnNode
from nvdp.kube.objects import ApiNode
from nvdp.support.errors import one_line
from nvdp.support.pacing import Backoff
from nvdp.support.workers import NEVER, Clock, Workers

log = logging.getLogger(__name__)

_PURPOSE = REMOTE_COMMANDS.purpose("take commands that are sent with --on")
_BACKOFF = Backoff(first_seconds=0.25, longest_seconds=5.0)
_CONFLICT_SECONDS = 0.05
_MOST_LOGGED_CHARACTERS = 400
_NO_ROOM = "the answer does not fit on the Node; try again, or run this in nvdp's pod without --on"


class RemoteFeature(Feature):
    def take_commands(self, responder: Responder) -> None:
        RemoteCommands(self.host.own_node, self.host.workers, responder)


class RemoteCommands:
    def __init__(
        self, own_node: OwnNode, workers: Workers, responder: Responder, unix_time: Clock = time.time
    ) -> None:
        self._node = own_node
        self._responder = responder
        self._unix_time = unix_time
        self._watched: dict[str, str] = {}  # the requests and answers that the watch last showed
        self._answers_seen_at: dict[str, float] = {}
        self._unsent: dict[str, str] = {}  # an answer must outlast a failed write
        self._job = workers.side_job("remote-commands", self._serve, _BACKOFF)
        own_node.follow_node(_PURPOSE, self._on_node)

    def _on_node(self, node: ApiNode, _is_news: bool) -> None:
        watched = _remote_annotations(node)
        if watched != self._watched:
            self._watched = watched
            self._job.wake()

    def _serve(self, now: float) -> float:
        self._send_answers()
        if not self._watched:
            self._answers_seen_at = {}
            return NEVER
        node = self._node.get(_PURPOSE)  # the watch may lag, and a request is taken from one exact version
        step = remote_requests.step(self._answers_seen_at, _remote_annotations(node), now, self._unix_time())
        self._answers_seen_at = step.answers_seen_at
        changes: dict[str, str | None] = dict.fromkeys(step.leftovers)
        for request in step.new:
            changes |= {REQUEST_PREFIX + request.id: None, ANSWER_PREFIX + request.id: TAKEN}
        if changes and not self._annotate(changes, node.metadata.resource_version):
            return now + _CONFLICT_SECONDS
        for request in step.new:
            self._unsent[ANSWER_PREFIX + request.id] = self._answer(request)
        self._send_answers()
        return step.due_at

    def _answer(self, request: NewRequest) -> str:
        if request.refusal:
            log.warning("refusing the remote request %s: %s", request.id, request.refusal)
            return self._responder.refuse(request.refusal)
        text = one_line(request.line[:_MOST_LOGGED_CHARACTERS].decode(errors="replace"))
        log.info("remote request %s: %s", request.id, text)
        answer = self._responder.answer(request.line)
        return answer if len(answer) <= MOST_ANSWER_BYTES else self._responder.refuse(_NO_ROOM)

    def _annotate(self, annotations: Mapping[str, str | None], version: str = "") -> bool:
        """None removes a key. With a resourceVersion, it says False if the Node has changed since."""
        metadata = {"annotations": annotations} | ({"resourceVersion": version} if version else {})
        expect = ("Conflict",) if version else ()
        try:
            self._node.patch_status(_PURPOSE, {"metadata": metadata}, expect=expect)
        except ApiFailure as failure:
            if failure.answer.reason not in expect:
                raise
            return False
        return True

    def _send_answers(self) -> None:
        for key, answer in list(self._unsent.items()):
            try:
                self._annotate({key: answer})
            except ApiFailure as failure:
                if failure.status != HTTPStatus.UNPROCESSABLE_ENTITY:
                    raise
                del self._unsent[key]  # it would never fit, and must not hold up later requests
                self._annotate({key: self._responder.refuse(_NO_ROOM)})
                continue
            del self._unsent[key]


def _remote_annotations(node: ApiNode) -> dict[str, str]:
    return {
        key: text for key, text in node.metadata.annotations.items() if remote_requests.is_remote_key(key)
    }
