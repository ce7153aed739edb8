import signal

import pytest

from nvdp.kubelet import transport
from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from nvdp.kubelet.stubs.deviceplugin_pb2_grpc import DevicePluginStub
from tests.e2e.rig import (
    CHECKPOINT,
    ON_OLD_KUBELET,
    SOCKETS,
    Pod,
    allocatable,
    container,
    healthy_in_kubelet,
    kill_kubelet,
    kubectl,
    parked_pod,
    restart_kubelet,
)
from tests.support.configs import named, shared
from tests.support.gpu_node import RTX4090, T4, uuid
from tests.support.waiting import eventually, steadily

RENAMED = named(ada="*4090")
WATCHING_PODS = ("--fence", "--node-name=node-1")
UNTIL_TOLD = ["sh", "-c", "trap exit TERM; until [ -f /done ]; do sleep 0.2; done"]


def holder_of_the_gpu(node, plugin, *flags, **spec):
    node.plug(RTX4090)
    plugin.start({}, *flags)
    eventually(allocatable, {"gpu": 1})
    return Pod("old", {"gpu": 1}, **spec).running()


def lose_checkpoint(plugin, meanwhile=lambda: None):
    """Restarts the kubelet without it, and calls `meanwhile` while the kubelet is down."""
    kill_kubelet()
    eventually(lambda: "waiting for the kubelet" in plugin.log())
    meanwhile()
    CHECKPOINT.unlink()
    restart_kubelet()
    eventually(lambda: "the kubelet has lost its record" in plugin.log())


def waits_for(holder, limits, end=Pod.delete):
    newcomer = Pod("new", limits)
    steadily(newcomer.phase, "Pending", 4)
    assert holder.phase() == "Running"
    end(holder)
    assert newcomer.running().visible() == uuid(0)


def test_renamed_gpu_waits_for_its_holder_through_container_and_kubelet_restarts(node, plugin, tmp_path):
    holder = holder_of_the_gpu(node, plugin, containers=[container("main", {"gpu": 1}, command=UNTIL_TOLD)])
    (tmp_path / "old.yaml").write_text("version: v1")
    plugin.configure(RENAMED)
    eventually(allocatable, {})
    assert "default/old" in plugin.run("plan", "--from", tmp_path / "old.yaml").stdout
    holder.sh("touch /done")
    eventually(holder.main, ("running", 1))
    restart_kubelet()
    waits_for(holder, {"ada": 1})


def test_first_start_with_no_saved_state_respects_a_holder(node, plugin, tmp_path):
    holder = holder_of_the_gpu(node, plugin)
    plugin.kill()
    restart_kubelet()
    plugin.start(shared(gpu=4), STATE_DIR=str(tmp_path / "fresh"))
    eventually(lambda: "held by default/old" in plugin.log())
    eventually(allocatable, {})
    waits_for(holder, {"gpu": 1})


def test_init_container_counts_and_its_pod_survives_a_kubelet_restart(node, plugin):
    first = container("first", {"gpu": 1}, command=["true"])
    holder = holder_of_the_gpu(node, plugin, initContainers=[first], containers=[container("main", {})])
    plugin.configure(RENAMED)
    eventually(allocatable, {})
    restart_kubelet()
    waits_for(holder, {"ada": 1})


@pytest.mark.parametrize("crash", [False, True])
def test_finished_pod_frees_its_gpu_without_being_deleted(node, plugin, crash):
    main = container("main", {"gpu": 1}, command=UNTIL_TOLD)
    holder = holder_of_the_gpu(node, plugin, containers=[main], restartPolicy="Never")
    plugin.configure(RENAMED)

    def finish(pod):
        if crash:
            plugin.kill()
        pod.sh("touch /done")
        eventually(pod.phase, "Succeeded")
        if crash:
            plugin.start()
        if ON_OLD_KUBELET:
            parked_pod("any-other", {})

    waits_for(holder, {"ada": 1}, finish)


def test_force_deleted_pod_holds_the_gpu_while_the_driver_lists_its_process(node, plugin):
    holder = holder_of_the_gpu(node, plugin)
    node.gpus[0].busy = 1
    plugin.configure(RENAMED)
    kubectl("delete", *holder.ref, "--force", "--grace-period=0")
    eventually(lambda: plugin.status()["devices"][0]["code"], "HeldByProcess")
    eventually(allocatable, {})  # the Node lags behind the kubelet
    steadily(allocatable, {}, 2)
    node.gpus[0].busy = 0
    eventually(allocatable, {"ada": 1})


def test_kubelet_that_comes_back_without_its_checkpoint_gets_no_gpu_that_is_still_in_use(node, plugin):
    """Such a kubelet may turn the running pod away, and so only its process shows when it has ended."""
    holder = holder_of_the_gpu(node, plugin)
    node.gpus[0].busy = 1
    plugin.configure(RENAMED)
    eventually(allocatable, {})
    lose_checkpoint(plugin)
    steadily(lambda: "ada" in allocatable(), False, 5)
    holder.delete()
    node.gpus[0].busy = 0
    eventually(allocatable, {"ada": 1})


def test_running_pod_outlives_the_kubelets_checkpoint(node, plugin):
    holder = holder_of_the_gpu(node, plugin, *WATCHING_PODS)
    plugin.configure(RENAMED)
    eventually(lambda: plugin.status()["devices"][0]["code"], "HeldByPod")
    lose_checkpoint(plugin)
    steadily(holder.phase, "Running", 6)


def test_old_form_of_a_deleted_pod_that_the_kubelet_has_forgotten_draws_no_new_pod(node, plugin):
    holder = holder_of_the_gpu(node, plugin, *WATCHING_PODS)
    plugin.configure(RENAMED)
    eventually(lambda: plugin.status()["devices"][0]["code"], "HeldByPod")
    eventually(allocatable, {})
    lose_checkpoint(plugin, meanwhile=lambda: kubectl("delete", *holder.ref, "--force", "--grace-period=0"))
    eventually(healthy_in_kubelet, {})
    steadily(Pod("new", {"gpu": 1}).phase, "Pending", 5)


def test_gpu_of_a_forgotten_init_container_returns_while_its_neighbour_runs_on(node, plugin):
    node.plug(RTX4090)
    plugin.start({}, *WATCHING_PODS)
    eventually(allocatable, {"gpu": 1})
    neighbour = Pod("neighbour", {}).running()
    first = container("first", {"gpu": 1}, command=UNTIL_TOLD)
    holder = Pod("old", {}, initContainers=[first])
    eventually(lambda: "running" in holder.status().get("initContainerStatuses", [{}])[0].get("state", {}))
    plugin.configure(RENAMED)
    eventually(lambda: plugin.status()["devices"][0]["code"], "HeldByPod")
    lose_checkpoint(plugin)
    steadily(lambda: "ada" in allocatable(), False, 5)
    holder.delete()
    eventually(allocatable, {"ada": 1})
    assert neighbour.phase() == "Running"


def test_allocation_in_flight_holds_the_gpu(node, plugin):
    """An Allocate that the kubelet has not recorded, and in the end never does."""
    node.plug(RTX4090, T4)
    plugin.start({})
    eventually(allocatable, {"gpu": 2})
    with transport.dial(next(SOCKETS.glob("nvdp-gpu-*.sock"))) as channel:
        DevicePluginStub(channel).Allocate(
            api.AllocateRequest(container_requests=[{"devices_ids": [uuid(0)]}])
        )
    plugin.configure(named(ada="*4090", t4="*T4"))
    eventually(allocatable, {"t4": 1})
    eventually(allocatable, {"t4": 1, "ada": 1})


def test_without_pod_resources_idle_gpus_switch_and_the_log_says_what_to_mount(node, plugin):
    node.plug(RTX4090, T4)
    plugin.start(named(t4="*T4"), "--pod-resources-socket=/absent/kubelet.sock")
    eventually(allocatable, {"gpu": 1, "t4": 1})
    Pod("old", {"gpu": 1}).running()
    plugin.configure(named(ada="*4090", turing="*T4"))
    plugin.process.send_signal(signal.SIGHUP)
    eventually(allocatable, {"turing": 1})
    assert "mount the kubelet's pod-resources at /absent" in plugin.status()["devices"][0]["reason"]
