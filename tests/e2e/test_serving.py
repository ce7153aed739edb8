import os
import signal
import time
from contextlib import suppress

import pytest

from nvdp.hardware.driver.client import POLL_SECONDS
from tests.e2e.rig import SOCKETS, Pod, allocatable, get, restart_kubelet, run
from tests.support.configs import domains, named, partitioned, shared
from tests.support.gpu_node import A100, H100, IMEX_MAJOR, RTX3090, RTX4090, T4, uuid
from tests.support.plugin import Plugin
from tests.support.programs import install
from tests.support.waiting import eventually


def sockets():
    return sorted(path.name for path in SOCKETS.glob("nvdp-*.sock"))


def test_each_model_is_its_own_resource_and_reloads_in_place(node, plugin):
    node.plug(RTX3090, RTX4090)
    plugin.start(named(rtx4090="*RTX*4090*") | shared(rtx4090=10, gpu=20))
    eventually(allocatable, {"rtx4090": 10, "gpu": 20})
    assert Pod("a", {"rtx4090": 1}).running().visible() == uuid(1)
    assert Pod("b", {"gpu": 1}).running().visible() == uuid(0)
    assert (
        Pod("both", {"gpu": 1, "rtx4090": 1}).running().sh("echo /dev/nvidia[0-9]")
        == "/dev/nvidia0 /dev/nvidia1"
    )

    before = sockets()
    plugin.configure("sharing: [oops")
    eventually(lambda: "config rejected" in plugin.log())
    plugin.configure(named(rtx4090="*RTX*4090*") | shared(rtx4090=12, gpu=20))
    eventually(allocatable, {"rtx4090": 12, "gpu": 20})
    assert sockets() == before


def test_longest_name_survives_kubelet_restarts_and_leaves_no_socket(node, plugin):
    name = ".".join(["d" * 60] * 4) + "x/" + "N" * 63
    node.plug(T4)
    plugin.start({"resources": {"defaultGpuName": name}})
    for registrations in (1, 2, 3):
        eventually(lambda: plugin.log().count(f"{name}: registered on"), registrations)
        if registrations < 3:
            restart_kubelet()
    eventually(lambda: get("node/node-1")["status"]["allocatable"].get(name), "1")
    plugin.process.send_signal(signal.SIGTERM)
    assert (plugin.process.wait(), sockets()) == (0, [])


def test_fault_withdraws_a_gpu_until_it_returns_and_a_hung_driver_blocks_nothing(node, plugin):
    node.plug(T4, T4)
    plugin.start(shared(gpu=2))
    eventually(allocatable, {"gpu": 4})
    node.xid(0, 48)
    eventually(allocatable, {"gpu": 2})
    plugin.kill()
    eventually(allocatable, {})
    plugin.start()
    eventually(allocatable, {"gpu": 2})
    # XID 48 needs a reset, which shows only as a recovery action that is asked for and then is not.
    node.gpus[0].recovery_action = 1
    time.sleep(2 * POLL_SECONDS)
    node.gpus[0].recovery_action = 0
    eventually(allocatable, {"gpu": 4}, 40)
    node.state.hung = 1
    Pod("a", {"gpu": 1}).running()


@pytest.mark.parametrize("options", ["ro", "size=4k"], ids=["read-only", "full"])
def test_state_folder_that_takes_no_write_costs_a_warning(node, plugin, options):
    plugin.state_dir.mkdir()
    run("mount", "-t", "tmpfs", "-o", options, "tmpfs", plugin.state_dir)
    with suppress(OSError):
        (plugin.state_dir / "ballast").write_bytes(bytes(4096))
    node.plug(T4, T4)
    plugin.start({})
    eventually(allocatable, {"gpu": 2})
    node.xid(0, 79)
    eventually(allocatable, {"gpu": 1})
    assert "health.json" in plugin.log()


def test_held_gpu_is_partitioned_only_after_its_pod(node, plugin):
    node.plug(A100, A100)
    plugin.start({"flags": {"migStrategy": "mixed"}})
    eventually(allocatable, {"gpu": 2})
    holder = Pod("old", {"gpu": 1}).running()
    plugin.configure(partitioned({"3g.20gb": 1, "1g.5gb": 2}))
    eventually(allocatable, {"mig-3g.20gb": 1, "mig-1g.5gb": 2})
    assert node.layout(int(holder.visible()[-1])) is None
    holder.delete()
    eventually(allocatable, {"mig-3g.20gb": 2, "mig-1g.5gb": 4})
    assert len(Pod("slice", {"mig-1g.5gb": 1}).running().sh("ls /dev/nvidia-caps").split()) == 2


def test_pods_of_a_domain_share_a_channel_which_moves_only_after_them(node, plugin):
    node.plug(H100, H100, H100)
    plugin.start(domains(a=1, b=2))
    eventually(allocatable, {"gpu": 3, "a": 4, "b": 4})
    pods = {
        Pod(f"{name}{n}", {"gpu": 1, name: 1}): channel
        for n, (name, channel) in enumerate([("a", 1), ("a", 1), ("b", 2)])
    }
    for pod, channel in pods.items():
        seen = pod.running().sh("cd /dev/nvidia-caps-imex-channels && stat -c '%n %t %T %a' *")
        assert seen == f"channel{channel} {IMEX_MAJOR:x} {channel} 666"
        assert pod.visible().startswith("GPU-")
    plugin.configure(domains(a=1, c=2))
    eventually(allocatable, {"gpu": 3, "a": 4})
    list(pods)[2].delete()
    eventually(allocatable, {"gpu": 3, "a": 4, "c": 4})


def test_mps_pod_gets_its_daemons_pipe(node, plugin, tmp_path):
    node.plug(T4)
    programs = install(tmp_path / "bin", "nvidia-cuda-mps-control", "mps_control.py")
    env = {"MPS_ROOT": str(tmp_path / "mps"), "PATH": f"{programs}:{os.environ['PATH']}"}
    plugin.start(shared("mps", gpu=2), **env)
    mps_daemon = Plugin(tmp_path / "mps_daemon", node.env | env).start(None, "mps-daemon")
    try:
        eventually(allocatable, {"gpu": 2})
        assert Pod("a", {"gpu": 1}).running().sh("cat $CUDA_MPS_PIPE_DIRECTORY/alive") == uuid(0)
    finally:
        mps_daemon.kill()
