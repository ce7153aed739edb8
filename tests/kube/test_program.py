import logging
import random
import subprocess
import sys
import time

import pytest

from nvdp.features.node_label import NodeLabel
from nvdp.kube.client.api import ApiFailure
from nvdp.kube.client.own_node import OwnNode
from nvdp.kube.purpose import Purpose
from nvdp.support.pacing import Backoff, RateLimit
from tests.support.api_node import container, pod
from tests.support.api_server import DOWN
from tests.support.virtual_time import VirtualWorkers

PURPOSE = Purpose("do the job", "job.enabled=true")


@pytest.fixture
def workers():
    return VirtualWorkers()


@pytest.fixture
def own_node(node_api, workers):
    return node_api.own_node(workers)


def warnings(caplog):
    return [record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING]


def test_pods_of_this_node_are_read_with_their_quantities_and_kinds_of_container(node_api, own_node):
    inits = [container("prepare", gpu=2), container("sidecar", "Always", gpu=1)]
    node_api.objects["pods"] = [
        pod("a", container(gpu="1k"), {"name": "bare"}, init=inits, startTime="2026-01-01T00:00:00Z"),
        pod("b", metadata={"deletionTimestamp": "2026-01-01T00:00:00Z"}, phase="Failed"),
        pod("elsewhere", container(gpu=1), node="node-2"),
    ]
    a, b = own_node.list_pods(PURPOSE)
    assert (a.metadata.uid, a.spec.requests(), a.has_ended) == ("uid-a", {"nvidia.com/gpu": 1001}, False)
    assert (a.status.start_time, b.metadata.deletion_timestamp) == ("2026-01-01T00:00:00Z",) * 2
    assert b.has_ended


def test_odd_pod_costs_only_itself(node_api, own_node):
    node_api.objects["pods"] = [
        pod("huge", container(gpu="1e30")),
        pod("spoilt", {"name": 7}),
        pod("a", container(gpu=1)),
    ]
    assert [pod.metadata.name for pod in own_node.list_pods(PURPOSE)] == ["huge", "a"]


def test_write_that_keeps_failing_is_logged_once_while_reads_work(node_api, own_node, caplog):
    caplog.set_level(logging.INFO, "nvdp")
    node_api.fail(500, only="patch nodes/status")
    for _ in range(3):
        with pytest.raises(ApiFailure):
            own_node.patch_status(PURPOSE, {})
        own_node.get(PURPOSE)
    assert [record.levelname for record in caplog.records if record.name.startswith("nvdp")] == ["WARNING"]


def test_missing_right_is_logged_once_and_shown_until_that_right_works(node_api, own_node, caplog):
    node_api.fail(403, only="list pods")
    for _ in range(3):
        with pytest.raises(ApiFailure):
            own_node.list_pods(PURPOSE)
        own_node.get(PURPOSE)
    (problem,) = own_node.client.problems()
    assert problem.code == "ApiForbidden"
    assert "may not list pods; set the chart value job.enabled=true" in problem.message
    assert warnings(caplog) == [problem.message]
    assert own_node.client.error_counts() == {"403": 3}
    node_api.recover()
    own_node.list_pods(PURPOSE)
    assert own_node.client.problems() == ()


def test_outage_is_logged_once_however_it_shows(node_api, own_node, caplog):
    for status in (DOWN, 503, 500):
        node_api.fail(status)
        with pytest.raises(ApiFailure):
            own_node.get(PURPOSE)
    assert [problem.code for problem in own_node.client.problems()] == ["ApiUnavailable"]
    assert len(warnings(caplog)) == 1
    assert own_node.client.error_counts() == {"unreachable": 1, "503": 1, "500": 1}


def test_wrong_node_name_and_missing_credentials_name_their_fix(node_server, workers, monkeypatch, tmp_path):
    misnamed = OwnNode("node/2?", workers)
    with pytest.raises(ApiFailure):
        misnamed.get(PURPOSE)
    assert "give --node-name" in misnamed.client.problems()[0].message

    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "absent"))
    anonymous = OwnNode("node-1", workers)
    with pytest.raises(ApiFailure):
        anonymous.get(PURPOSE)
    assert "set KUBECONFIG" in anonymous.client.problems()[0].message


def test_retry_after_holds_back_that_resource_alone(node_api, own_node, workers):
    node_api.fail(429, only="list pods", retry_after=10)
    for seconds in (9.9, 3):
        with pytest.raises(ApiFailure):
            own_node.list_pods(PURPOSE)
        node_api.recover()
        own_node.get(PURPOSE)
        workers.advance(seconds)
    own_node.list_pods(PURPOSE)
    assert [request.right for request in node_api.requests] == ["list pods", *["get nodes"] * 2, "list pods"]


def test_subscribers_share_one_watch(node_api, own_node, workers):
    node_api.patch_node({"metadata": {"labels": {"size": "large"}}})
    labels = [NodeLabel(own_node, label, workers).value() for label in ("size", "colour")]
    assert (labels, len(node_api.watchers)) == (["large", ""], 1)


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
