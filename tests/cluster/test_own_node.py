import logging
import random
import subprocess
import sys
import time

import pytest

from nvdp.features.node_label import NodeLabel
from nvdp.kube.client.own_node import ApiFailure, Feature, OwnNode, Timeouts
from nvdp.kube.client.watches import Watches
from nvdp.support.pacing import Backoff, RateLimit
from tests.cluster.node_api import DOWN, NODE, container, pod
from tests.support.virtual_time import VirtualWorkers
from tests.support.waiting import eventually

FEATURE = Feature("do the job", "job.enabled=true")


@pytest.fixture
def watches(own_node, workers):
    return Watches(own_node, workers)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_pods_of_this_node_are_read_with_their_quantities_and_kinds_of_container(node_api, own_node):
    inits = [container("prepare", gpu=2), container("sidecar", "Always", gpu=1)]
    node_api.pods = [
        pod("a", container(gpu="1k"), {"name": "bare"}, init=inits, startTime="2026-01-01T00:00:00Z"),
        pod("b", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"}, phase="Failed"),
        pod("elsewhere", container(gpu=1), node="node-2"),
    ]
    a, b = own_node.list_pods(FEATURE).pods
    assert (a.metadata.uid, a.spec.requests(), a.has_ended) == ("uid-a", {"nvidia.com/gpu": 1001}, False)
    assert (a.status.start_time, b.metadata.deletion_timestamp) == ("2026-01-01T00:00:00Z",) * 2
    assert b.has_ended


def test_odd_pod_costs_only_itself(node_api, own_node):
    node_api.pods = [
        pod("huge", container(gpu="1e30")),
        pod("spoilt", {"name": 7}),
        pod("a", container(gpu=1)),
    ]
    assert [pod.metadata.name for pod in own_node.list_pods(FEATURE).pods] == ["huge", "a"]


def test_one_watch_of_the_pods_serves_everyone_after_one_list_from_the_cache(node_api, watches):
    def names():
        return [pod.metadata.name for pod in watches.pods(FEATURE)]

    node_api.pods = [pod("old")]
    seen = []
    watches.follow_pods(FEATURE, seen.append)
    watches.follow_pods(FEATURE, lambda _: None)
    eventually(lambda: bool(seen[-1]))
    node_api.change_pod("ADDED", pod("spoilt", {"name": 7}))
    node_api.change_pod("ADDED", pod("new"))
    node_api.change_pod("DELETED", pod("old"))
    eventually(names, ["new"])
    asked = [(request.right, request.query["resourceVersion"]) for request in node_api.requests]
    assert asked == [("list pods", "0"), ("watch pods", "7")]
    node_api.fail(DOWN)
    eventually(lambda: seen[-1], None)


def test_role_with_only_list_gets_its_pods_with_no_warning_and_no_polling(node_api, caplog):
    workers = VirtualWorkers()
    watches = Watches(OwnNode(NODE, workers), workers)
    node_api.fail(403, only="watch pods")
    watches.follow_pods(FEATURE, lambda _: None)
    workers.advance(200)
    assert [request.right for request in node_api.requests] == ["list pods", "watch pods"]
    node_api.pods = [pod("new")]
    assert len(watches.pods(FEATURE)) == 1
    assert (warnings(caplog), watches.own_node.problems()) == ([], ())


def test_write_that_keeps_failing_is_logged_once_while_reads_work(node_api, own_node, caplog):
    caplog.set_level(logging.INFO, "nvdp")
    node_api.fail(500, only="patch nodes/status")
    for _ in range(3):
        with pytest.raises(ApiFailure):
            own_node.patch_status(FEATURE, {})
        own_node.get(FEATURE)
    assert [record.levelname for record in caplog.records if record.name.startswith("nvdp")] == ["WARNING"]


def test_rotated_token_is_read_with_no_failure(node_api, own_node):
    own_node.get(FEATURE)
    node_api.rotate_token("second")
    assert own_node.get(FEATURE).name == "node-1"
    assert own_node.error_counts() == {}


def test_missing_right_is_logged_once_and_shown_until_that_right_works(node_api, own_node, caplog):
    node_api.fail(403, only="list pods")
    for _ in range(3):
        with pytest.raises(ApiFailure):
            own_node.list_pods(FEATURE)
        own_node.get(FEATURE)
    (problem,) = own_node.problems()
    assert problem.code == "ApiForbidden"
    assert "may not list pods; set the chart value job.enabled=true" in problem.message
    assert warnings(caplog) == [problem.message]
    assert own_node.error_counts() == {"403": 3}
    node_api.recover()
    own_node.list_pods(FEATURE)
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
    assert "give --node-name" in misnamed.problems()[0].message

    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    anonymous = OwnNode("node-1", workers)
    with pytest.raises(ApiFailure):
        anonymous.get(FEATURE)
    assert "mount the pod's service account" in anonymous.problems()[0].message


def test_retry_after_holds_back_that_resource_alone(node_api):
    workers = VirtualWorkers()
    own_node = OwnNode(NODE, workers)
    node_api.fail(429, only="list pods", retry_after=10)
    for seconds in (9.9, 3):
        with pytest.raises(ApiFailure):
            own_node.list_pods(FEATURE)
        node_api.recover()
        own_node.get(FEATURE)
        workers.advance(seconds)
    own_node.list_pods(FEATURE)
    assert [request.right for request in node_api.requests] == ["list pods", *["get nodes"] * 2, "list pods"]


@pytest.mark.parametrize("as_event", [True, False], ids=["in the stream", "as the status"])
def test_410_on_the_watch_is_routine(node_api, own_node, watches, workers, caplog, as_event):
    if not as_event:
        node_api.fail(410, only="watch nodes")
    label = NodeLabel(watches, "size", workers)
    eventually(lambda: bool(node_api.watches if as_event else node_api.made("watch nodes")))
    node_api.send_to_watches({"type": "ERROR", "object": {"kind": "Status", "code": 410}})
    eventually(lambda: node_api.watches, [])
    node_api.patch_node({"metadata": {"labels": {"size": "large"}}})
    eventually(label.value, "large")
    assert warnings(caplog) == []
    assert own_node.problems() == ()
    assert own_node.error_counts() == {}


def test_watch_whose_connection_has_died_is_replaced(node_api, workers):
    watches = Watches(OwnNode(NODE, workers, Timeouts(request=0.5, watch=0)), workers)
    node_api.is_watch_silent = True
    label = NodeLabel(watches, "size", workers)
    eventually(lambda: len(node_api.watches), 1)
    node_api.patch_node({"metadata": {"labels": {"size": "large"}}})
    eventually(label.value, "large")


def test_subscribers_share_one_watch(node_api, watches, workers):
    node_api.patch_node({"metadata": {"labels": {"size": "large"}}})
    first = NodeLabel(watches, "size", workers)
    eventually(first.value, "large")
    assert NodeLabel(watches, "colour", workers).value() == ""
    eventually(lambda: len(node_api.made("watch nodes")), 1)


def test_missing_extra_names_the_fix():
    script = "import sys; sys.modules['lightkube'] = None; import nvdp.kube.client.own_node"
    result = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert "MachineError: the API server needs nvdp's `cluster` extra" in result.stderr


def test_backoff_grows_to_its_limit_with_jitter():
    random.seed(1)
    backoff = Backoff(first_seconds=1, longest_seconds=8)
    delays = [backoff.delay(failures) for failures in range(1, 7)]
    assert all(top / 2 <= delay <= top for delay, top in zip(delays, (1, 2, 4, 8, 8, 8), strict=True))
    assert len(set(delays)) == 6
    assert backoff.delay(10**6) <= 8


def test_rate_limit_allows_a_burst_and_then_one_write_in_each_interval():
    limit = RateLimit(burst=3, interval_seconds=10)
    now = float(int(time.monotonic()))
    times = []
    for _ in range(5):
        times.append(max(now, limit.allowed_at))
        limit.spend(times[-1])
    assert [at - now for at in times] == [0, 0, 0, 10, 20]
