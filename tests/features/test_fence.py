"""The fence's writes and its proof, against a modelled API server in virtual time."""

from itertools import pairwise

import pytest

from nvdp.features.fence.node_fence import NodeFence
from nvdp.features.fence.state import Serving
from nvdp.kube.client.own_node import OwnNode
from nvdp.model import Claim, Plan, Resource, Tokens
from nvdp.support.workers import Workers
from tests.support.api_model import ApiModel, bound_pod, container
from tests.support.api_node import NODE
from tests.support.virtual_time import VirtualWorkers
from tests.support.waiting import eventually

GPU = "nvidia.com/gpu"
T4 = "nvidia.com/t4"
COUNTS = {GPU: (4, 4), T4: (2, 2)}
SLOW = bound_pod("slow", container(gpu=1))
PATCH = "patch nodes/status"


def serving(counts, claims=(), own_names=(GPU, T4)):
    resources = {name: Resource(name, tokens=Tokens(*count)) for name, count in counts.items()}
    return Serving(Plan(resources=resources), resources, frozenset(own_names), tuple(claims), "run")


class Fenced:
    def __init__(self):
        self.workers = VirtualWorkers()
        self.api = ApiModel(self.workers.clock)

    def start(self):
        self.fence = NodeFence(self.api.connect(), self.workers, 15)
        return self.serve(COUNTS)

    def serve(self, *arguments, **options):
        self.fence.follow(serving(*arguments, **options))
        self.workers.advance()
        return self

    def close(self, *names):
        assert self.fence.may_withdraw(frozenset(names)) == (not names)
        self.workers.advance()
        return self

    def verdict_after(self, seconds):
        self.workers.advance(seconds)
        return self.fence.state.verdict(self.workers.now)


@pytest.fixture
def node():
    node = Fenced().start()
    assert node.api.offered() == {"gpu": 4, "t4": 2}
    node.api.requests.clear()
    yield node
    assert node.workers.failures() == []


def test_counts_are_written_as_they_change_and_an_idle_fence_asks_nothing(node):
    node.serve({GPU: (8000, 7000)})
    assert (node.api.capacity, node.api.allocatable) == ({GPU: 8000, T4: 0}, {GPU: 7000, T4: 0})
    node.api.requests.clear()
    node.serve({GPU: (8000, 7000)}, [Claim(GPU, "a", "default/new")]).api.bind(SLOW)
    node.workers.advance(3600)
    assert node.api.requests == []


def test_name_that_another_plugin_takes_during_a_retry_keeps_that_plugins_count(node):
    node.api.refusals = {PATCH: 409}
    node.serve(COUNTS | {T4: (2, 1)}).serve({GPU: (4, 3)}, own_names=[GPU])
    node.api.refusals = {}
    node.workers.advance(60)
    assert node.api.offered() == {"gpu": 3, "t4": 2}


@pytest.mark.parametrize("may_watch", [True, False], ids=["with the watch", "while the watch is down"])
def test_closed_name_drains_once_every_bound_pod_is_admitted(node, may_watch):
    if not may_watch:
        node.api.break_pod_watch()
    node.api.bind(SLOW, bound_pod("untouched", container(t4=1)))
    node.close(GPU)
    assert (node.api.offered(), node.api.capacity[GPU]) == ({"t4": 2}, 4)
    assert node.verdict_after(5) is None
    node.workers.wait(0)
    node.serve(COUNTS, [Claim(GPU, "a", "default/slow", "main", listed=True)])
    assert node.verdict_after(0 if may_watch else 1) == "drained"
    assert node.workers.wait(0) == {"the fence"}
    assert len(node.api.made("list pods")) == (1 if may_watch else 6)

    assert node.close(GPU, T4).verdict_after(5) is None
    assert node.close().serve({GPU: (2, 2), T4: (2, 2)}).api.offered() == {"gpu": 2, "t4": 2}


def test_scheduler_gets_a_whole_second(node):
    assert node.close(GPU).verdict_after(0.9) is None
    assert node.verdict_after(0.11) == "drained"


def test_pod_that_goes_away_unadmitted_ends_the_wait(node):
    node.api.bind(SLOW)
    assert node.close(GPU).verdict_after(3) is None
    node.api.bind()
    assert node.verdict_after(0) == "drained"


def test_pod_that_a_broken_watch_misses_is_found_before_the_verdict(node):
    node.api.silent = {"pods"}
    node.api.bind(SLOW)
    assert node.close(GPU).verdict_after(5) is None


def test_kubelets_tick_closes_the_name_again_and_restarts_the_wait(node):
    assert node.close(GPU).verdict_after(2) == "drained"
    node.api.kubelet_writes({GPU: 4})
    assert (node.verdict_after(0.9), node.api.allocatable[GPU]) == (None, 0)
    assert node.verdict_after(0.2) == "drained"


def test_verdict_waits_for_an_update_of_the_kubelet_that_may_be_due(node):
    node.api.kubelet_writes({GPU: 4})
    node.workers.advance(201.5)
    assert node.close(GPU).verdict_after(5) is None
    node.api.kubelet_writes({GPU: 4})
    assert node.verdict_after(1.1) == "drained"


def test_verdict_comes_between_two_updates_that_the_kubelet_does_not_write(node):
    node.api.kubelet_writes({GPU: 4})
    node.workers.advance(208)
    assert node.close(GPU).verdict_after(1.1) == "drained"


@pytest.mark.parametrize("jump", [3600, -3600], ids=["ahead", "behind"])
def test_jump_of_the_wall_clock_costs_one_update_of_the_kubelet_at_most(jump):
    node = Fenced()
    node.api.kubelet_writes({GPU: 4}, heartbeat_age=jump)
    assert node.start().close(GPU).verdict_after(7) is None
    node.api.kubelet_writes({GPU: 4}, heartbeat_age=jump)
    assert node.verdict_after(1.1) == "drained"


def test_tick_that_the_watch_misses_is_found_before_the_verdict(node):
    node.api.silent = {"nodes"}
    node.close(GPU).workers.advance(0.5)
    node.api.kubelet_writes({GPU: 4})
    assert (node.verdict_after(1), node.api.allocatable[GPU]) == (None, 0)
    assert node.verdict_after(0.6) == "drained"
    assert node.api.made("list pods")[-1].at - node.api.made(PATCH)[-1].at >= 1


def test_kubelets_stale_update_is_mended_but_its_lasting_opinion_stands(node):
    node.serve({GPU: (4, 3)})
    for seconds, offered in ((1, {"gpu": 3}), (10, {"gpu": 3}), (10, {"gpu": 3, "t4": 2})):
        node.workers.advance(seconds)
        node.api.kubelet_writes({T4: 2})  # another plugin serves that name now
        node.workers.advance()
        assert node.api.offered() == offered


@pytest.mark.parametrize("refusals", [{PATCH: None}, {"list pods": 403}], ids=["down", "forbidden"])
def test_fence_is_unreachable_when_retries_fail_and_works_again_afterwards(node, refusals):
    node.api.refusals = refusals
    assert node.close(GPU).verdict_after(3) == "unreachable"
    node.close().api.refusals = {}
    assert node.close(GPU).verdict_after(0) is None
    assert node.verdict_after(1.1) == "drained"


def test_busy_server_is_waited_for_with_growing_pauses(node):
    node.api.refusals = {PATCH: 409}
    assert node.close(GPU).verdict_after(4) is None
    node.api.refusals = {}
    assert node.verdict_after(10) == "drained"
    pauses = [later.at - earlier.at for earlier, later in pairwise(node.api.made(PATCH))]
    assert len(pauses) >= 4
    assert all(pause >= 0.125 * 2**n for n, pause in enumerate(pauses))


def test_slow_list_of_pods_does_not_delay_a_faults_count(node_server, request):
    request.addfinalizer((workers := Workers()).stop)
    fence = NodeFence(own_node := OwnNode(NODE, workers), workers, 15)
    fence.follow(serving({GPU: (8000, 7000), T4: (2, 2)}))
    fence.flush(10)
    assert node_server.counts() == {"gpu": "7k", "t4": "2"}
    eventually(lambda: len(node_server.watching("pods")), 1)
    node_server.fail(only="list pods", is_slow=True)
    fence.may_withdraw(frozenset({GPU}))
    eventually(lambda: len(node_server.made("list pods")), 2)
    fence.follow(serving(COUNTS | {T4: (2, 1)}))
    eventually(node_server.counts, {"gpu": "0", "t4": "1"})
    assert own_node.client.error_counts() == {}  # the list has not timed out yet
