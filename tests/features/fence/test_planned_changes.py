"""The reconciler and the fence together, in virtual time."""

from dataclasses import replace

import pytest

from nvdp.model import CheckReading, Event, Reading
from nvdp.planning.facts import OtherPlugins
from tests.support.api_model import bound_pod, container
from tests.support.configs import cut, named, partitioned, shared
from tests.support.reconciled import Reconciled

TWO_NAMES = named(ada="*4090")
ALIAS = {"resources": {"aliases": ["any"]}}


GPU = "nvidia.com/gpu"
MPS = shared("mps", gpu=4)
ON_ITS_WAY = bound_pod("slow", container(gpu=1, ada=1, any=1, t4=1))


def fenced(folder, config, name="workstation"):
    """A pod is on its way, so no fence ends before `drain`."""
    node = Reconciled(folder, name, fence=True).start(config)
    node.mps.obey()
    node.api.bind(ON_ITS_WAY)
    return node.run()


def drain(node):
    node.api.bind()
    return node.run()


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
    assert (node.api.offered(), node.offered()) == (still_open, served)
    drain(node)
    assert (node.api.offered(), node.offered()) == (in_the_end, in_the_end)


@pytest.mark.parametrize(("after", "counts"), [(shared(gpu=3), {"gpu": 6}), (shared(gpu=2) | ALIAS, None)])
def test_change_that_withdraws_nothing_does_not_wait(tmp_path, after, counts):
    node = fenced(tmp_path, shared(gpu=2)).edit(after)
    assert node.api.offered() == node.offered() == (counts or {"gpu": 4, "any": 4})


def test_no_gpu_is_cut_before_the_fence_allows(tmp_path):
    node = fenced(tmp_path, partitioned("none"), "8xa100").edit(partitioned(2))
    assert node.driver.changed == []
    assert drain(node).driver.changed == [0]


def test_cordon_waits_but_a_fault_does_not(tmp_path):
    node = fenced(tmp_path, {}, "8xa100")
    first, second, *_ = node.driver.node.gpus
    node.operator().cordons.cordon(first.uuid, "fan")
    assert node.run().offered() == {"gpu": 8}
    node.driver.raise_event(Event(second.uuid, 79))
    assert node.run(0.8).offered() == {"gpu": 7}


def test_edit_that_makes_a_failed_check_withdraw_its_gpu_waits(tmp_path):
    node = fenced(tmp_path, {"health": {"withdrawFor": []}})
    node.driver.readings = {node.driver.node.gpus[0].uuid: Reading(checks=CheckReading(remap_failed=True))}
    assert node.run().warning_codes() == ["RowRemapFailed"]
    node.edit({"health": {"withdrawFor": ["rowRemapFailure"]}})
    assert (node.api.offered(), node.offered(), node.reconciler.view.faults) == ({}, {"gpu": 2}, {})
    assert drain(node).api.offered() == node.offered() == {"gpu": 1}


@pytest.mark.parametrize(("refusals", "seconds"), [({}, 12), ({"patch nodes/status": None}, 0)])
def test_change_goes_ahead_at_the_time_limit_or_with_no_api_server(tmp_path, caplog, refusals, seconds):
    node = fenced(tmp_path, {})
    node.api.refusals = refusals
    assert node.edit(shared(gpu=2)).run(seconds).offered() == {"gpu": 4}
    assert "the change goes ahead, and may fail pods" in caplog.text


def test_later_edit_does_not_extend_the_time_limit(tmp_path):
    node = fenced(tmp_path, {}).edit(shared(gpu=2), 10).edit(shared(gpu=3), 4.9)
    assert node.offered() == {"gpu": 2}
    assert node.run(0.2).offered() == {"gpu": 6}


def test_reverted_edit_opens_the_name_again(tmp_path):
    node = fenced(tmp_path, {}).edit(shared(gpu=2)).edit({})
    assert node.api.offered() == node.offered() == {"gpu": 2}


def test_count_rises_only_once_the_kubelet_has_the_devices(tmp_path):
    node = fenced(tmp_path, shared(gpu=2))
    node.kubelet.stall()
    assert node.edit(shared(gpu=3)).api.offered() == {"gpu": 4}
    node.kubelet.resume()
    assert node.run().api.offered() == {"gpu": 6}


def test_stop_serves_on_until_no_pod_is_on_its_way(tmp_path):
    node = fenced(tmp_path, {})
    node.begin_stop()
    node.run()
    assert (node.reconciler.may_exit, node.api.offered(), node.offered()) == (False, {}, {"gpu": 2})
    node.api.bind()
    while not node.reconciler.may_exit:
        node.run(0.8)
    assert (node.api.capacity, node.api.allocatable) == ({GPU: 2}, {GPU: 0})


def test_name_stays_at_0_until_the_kubelet_has_its_shorter_list(tmp_path):
    node = fenced(tmp_path, shared(gpu=3)).edit(shared(gpu=2))
    node.kubelet.stall()
    assert (drain(node).api.offered(), node.offered()) == ({}, {"gpu": 6})
    node.kubelet.resume()
    assert node.run().api.offered() == {"gpu": 4}


def test_retired_name_that_a_restarted_kubelet_left_behind_is_cleared(tmp_path):
    node = drain(fenced(tmp_path, TWO_NAMES).edit({})).run(60)
    node.api.kubelet_writes({"nvidia.com/ada": 1})
    assert node.run().api.offered() == {"gpu": 2, "ada": 1}
    node.kubelet.stop()
    node.run().kubelet.start()
    assert (node.run().api.offered(), node.api.capacity["nvidia.com/ada"]) == ({"gpu": 2}, 0)


def test_name_that_an_earlier_process_served_is_set_to_0(tmp_path):
    node = fenced(tmp_path, TWO_NAMES).start({})
    assert node.api.capacity == node.api.allocatable == {GPU: 2, "nvidia.com/ada": 0}


def test_nothing_is_written_for_a_name_that_the_kubelet_has_never_had(tmp_path):
    node = Reconciled(tmp_path, fence=True)
    node.kubelet.stall()
    assert node.start({}).run(30).api.requests == []
    assert node.edit(TWO_NAMES).run(30).api.capacity.get("nvidia.com/ada", 0) == 0
    assert not any(node.api.capacity.values())


@pytest.mark.parametrize("config", [TWO_NAMES, {}], ids=["still configured", "retired"])
def test_no_count_is_written_for_a_name_that_another_plugin_serves(tmp_path, config):
    node = fenced(tmp_path, TWO_NAMES).start(config)
    node.kubelet.others = OtherPlugins(("other.sock",), {"nvidia.com/ada": frozenset({"its-own"})})
    node.run(4).api.kubelet_writes({"nvidia.com/ada": 5})
    assert node.run().api.offered()["ada"] == 5


def test_alias_that_goes_when_a_mig_card_comes_back_whole_is_fenced(tmp_path):
    hardware = cut("a100-t4", {"3g.20gb": 2})
    hardware = replace(hardware, gpus=(hardware.gpus[0], hardware.gpus[2]))
    aliased = {"resources": {"aliases": ["{model}"]}}
    node = fenced(tmp_path, aliased | partitioned(2, key="*A100*"), hardware)
    node.edit(aliased | partitioned("none", key="*A100*")).driver.finish_change()
    assert (node.run().offered(), node.api.offered()) == ({"gpu": 1, "t4": 1}, {"gpu": 1})
    assert drain(node).offered() == node.api.offered() == {"gpu": 2}


def test_gpu_that_leaves_or_joins_an_idle_mps_daemon_costs_only_its_own_replicas(tmp_path):
    node = fenced(tmp_path, MPS)
    first, second = (gpu.uuid for gpu in node.driver.node.gpus)
    node.driver.raise_event(Event(first, 79))
    assert node.run().offered() == node.api.offered() == {"gpu": 4}
    node.mps.obey()
    assert (node.run().offered(), node.mps.running[GPU].gpus) == ({"gpu": 4}, (second,))
    node.operator().health.clear({first})
    assert node.run().offered() == node.api.offered() == {"gpu": 4}
    node.mps.obey()
    assert node.run().offered() == node.api.offered() == {"gpu": 8}


def test_end_of_the_last_mps_client_takes_no_replica_of_another_gpu(tmp_path):
    node = fenced(tmp_path, MPS)
    first, second = sorted(gpu.uuid for gpu in node.driver.node.gpus)
    assert node.admit("default/client").startswith(first)
    node.operator().cordons.cordon(second, "loud")
    drain(node).mps.obey()
    assert len(node.mps.running[GPU].gpus) == 2
    node.kubelet.end("default/client")
    for _ in range(3):
        assert node.run().offered() == node.api.offered() == {"gpu": 4}
        node.mps.obey()
    assert node.mps.running[GPU].gpus == (first,)


def test_new_mps_limits_are_fenced_but_a_dead_mps_daemon_is_not(tmp_path):
    node = fenced(tmp_path, MPS).edit(shared("mps", gpu=5))
    node.mps.obey()
    assert (node.run().offered(), node.api.offered(), node.mps.running[GPU].replicas) == ({"gpu": 8}, {}, 4)
    node.mps.is_dead = True
    assert node.run(0.8).offered() == {}
