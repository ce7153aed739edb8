"""A change of form waits for a holder even when the kubelet has it wrong, and every such wait can end."""

import pytest

from nvdp.planning.allocation import BadRequest, Withheld
from nvdp.planning.holders.processes import LONGEST_WAIT_SECONDS
from tests.support.configs import partitioned
from tests.support.reconciled import Reconciled

RENAMED = {"resources": {"defaultGpuName": "new"}}
WAITING = {"new": 1}
HANDED_OVER = {"new": 2}


@pytest.fixture
def node(tmp_path):
    node = Reconciled(tmp_path)
    node.kubelet.other_pods = {"kube-system/nvdp"}
    return node.start({})


def restart_without_checkpoint(kubelet):
    kubelet.stop()
    kubelet.lose_checkpoint()
    kubelet.start()


def force_delete(node, *pids):
    """The pod leaves the kubelet, and these processes stay on its GPU."""
    uuid = node.admit("a/job")
    node.driver.processes[uuid] = frozenset(pids)
    node.kubelet.end("a/job")
    return uuid


def test_force_deleted_pod_holds_its_gpu_until_its_processes_end(node):
    uuid = force_delete(node, 4242)
    assert node.edit(RENAMED).run(60).offered() == WAITING
    assert node.codes() == ["HeldByProcess", ""]
    assert "4242" in node.status()["devices"][0]["reason"]
    assert node.start(RENAMED).offered() == WAITING
    del node.driver.processes[uuid]
    assert node.run().offered() == HANDED_OVER


def test_process_that_was_there_before_the_pod_is_the_hosts(node):
    node.driver.processes[node.driver.node.gpus[0].uuid] = frozenset({7})
    force_delete(node.run(), 7)
    assert node.edit(RENAMED).offered() == HANDED_OVER


def test_wait_for_a_process_ends_by_itself(node):
    force_delete(node, 4242)
    assert node.edit(RENAMED).skip(LONGEST_WAIT_SECONDS - 60).offered() == WAITING
    assert node.run(60).offered() == HANDED_OVER


def test_operator_can_end_the_wait_for_a_process_but_not_for_a_running_pod(node):
    force_delete(node, 4242)
    node.kubelet.healthy["nvidia.com/gpu"].remove(node.driver.node.gpus[0].uuid)
    node.admit("a/running")
    assert node.edit(RENAMED).offered() == {}
    dropped, running = node.operator().plans.override({gpu.uuid for gpu in node.driver.node.gpus})
    assert ([claim.holder for claim in dropped], [claim.holder for claim in running]) == (
        ["a/job"],
        ["a/running"],
    )
    assert node.run().codes() == ["", "HeldByPod"]


def test_hand_over_waits_while_the_driver_cannot_list_processes(node):
    node.admit("a/job")
    node.driver.release(120)
    node.run().kubelet.end("a/job")
    assert node.edit(RENAMED).run(60).codes() == ["ProcessesUnknown", ""]
    assert node.run(60).offered() == HANDED_OVER


@pytest.mark.parametrize("nvdp_restarts", [False, True])
@pytest.mark.parametrize(("config", "name"), [(RENAMED, "new"), ({}, "gpu")])
def test_pod_that_the_kubelet_forgot_keeps_its_gpu_under_any_name(node, nvdp_restarts, config, name):
    uuid = node.admit("a/job")
    restart_without_checkpoint(node.kubelet)
    node.start(config) if nvdp_restarts else node.edit(config)
    # The kubelet would turn the running pod away unless it found its device, but no other pod may get that.
    assert uuid in node.kubelet.healthy["nvidia.com/gpu"]
    with pytest.raises((BadRequest, Withheld)):
        node.parts.plans.allocate("nvidia.com/gpu", [[uuid]])
    node.kubelet.has_pods = True
    assert node.run().skip(120).offered() == {name: 1}
    node.kubelet.end("a/job")
    assert node.run().offered() == {name: 2}


@pytest.mark.parametrize("nvdp_restarts", [False, True])
@pytest.mark.parametrize("ending", ["the pod ends", "an hour passes"])
def test_init_container_that_the_kubelet_forgot_keeps_its_gpu(node, nvdp_restarts, ending):
    node.run(10).admit("a/job", init_only=True)
    restart_without_checkpoint(node.kubelet)
    node.start(RENAMED) if nvdp_restarts else node.edit(RENAMED)
    node.kubelet.has_pods = True
    assert node.run().skip(120).skip(120).offered() == WAITING
    node.kubelet.end("a/job") if ending == "the pod ends" else node.skip(3600)
    assert node.run().offered() == HANDED_OVER


@pytest.mark.parametrize("nvdp_restarts", [False, True])
@pytest.mark.parametrize("is_watched", [False, True])
def test_forgotten_init_container_is_told_from_its_neighbour_by_the_api_servers_name(
    node, nvdp_restarts, is_watched
):
    node.kubelet.live_pods = {"uid-a/job": "a/job"} if is_watched else None
    node.run(10).kubelet.other_pods.add("a/neighbour")
    node.admit("a/job", init_only=True)
    node.kubelet.live_pods = None  # a watch that is down is no sign that the pod has gone
    restart_without_checkpoint(node.kubelet)
    node.start(RENAMED) if nvdp_restarts else node.edit(RENAMED)
    node.kubelet.has_pods = True
    assert node.run().skip(120).skip(120).offered() == WAITING
    node.kubelet.end("a/job")
    assert node.run().offered() == (HANDED_OVER if is_watched else WAITING)


def test_gpu_of_an_init_container_is_not_cut_while_the_checkpoint_is_damaged(tmp_path):
    node = Reconciled(tmp_path, "8xa100").start(partitioned("none"))
    node.admit("a/job", init_only=True)
    node.kubelet.damage_checkpoint()
    node.start(partitioned(2))
    for _ in range(8):
        node.driver.finish_change()
        node.skip(30)
    assert node.driver.changed == list(range(1, 8))


def test_last_pod_of_an_old_kubelet_does_not_stall_a_hand_over(node):
    node.kubelet.keeps_last_pod = True
    node.admit("a/job")
    assert node.edit(RENAMED).offered() == WAITING
    node.kubelet.end("a/job")
    assert node.run().offered() == HANDED_OVER


def test_retired_name_stays_for_a_pod_that_a_slow_api_server_has_not_given_back(node):
    uuid = node.admit("a/job")
    node.edit(RENAMED).kubelet.stop()
    node.run().kubelet.start()
    # A static pod is listed at once, and the kubelet keeps what it has booked for the others.
    node.kubelet.static_pods = {"kube-system/etcd"}
    assert node.run().skip(300).kubelet.healthy["nvidia.com/gpu"] == {uuid}
    node.kubelet.has_pods = True
    assert node.run().run().offered() == WAITING


@pytest.mark.parametrize("is_forgotten", [False, True])
def test_operators_hand_over_spares_a_listed_pod_whose_init_container_has_the_gpu(node, is_forgotten):
    node.run(10).admit("a/job", init_only=True)
    if is_forgotten:
        restart_without_checkpoint(node.kubelet)
        node.kubelet.has_pods = True
    dropped, running = (
        node.edit(RENAMED).skip(120).operator().plans.override({gpu.uuid for gpu in node.driver.node.gpus})
    )
    assert (dropped, len(running), node.run().offered()) == ([], 1, WAITING)
