"""Watches over a real socket, since the ways in which a connection ends are what is under test."""

import logging
import socket

import pytest

from nvdp.features.node_label import NodeLabel
from nvdp.kube.client import api, watch
from nvdp.kube.client.api import PODS
from nvdp.kube.client.own_node import OwnNode
from nvdp.kube.purpose import Purpose
from nvdp.support.pacing import Backoff
from tests.support.api_node import NODE, pod
from tests.support.api_server import CUT, DOWN
from tests.support.skipping_time import SkippingWorkers
from tests.support.waiting import eventually

PURPOSE = Purpose("do the job", "job.enabled=true")
SPOILT = pod("spoilt", {"name": 7})


class Following:
    def __init__(self, server, workers):
        self.node = OwnNode(NODE, workers)
        self.seen = []
        self._server = server
        self._workers = workers

    def start(self):
        watch.Watch(
            self.node.client.api(PURPOSE),
            PODS,
            lambda pods: self.seen.append([pod.metadata.name for pod in pods]),
            lambda change, pod: self.seen.append(f"{change} {pod.metadata.name}"),
            on_live=self.seen.append,
        ).start(self._workers)
        eventually(lambda: bool(self.seen[1:] and self._server.watchers))
        return self

    def end_watch(self, how):
        """After 20 s. It returns once the next one is open."""
        (old,) = self._server.watchers
        self._workers.skip(20)
        self._server.send_to_watches(how)
        eventually(lambda: len(self._server.watchers) == 1 and self._server.watchers[0] is not old)

    def asked(self):
        return [(request.verb, request.query.get("resourceVersion")) for request in self._server.requests]


@pytest.fixture
def workers(monkeypatch):
    monkeypatch.setattr(watch, "_BACKOFF", Backoff(0.02, 0.02))
    workers = SkippingWorkers()
    yield workers
    workers.stop()
    assert workers.failures() == []


@pytest.fixture
def following(node_server, workers):
    node_server.objects["pods"] = [pod("old")]
    return Following(node_server, workers)


@pytest.mark.parametrize("how", [CUT, None], ids=["by a load balancer", "by the server"])
def test_quiet_watch_that_is_ended_goes_on_from_its_bookmark_unnoticed(node_server, following, caplog, how):
    following.start()
    node_server.send_to_watches({"type": "BOOKMARK", "object": {"metadata": {"resourceVersion": "2"}}})
    following.end_watch(how)
    eventually(lambda: following.seen, [["old"], True, "ADDED old"])
    assert following.asked() == [("list", None), ("watch", "3"), ("watch", "2")]
    assert following.node.client.error_counts() == {}
    assert [record for record in caplog.records if record.levelno >= logging.WARNING] == []


def test_outage_costs_no_list_and_loses_no_change(node_server, following):
    following.start()
    node_server.fail(DOWN)
    eventually(lambda: bool(following.node.client.problems()))
    node_server.objects["pods"] = [pod("new")]
    node_server.recover()
    eventually(lambda: following.seen, [["old"], True, False, True, "ADDED new", "DELETED old"])
    assert following.node.client.problems() == ()


def test_expired_version_costs_one_list_and_is_no_failure(node_server, following):
    following.start()
    node_server.silent = {"pods"}
    node_server.objects["pods"] = [pod("new")]
    node_server.compact()
    following.end_watch(CUT)
    eventually(lambda: following.seen, [["old"], True, ["new"]])
    assert following.node.client.error_counts() == {}


def test_connection_that_stays_silent_past_a_bookmark_is_replaced(node_server, following, monkeypatch):
    monkeypatch.setattr(watch, "_SILENT_SECONDS", 0.5)
    node_server.silent = {"pods"}
    following.start()
    node_server.store("pods", pod("new"))
    eventually(lambda: "ADDED new" in following.seen)


def test_kernel_gives_up_on_a_dead_peer_within_30_seconds(following, monkeypatch):
    sockets, keep_alive = [], api._keep_alive
    monkeypatch.setattr(api, "_keep_alive", lambda each: (keep_alive(each), sockets.append(each)))
    following.start()
    options = socket.TCP_KEEPIDLE, socket.TCP_KEEPINTVL, socket.TCP_KEEPCNT
    idle, interval, count = (sockets[0].getsockopt(socket.IPPROTO_TCP, option) for option in options)
    assert sockets[0].getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE)
    assert idle + interval * count <= 30


def test_list_comes_in_pages_and_an_odd_object_costs_only_itself(node_server, following):
    names = [f"p{n}" for n in range(600)]
    node_server.objects["pods"] = [SPOILT, *map(pod, names)]
    following.start()
    node_server.store("pods", pod("p1", {"name": 7}))
    node_server.store("pods", pod("new", metadata={"annotations": {"note": "two\x85lines"}}))
    eventually(lambda: following.seen, [names, True, "DELETED p1", "ADDED new"])
    assert len(node_server.made("list pods")) == 2


def test_daemons_pods_come_from_one_cached_list_and_are_unknown_in_an_outage(node_server, following):
    seen = []
    following.node.follow_pods(PURPOSE, seen.append)
    following.node.follow_pods(PURPOSE, lambda _: None)
    eventually(lambda: bool(seen[-1] and node_server.watchers))
    node_server.objects["pods"] = [SPOILT, pod("elsewhere", node="node-2"), pod("new")]
    eventually(lambda: [pod.metadata.name for pod in seen[-1]], ["new"])
    following.end_watch(CUT)
    assert (None in seen[1:], following.asked()) == (False, [("list", "0"), ("watch", "3"), ("watch", "7")])
    node_server.fail(DOWN)
    eventually(lambda: seen[-1], None)


def test_daemon_follows_its_node_through_a_cut_with_no_right_to_list(node_server, following, workers):
    node_server.fail(403, only="list nodes")
    label = NodeLabel(following.node, "size", workers)
    eventually(lambda: len(node_server.watchers), 1)
    node_server.compact()
    following.end_watch(CUT)
    node_server.patch_node({"metadata": {"labels": {"size": "large"}}})
    eventually(label.value, "large")
    assert following.node.client.error_counts() == {}
