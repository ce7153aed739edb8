import time

import pytest

from nvdp.cluster import fence as fence_module
from nvdp.cluster.fence import Fence
from nvdp.model import Claim
from nvdp.planning import fence as proof
from tests.cluster.node_api import DOWN, container, pod
from tests.support.waiting import eventually, steadily

GPU = "nvidia.com/gpu"
T4 = "nvidia.com/t4"
OPEN = frozenset()
CLOSED = frozenset({GPU})
COUNTS = {GPU: (4, 4), T4: (2, 2)}
T4_RETIRED = {T4: (0, 0)}


@pytest.fixture
def fence(node_api, own_node, workers, monkeypatch):
    """Serving COUNTS, with a shorter wait for the scheduler."""
    monkeypatch.setattr(proof, "SCHEDULER_SECONDS", 0.2)
    monkeypatch.setattr(fence_module, "_LIST_AGAIN_SECONDS", 0.2)
    fence = Fence(own_node, workers)
    eventually(lambda: len(node_api.watches), 1)
    fence.apply(COUNTS, OPEN, ())
    fence.flush(10)
    assert node_api.counts() == {"gpu": "4", "t4": "2"}
    return fence


def verdict_of(fence):
    return lambda: fence.verdict([GPU])


def test_counts_are_written_as_they_change_and_an_idle_fence_asks_nothing(node_api, fence):
    fence.apply({GPU: (8000, 7000)} | T4_RETIRED, OPEN, ())
    eventually(node_api.counts, {"gpu": "7k", "t4": "0"})
    assert node_api.counts("capacity") == {"gpu": "8k", "t4": "0"}
    fence.flush(10)
    time.sleep(0.2)
    node_api.requests.clear()
    fence.apply({GPU: (8000, 7000)} | T4_RETIRED, OPEN, (Claim(GPU, "a", "default/new"),))
    node_api.patch_node({"metadata": {"labels": {"any": "change"}}})
    steadily(lambda: node_api.requests, [], 0.4)


def test_retired_name_that_the_kubelet_left_behind_is_cleared_on_request(node_api, fence, monkeypatch):
    monkeypatch.setattr("nvdp.cluster.fence._MEND_SECONDS", 0)
    fence.apply(COUNTS | T4_RETIRED, OPEN, ())
    fence.flush(10)
    left_behind = {"nvidia.com/t4": "1"}
    node_api.patch_node({"status": {"capacity": left_behind, "allocatable": left_behind}})
    steadily(node_api.counts, {"gpu": "4", "t4": "1"}, 0.3)
    fence.write_again()
    eventually(lambda: (node_api.counts(), node_api.counts("capacity")), ({"gpu": "4", "t4": "0"},) * 2)


@pytest.mark.parametrize("status", [None, 409], ids=["idle", "a write is being retried"])
def test_name_that_another_plugin_has_taken_keeps_that_plugins_count(node_api, fence, status):
    if status:
        node_api.fail(status, only="patch nodes/status")
        node_api.requests.clear()
        fence.apply(COUNTS | {T4: (2, 1)}, OPEN, ())
        eventually(lambda: bool(node_api.writes()))
    fence.apply({GPU: (4, 3)}, OPEN, ())
    node_api.recover()
    fence.write_again()
    eventually(node_api.counts, {"gpu": "3", "t4": "2"})
    steadily(node_api.counts, {"gpu": "3", "t4": "2"}, 0.3)


def test_closed_name_drains_once_every_bound_pod_is_admitted(node_api, fence, workers):
    node_api.pods = [pod("slow", container(gpu=1)), pod("untouched", container(t4=1))]
    fence.apply(COUNTS, CLOSED, ())
    eventually(node_api.counts, {"gpu": "0", "t4": "2"})
    assert node_api.counts("capacity") == {"gpu": "4", "t4": "2"}
    steadily(verdict_of(fence), "waiting")
    workers.wait(0)

    fence.apply(COUNTS, CLOSED, (Claim(GPU, "a", "default/slow", "main", listed=True),))
    assert workers.wait(10) == {"the fence"}
    assert fence.verdict([GPU]) == "drained"
    assert fence.verdict([GPU, T4]) == "waiting"

    fence.apply({GPU: (2, 2), T4: (2, 2)}, OPEN, ())
    assert fence.verdict([GPU]) == "waiting"
    eventually(node_api.counts, {"gpu": "2", "t4": "2"})


def test_pod_that_goes_away_unadmitted_ends_the_wait(node_api, fence):
    node_api.pods = [pod("slow", container(gpu=1))]
    fence.apply(COUNTS, CLOSED, ())
    eventually(lambda: bool(node_api.made("list pods")))
    node_api.pods = []
    eventually(verdict_of(fence), "drained")


def test_kubelets_tick_closes_the_name_again_and_restarts_the_wait(node_api, fence):
    fence.apply(COUNTS, CLOSED, ())
    eventually(verdict_of(fence), "drained")
    node_api.pods = [pod("slipped-in", container(gpu=1))]
    node_api.kubelet_writes(gpu=4)
    eventually(lambda: node_api.counts()["gpu"], "0")
    steadily(verdict_of(fence), "waiting")
    node_api.pods = []
    eventually(verdict_of(fence), "drained")


def test_verdict_waits_for_an_update_of_the_kubelet_that_may_be_due(node_api, fence):
    node_api.kubelet_writes(heartbeat_age=200, gpu=4)
    fence.apply(COUNTS, CLOSED, ())
    eventually(lambda: bool(node_api.made("list pods")))
    steadily(verdict_of(fence), "waiting")
    node_api.kubelet_writes(gpu=4)
    eventually(verdict_of(fence), "drained", 8)


def test_tick_that_the_watch_misses_is_found_before_the_verdict(node_api, fence):
    node_api.is_watch_silent = True
    node_api.fail(only="list pods", is_slow=True)
    fence.apply(COUNTS, CLOSED, ())
    eventually(lambda: bool(node_api.made("list pods")))
    node_api.kubelet_writes(gpu=4)
    node_api.recover()
    eventually(verdict_of(fence), "drained")
    assert node_api.counts()["gpu"] == "0"
    assert node_api.made("list pods")[-1].at - node_api.writes()[-1].at >= proof.SCHEDULER_SECONDS


def test_slow_list_of_pods_does_not_delay_a_faults_count(node_api, fence, own_node):
    node_api.fail(only="list pods", is_slow=True)
    fence.apply(COUNTS, CLOSED, ())
    eventually(lambda: bool(node_api.made("list pods")))
    fence.apply(COUNTS | {T4: (2, 1)}, CLOSED, ())
    eventually(node_api.counts, {"gpu": "0", "t4": "1"})
    assert own_node.error_counts() == {}  # the list has not timed out yet


def test_kubelets_stale_update_is_mended_but_its_lasting_opinion_stands(node_api, fence, monkeypatch):
    monkeypatch.setattr(fence_module, "_MEND_SECONDS", 1.0)
    fence.apply({GPU: (4, 3)} | T4_RETIRED, OPEN, ())
    fence.flush(10)
    node_api.kubelet_writes(gpu=4, t4=2)
    eventually(node_api.counts, {"gpu": "3", "t4": "0"})
    for _ in range(4):
        time.sleep(0.3)
        node_api.kubelet_writes(t4=2)  # another plugin serves that name now
    steadily(node_api.counts, {"gpu": "3", "t4": "2"}, 0.3)


@pytest.mark.parametrize(("status", "only"), [(DOWN, ""), (403, "list pods")])
def test_fence_is_unreachable_when_retries_fail_and_works_again_afterwards(node_api, fence, status, only):
    node_api.fail(status, only=only)
    fence.apply(COUNTS, CLOSED, ())
    eventually(verdict_of(fence), "unreachable")
    fence.apply(COUNTS, OPEN, ())
    node_api.recover()
    assert fence.verdict([GPU]) == "waiting"
    fence.apply(COUNTS, CLOSED, ())
    assert fence.verdict([GPU]) == "waiting"
    eventually(verdict_of(fence), "drained")


def test_busy_server_is_waited_for_with_growing_pauses(node_api, fence):
    node_api.fail(409, only="patch nodes/status")
    node_api.requests.clear()
    fence.apply(COUNTS, CLOSED, ())
    eventually(lambda: len(node_api.writes()) >= 4)
    steadily(verdict_of(fence), "waiting", 0.2)
    node_api.recover()
    eventually(verdict_of(fence), "drained")
    times = [request.at for request in node_api.writes()]
    assert all(times[n + 1] - times[n] >= 0.125 * 2**n for n in range(4))
