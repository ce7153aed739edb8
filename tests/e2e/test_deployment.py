"""The chart with the real image, on a real kubelet."""

import json
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from tests import PROJECT
from tests.e2e.charts import MINIMAL_VALUES, helm, values_for
from tests.e2e.rig import (
    SOCKETS,
    Pod,
    Refused,
    allocatable,
    get,
    kubectl,
    run,
)
from tests.support.configs import named, shared, text_of
from tests.support.gpu_node import RTX3090, RTX4090, uuid
from tests.support.waiting import eventually, steadily

DAEMON_SET = "daemonset/gpus-nvidia-device-plugin"
CONFIG_MAP = "configmap/gpus-nvidia-device-plugin-configs"
FEATURES = Path("/etc/kubernetes/node-feature-discovery/features.d/nvdp")


@pytest.fixture
def values(node):
    node.plug(RTX3090, RTX4090)
    yield values_for(node)
    print(
        subprocess.run(
            ["kubectl", "-n", "kube-system", "logs", DAEMON_SET], capture_output=True, text=True
        ).stdout
    )
    run("helm", "uninstall", "gpus", "-n", "kube-system")
    kubectl("label", "node/node-1", "nvidia.com/device-plugin.config-")
    shutil.rmtree("/run/nvdp", ignore_errors=True)


def plugin_pods():
    """Each ready pod of the DaemonSet, with its number of restarts."""
    pods = get("-n", "kube-system", "pods")["items"]
    statuses = [(pod, status) for pod in pods for status in pod["status"].get("containerStatuses", ())]
    return {
        p["metadata"]["name"]: s["restartCount"]
        for p, s in statuses
        if s["ready"] and "deletionTimestamp" not in p["metadata"]
    }


def replaced(before):
    eventually(lambda: len(plugin_pods().keys() - before.keys()), 1, 60)
    return plugin_pods()


def test_minimal_chart_serves_follows_edits_and_labels_and_upgrades_around_a_running_pod(values):
    by_model = named(rtx4090="*4090")
    configs = {"default": text_of(by_model), "shared": text_of(by_model | shared(gpu=5))}
    values |= {"config": {"map": configs}, "gfd": {"enabled": True}}
    helm("install", values, *MINIMAL_VALUES)
    eventually(allocatable, {"gpu": 1, "rtx4090": 1}, 60)
    first = replaced({})
    pod = Pod("a", {"rtx4090": 1}).running()
    assert pod.visible() == uuid(1)
    assert "nvidia.com/rtx4090.product=NVIDIA-GeForce-RTX-4090\n" in FEATURES.read_text()
    eventually(
        lambda: "default/a" in kubectl("-n", "kube-system", "exec", DAEMON_SET, "--", "nvdp", "status")
    )

    edit = json.dumps({"data": {"default": text_of(by_model | shared(gpu=3))}})
    kubectl(
        "-n",
        "kube-system",
        "patch",
        CONFIG_MAP,
        "--field-manager=helm",
        "-p",
        edit,
    )
    eventually(allocatable, {"gpu": 3, "rtx4090": 1}, 60)
    kubectl("label", "node/node-1", "nvidia.com/device-plugin.config=shared")
    eventually(allocatable, {"gpu": 5, "rtx4090": 1})
    kubectl("label", "node/node-1", "--overwrite", "nvidia.com/device-plugin.config=typo")
    eventually(
        lambda: "NOT in force" in kubectl("-n", "kube-system", "exec", DAEMON_SET, "--", "nvdp", "status")
    )
    assert (allocatable(), plugin_pods()) == ({"gpu": 5, "rtx4090": 1}, first)

    helm("upgrade", values | {"logFormat": "json"}, *MINIMAL_VALUES, "--force-conflicts")
    second = replaced(first)
    eventually(allocatable, {"gpu": 5, "rtx4090": 1})
    run("helm", "rollback", "gpus", "-n", "kube-system")
    replaced(second)
    eventually(allocatable, {"gpu": 5, "rtx4090": 1})
    assert (pod.main(), pod.visible()) == (("running", 0), uuid(1))
    with pytest.raises(Refused):
        kubectl(
            "auth",
            "can-i",
            "list",
            "pods",
            "--as=system:serviceaccount:kube-system:gpus-nvidia-device-plugin",
        )


def test_chart_runs_the_mps_daemon_that_its_config_needs(node, values):
    control = node.root / "nvidia-cuda-mps-control"
    control.write_text("#!/opt/nvdp/bin/python\n" + (PROJECT / "tests/support/mps_control.py").read_text())
    control.chmod(0o755)
    # Setting the compute mode writes to the stand-in's state, and the driver's root is read-only.
    (node.root / "mps").mkdir()
    (node.root / "mps/nvml.state").hardlink_to(node.root / "nvml.state")
    env = {"PATH": "/opt/nvdp/bin:/driver-root", "FAKE_NVML_STATE": "/mps/nvml.state"}
    values["extraEnv"] = [{"name": name, "value": value} for name, value in env.items()]
    values["mps"] = {"root": str(node.root / "mps")}
    helm("install", values | {"config": {"map": {"only": text_of(shared("mps", gpu=2))}}}, *MINIMAL_VALUES)
    eventually(allocatable, {"gpu": 4}, 60)
    assert "start" in Pod("a", {"gpu": 1}).running().sh("cat $CUDA_MPS_PIPE_DIRECTORY/commands")
    assert [node.gpus[gpu].compute_mode for gpu in (0, 1)] == [3, 3]


def test_takeover_waits_for_the_other_plugin_and_then_for_its_pod(values):
    command = [
        sys.executable,
        "-m",
        "tests.support.plain_plugin",
        SOCKETS,
        "nvidia-gpu.sock",
        uuid(0),
        uuid(1),
    ]
    with subprocess.Popen(command) as other:
        try:
            eventually(allocatable, {"gpu": 2})
            holder = Pod("old", {"gpu": 1}).running()
            names = {uuid(0): "gpu-rtx3090", uuid(1): "gpu-rtx4090"}
            del names[holder.visible()]
            helm("install", values | {"defaultGpuName": "gpu-{model}", "controller": {"enabled": False}})
            replaced({})
            logs = ("-n", "kube-system", "logs", DAEMON_SET)
            eventually(lambda: "another device plugin still serves" in kubectl(*logs))
            steadily(allocatable, {"gpu": 2}, 2)
        finally:
            other.kill()
    eventually(allocatable, dict.fromkeys(names.values(), 1))
    assert holder.main() == ("running", 0)
    holder.delete()
    eventually(allocatable, {"gpu-rtx3090": 1, "gpu-rtx4090": 1})
