import logging
import random
import subprocess
import sys
import time

import pytest

from nvdp.cluster import own_node as own_node_module
from nvdp.cluster.node_label import NodeLabel
from nvdp.cluster.own_node import ApiFailure, Feature, OwnNode
from nvdp.planning.fence import BoundPod, ContainerRequest
from nvdp.support.pacing import Backoff, RateLimit
from tests.cluster.node_api import DOWN, container, pod
from tests.support.waiting import eventually

FEATURE = Feature("do the job", "job.enabled=true")


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_pods_of_this_node_are_read_with_their_quantities_and_kinds_of_container(node_api, own_node):
    inits = [container("prepare", gpu=2), container("sidecar", "Always", gpu=1)]
    node_api.pods = [
        pod("a", container(gpu="1k"), {"name": "bare"}, init=inits, startTime="2026-01-01T00:00:00Z"),
        pod("b", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"}, phase="Failed"),
        pod("elsewhere", container(gpu=1), node="node-2"),
    ]
    requests = (
        ContainerRequest("main", {"nvidia.com/gpu": 1000}),
        ContainerRequest("bare", {}),
        ContainerRequest("prepare", {"nvidia.com/gpu": 2}, is_plain_init=True),
        ContainerRequest("sidecar", {"nvidia.com/gpu": 1}),
    )
    assert own_node.pods(FEATURE) == [
        BoundPod("default", "a", "uid-a", requests, is_acknowledged=True),
        BoundPod("default", "b", "uid-b", is_finished=True, is_being_deleted=True),
    ]


def test_rotated_token_is_read_with_no_failure(node_api, own_node):
    own_node.get(FEATURE)
    node_api.rotate_token("second")
    assert own_node.get(FEATURE)["metadata"]["name"] == "node-1"
    assert own_node.error_counts() == {}


def test_missing_right_is_logged_once_and_shown_until_that_right_works(node_api, own_node, caplog):
    node_api.fail(403, only="list pods")
    for _ in range(3):
        with pytest.raises(ApiFailure):
            own_node.pods(FEATURE)
        own_node.get(FEATURE)
    (problem,) = own_node.problems()
    assert problem.code == "ApiForbidden"
    assert "may not list pods; set the chart value job.enabled=true" in problem
    assert warnings(caplog) == [problem]
    assert own_node.error_counts() == {"403": 3}
    node_api.recover()
    own_node.pods(FEATURE)
    assert own_node.problems() == ()


def test_outage_is_logged_once_however_it_shows(node_api, own_node, caplog):
    for status in (DOWN, 503, 500):
        node_api.fail(status)
        with pytest.raises(ApiFailure):
            own_node.get(FEATURE)
    assert [problem.code for problem in own_node.problems()] == ["ApiUnavailable"]
    assert len(warnings(caplog)) == 1
    assert own_node.error_counts() == {"unreachable": 1, "503": 1, "500": 1}


def test_wrong_node_name_and_missing_credentials_name_their_fix(node_api, workers, monkeypatch, tmp_path):
    misnamed = OwnNode("node/2?", workers)
    with pytest.raises(ApiFailure):
        misnamed.get(FEATURE)
    assert "give --node-name" in misnamed.problems()[0]

    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    anonymous = OwnNode("node-1", workers)
    with pytest.raises(ApiFailure):
        anonymous.get(FEATURE)
    assert "mount the pod's service account" in anonymous.problems()[0]


def test_retry_after_holds_back_that_resource_alone(node_api, own_node):
    node_api.fail(429, only="list pods", retry_after=1)
    with pytest.raises(ApiFailure):
        own_node.pods(FEATURE)
    node_api.recover()
    own_node.get(FEATURE)
    own_node.pods(FEATURE)
    refused, other, retried = node_api.requests
    assert other.at - refused.at < 1 <= retried.at - refused.at


@pytest.mark.parametrize("as_event", [True, False], ids=["in the stream", "as the status"])
def test_410_on_the_watch_is_routine(node_api, own_node, workers, caplog, as_event):
    if not as_event:
        node_api.fail(410, only="watch nodes")
    label = NodeLabel(own_node, "size", workers)
    eventually(lambda: bool(node_api.watches if as_event else node_api.made("watch nodes")))
    node_api.send_to_watches({"type": "ERROR", "object": {"kind": "Status", "code": 410}})
    eventually(lambda: node_api.watches, [])
    node_api.patch_node({"metadata": {"labels": {"size": "large"}}})
    eventually(label.value, "large")
    assert warnings(caplog) == []
    assert own_node.problems() == ()
    assert own_node.error_counts() == {}


def test_watch_whose_connection_has_died_is_replaced(node_api, own_node, workers, monkeypatch):
    monkeypatch.setattr(own_node_module, "_WATCH_SECONDS", 0)
    monkeypatch.setattr(own_node_module, "_REQUEST_SECONDS", 0.5)
    node_api.is_watch_silent = True
    label = NodeLabel(own_node, "size", workers)
    eventually(lambda: len(node_api.watches), 1)
    node_api.patch_node({"metadata": {"labels": {"size": "large"}}})
    eventually(label.value, "large")


def test_subscribers_share_one_watch(node_api, own_node, workers):
    node_api.patch_node({"metadata": {"labels": {"size": "large"}}})
    first = NodeLabel(own_node, "size", workers)
    eventually(first.value, "large")
    assert NodeLabel(own_node, "colour", workers).value() == ""
    eventually(lambda: len(node_api.made("watch nodes")), 1)


def test_missing_extra_names_the_fix():
    script = "import sys; sys.modules['lightkube'] = None; import nvdp.cluster.own_node"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "MachineError: the API server needs nvdp's `cluster` extra" in result.stderr


def test_backoff_grows_to_its_limit_with_jitter_and_starts_over():
    random.seed(1)
    backoff = Backoff(first_seconds=1, longest_seconds=8)
    delays = [backoff.next_delay() for _ in range(6)]
    assert all(top / 2 <= delay <= top for delay, top in zip(delays, (1, 2, 4, 8, 8, 8), strict=True))
    assert len(set(delays)) == 6
    backoff.reset()
    assert backoff.next_delay() <= 1


def test_rate_limit_allows_a_burst_and_then_one_write_in_each_interval():
    limit = RateLimit(burst=3, interval_seconds=10)
    now = float(int(time.monotonic()))
    times = []
    for _ in range(5):
        times.append(max(now, limit.allowed_at))
        limit.spend(times[-1])
    assert [at - now for at in times] == [0, 0, 0, 10, 20]
