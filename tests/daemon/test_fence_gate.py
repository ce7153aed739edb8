"""When the reconciler makes a change while the fence is on."""

import pytest

from nvdp.model import Event
from nvdp.planning.facts import OtherPlugins
from tests.support.configs import named, partitioned, shared
from tests.support.reconciled import ManualFence, Reconciled

TWO_NAMES = named(ada="*4090")
ALIAS = {"resources": {"aliases": ["any"]}}


def fenced(folder, config, name="workstation"):
    node = Reconciled(folder, name)
    node.fence = ManualFence()
    return node.start(config)


@pytest.mark.parametrize(
    ("before", "after", "still_open", "in_the_end"),
    [
        (TWO_NAMES, named(new="*4090"), {"gpu": 1}, {"gpu": 1, "new": 1}),
        (TWO_NAMES, TWO_NAMES | shared(ada=3), {"gpu": 1}, {"gpu": 1, "ada": 3}),
        (shared(gpu=3), shared(gpu=2), {}, {"gpu": 4}),
        (ALIAS, {}, {"gpu": 2}, {"gpu": 2}),
    ],
    ids=["a rename", "sharing", "fewer replicas", "a removed alias"],
)
def test_withdrawal_waits_until_no_pod_is_on_its_way(tmp_path, before, after, still_open, in_the_end):
    node = fenced(tmp_path, before)
    served = node.offered()
    node.edit(after)
    assert (node.fence.allocatable, node.offered()) == (still_open, served)
    node.fence.outcome = "drained"
    node.run()
    assert (node.fence.allocatable, node.offered()) == (in_the_end, in_the_end)


@pytest.mark.parametrize(("after", "counts"), [(shared(gpu=3), {"gpu": 6}), (shared(gpu=2) | ALIAS, None)])
def test_change_that_withdraws_nothing_does_not_wait(tmp_path, after, counts):
    node = fenced(tmp_path, shared(gpu=2)).edit(after)
    assert node.fence.allocatable == node.offered() == (counts or {"gpu": 4, "any": 4})


def test_no_gpu_is_cut_before_the_fence_allows(tmp_path):
    node = fenced(tmp_path, partitioned("none"), "8xa100").edit(partitioned(2))
    assert node.driver.changed == []
    node.fence.outcome = "drained"
    assert node.run().driver.changed == [0]


def test_cordon_waits_but_a_fault_does_not(tmp_path):
    node = fenced(tmp_path, {}, "8xa100")
    first, second, *_ = node.driver.node.gpus
    node.parts.cordons.cordon(first.uuid, "fan")
    assert node.run().offered() == {"gpu": 8}
    node.driver.raise_event(Event(second.uuid, 79))
    assert node.run(passes=1).offered() == {"gpu": 7}


@pytest.mark.parametrize(("outcome", "seconds"), [("waiting", 15), ("unreachable", 0)])
def test_change_goes_ahead_at_the_time_limit_or_with_no_api_server(tmp_path, caplog, outcome, seconds):
    node = fenced(tmp_path, {})
    node.fence.outcome = outcome
    assert node.edit(shared(gpu=2)).run(seconds).offered() == {"gpu": 4}
    assert "the change goes ahead, and may fail pods" in caplog.text


def test_reverted_edit_opens_the_name_again(tmp_path):
    node = fenced(tmp_path, {}).edit(shared(gpu=2)).edit({})
    assert node.fence.allocatable == node.offered() == {"gpu": 2}


def test_count_rises_only_once_the_kubelet_has_the_devices(tmp_path):
    node = fenced(tmp_path, shared(gpu=2))
    node.kubelet.is_slow = True
    assert node.edit(shared(gpu=3)).fence.allocatable == {"gpu": 4}
    node.kubelet.is_slow = False
    assert node.run().fence.allocatable == {"gpu": 6}


def test_stop_serves_on_until_no_pod_is_on_its_way(tmp_path):
    node = fenced(tmp_path, {})
    node.reconciler.begin_stop()
    node.run()
    assert (node.reconciler.may_exit, node.fence.allocatable, node.offered()) == (False, {}, {"gpu": 2})
    node.fence.outcome = "drained"
    node.run(passes=1)
    assert (node.reconciler.may_exit, node.fence.allocatable) == (True, {})
    assert node.fence.counts == {"nvidia.com/gpu": (2, 0)}


def test_every_count_is_written_again_once_for_each_restart_of_the_kubelet(tmp_path):
    node = fenced(tmp_path, {})
    node.kubelet.stop()
    assert node.run().fence.rewrites == 0
    node.kubelet.start()
    assert node.run().fence.rewrites == 1


def test_name_that_an_earlier_process_served_is_set_to_0(tmp_path):
    node = fenced(tmp_path, TWO_NAMES).start({})
    assert node.fence.counts == {"nvidia.com/gpu": (2, 2), "nvidia.com/ada": (0, 0)}


@pytest.mark.parametrize("config", [TWO_NAMES, {}], ids=["still configured", "retired"])
def test_no_count_is_written_for_a_name_that_another_plugin_serves(tmp_path, config):
    node = fenced(tmp_path, TWO_NAMES).start(config)
    node.kubelet.others = OtherPlugins(("other.sock",), {"nvidia.com/ada": frozenset({"its-own"})})
    assert node.run().fence.counts.keys() == {"nvidia.com/gpu"}
