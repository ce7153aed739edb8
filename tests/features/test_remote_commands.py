"""The daemon's end of --on, in virtual time."""

import pytest

from nvdp.features.remote.remote_commands import RemoteCommands, Responder
from nvdp.features.remote.remote_requests import encode
from tests.support.api_server import DOWN
from tests.support.virtual_time import VirtualWorkers

PATCH = "patch nodes/status"


class Answering:
    def __init__(self, node_api):
        self.done = []
        self.while_working = lambda: None
        self.reply = "done"
        self._api = node_api
        self._workers = VirtualWorkers()
        self.own_node = node_api.own_node(self._workers)
        responder = Responder(self._answer, lambda problem: f"refused: {problem}")
        RemoteCommands(self.own_node, self._workers, responder, unix_time=self._workers.clock)

    def _answer(self, line):
        self.done.append(line)
        self.while_working()
        return self.reply

    def send(self, request_id, text=None, age=0):
        text = text or encode(f'"{request_id}"'.encode(), self._workers.now - age)
        self._api.patch_node({"metadata": {"annotations": {f"nvdp.local/request-{request_id}": text}}})
        return self

    def after(self, seconds):
        self._workers.advance(seconds)
        assert self._workers.failures() == []
        return {key.removeprefix("nvdp.local/"): text for key, text in self._api.annotations().items()}


def test_two_requests_are_both_answered_once_and_uncollected_answers_go(node_api):
    daemon = Answering(node_api).send("a").send("b")
    assert daemon.after(1) == {"answer-a": "done", "answer-b": "done"}
    assert daemon.send("a").after(1) == {"answer-a": "done", "answer-b": "done"}
    assert daemon.after(61) == {}
    assert daemon.done == [b'"a"', b'"b"']
    daemon.after(1)
    node_api.requests.clear()
    daemon.after(3600)
    assert node_api.requests == []


@pytest.mark.parametrize(
    ("sent", "words"),
    [
        ({"age": 61}, "expired: by the node's clock it is 61 s old"),
        ({"age": -300}, "dated 300 s ahead"),
        ({"text": '{"version": 2, "sentAt": 1000}'}, "its own version"),
        ({"text": "[" * 100_000}, "cannot read"),
        ({"text": "cordon 0"}, "cannot read"),
    ],
    ids=["old", "early", "newer", "deep", "not JSON"],
)
def test_expired_or_unreadable_request_is_refused(node_api, sent, words):
    daemon = Answering(node_api).send("a", **sent)
    ((key, answer),) = daemon.after(1).items()
    assert (key, words in answer, daemon.done) == ("answer-a", True, [])


def test_request_that_is_withdrawn_as_the_daemon_reads_it_is_not_carried_out(node_api):
    daemon = Answering(node_api).send("a")
    get = daemon.own_node.get

    def get_and_withdraw(feature):
        node = get(feature)
        node_api.patch_node({"metadata": {"annotations": {"nvdp.local/request-a": None}}})
        return node

    daemon.own_node.get = get_and_withdraw
    assert (daemon.after(5), daemon.done, daemon.own_node.client.problems()) == ({}, [], ())


def test_nothing_is_done_until_it_is_taken_and_an_answer_outlasts_an_outage(node_api):
    node_api.fail(403, only=PATCH)
    daemon = Answering(node_api).send("a")
    daemon.after(5)
    assert daemon.done == []
    assert "remoteCommands.enabled=true" in daemon.own_node.client.problems()[0].message
    node_api.recover()
    daemon.while_working = lambda: node_api.fail(DOWN)
    assert daemon.after(20) == {"answer-a": ""}

    node_api.recover()
    successor = Answering(node_api)
    assert (successor.after(1), successor.done) == ({"answer-a": ""}, [])
    assert (daemon.after(6), daemon.done) == ({"answer-a": "done"}, [b'"a"'])


@pytest.mark.parametrize(("size", "others"), [(100_000, 0), (90_000, 200_000)])
def test_answer_that_does_not_fit_says_so_and_holds_up_no_other(node_api, size, others):
    node_api.patch_node({"metadata": {"annotations": {"example.com/large": "x" * others}}})
    daemon = Answering(node_api)
    daemon.reply = "x" * size
    assert "does not fit" in daemon.send("a").after(1)["answer-a"]
    daemon.reply = "done"
    assert daemon.send("b").after(1)["answer-b"] == "done"
