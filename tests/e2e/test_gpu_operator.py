"""The chart's values for the GPU Operator, on a node that has just booted.

The Operator itself does not run. The test lays out what its driver, toolkit and validator pods leave on the
host, with stand-ins for the driver and nvidia-ctk, and with NVIDIA's real MPS control program.
"""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests import PROJECT
from tests.e2e.charts import CHART, installed, load_image, with_config
from tests.e2e.rig import MPS_PROGRAMS, Pod, allocatable, get, kubectl, run
from tests.support.configs import named, shared
from tests.support.gpu_node import RTX4090, T4
from tests.support.waiting import eventually, steadily

DRIVER = Path("/run/nvidia/driver")
VALIDATIONS = Path("/run/nvidia/validations")
TOOLKIT = Path("/usr/local/nvidia/toolkit")
RUNTIME_CLASS = "{apiVersion: node.k8s.io/v1, kind: RuntimeClass, metadata: {name: nvidia}, handler: runc}"


@pytest.fixture
def values(node):
    node.plug(T4, RTX4090)
    load_image()
    kubectl("apply", "-f", "-", stdin=RUNTIME_CLASS)
    kubectl("label", "node/node-1", "nvidia.com/gpu.deploy.device-plugin=true")
    # An overlay, so that the toolkit's folder is made in the cluster's mount namespace alone.
    for folder in ("/run/overlay/upper", "/run/overlay/work"):
        Path(folder).mkdir(parents=True)
    layers = "lowerdir=/usr/local,upperdir=/run/overlay/upper,workdir=/run/overlay/work"
    run("mount", "-t", "overlay", "-o", layers, "overlay", "/usr/local")
    # Setting the compute mode writes to the stand-in's state, and the driver's root is read-only.
    mps_root = node.root / "mps"
    mps_root.mkdir()
    (mps_root / "nvml.state").hardlink_to(node.root / "nvml.state")
    env = {"PATH": f"/opt/nvdp/bin:/bin:/host{DRIVER}/usr/bin", "FAKE_NVML_STATE": "/mps/nvml.state"}
    yield {
        "image": {"tag": "test"},
        "devicePlugin": {"enableHostNetwork": True},
        "extraEnv": [{"name": name, "value": value} for name, value in env.items()],
        "mps": {"root": str(mps_root), "shmSize": "8Mi"},
    }
    run("umount", "--lazy", "/usr/local")


def write_program(path, text):
    path.write_text(text)
    path.chmod(0o755)


def start_operators_pods(node):
    node.write("usr/lib64/libcuda.so.570.124.06", "the driver's")
    shutil.copytree(MPS_PROGRAMS, node.root / "usr/bin")
    DRIVER.mkdir(parents=True)
    run("mount", "--bind", node.root, DRIVER)
    (VALIDATIONS / "driver-ready").write_text(
        f"IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT={DRIVER}\nDRIVER_ROOT_CTR_PATH=/driver-root\n"
        f"NVIDIA_DEV_ROOT={DRIVER}\nDEV_ROOT_CTR_PATH=/driver-root\n"
    )
    TOOLKIT.mkdir(parents=True, exist_ok=True)
    stand_in = (PROJECT / "tests/support/nvidia_ctk.py").read_text()
    write_program(TOOLKIT / "nvidia-ctk.real", f"#!/opt/nvdp/bin/python\n{stand_in}")
    write_program(TOOLKIT / "nvidia-ctk", f'#!/bin/sh\n{TOOLKIT}/nvidia-ctk.real "$@"\n')
    write_program(TOOLKIT / "nvidia-cdi-hook", "#!/bin/sh\n")
    (VALIDATIONS / "toolkit-ready").touch()


def waiting_pods():
    pods = get("-n", "kube-system", "pods")["items"]
    statuses = (status for pod in pods for status in pod["status"].get("initContainerStatuses", ()))
    return sum("running" in status["state"] for status in statuses)


def test_both_pods_wait_for_the_toolkit_and_then_gpus_are_served_through_cdi_and_mps(node, values):
    values |= with_config(named(ada="*4090") | shared("mps", gpu=2))
    values["config"]["default"] = "only"
    with installed(values, "-f", CHART / "values-gpu-operator.yaml"):
        eventually(waiting_pods, 2, 60)
        steadily(lambda: (waiting_pods(), allocatable()), (2, {}), 2)
        start_operators_pods(node)
        try:
            eventually(allocatable, {"gpu": 2, "ada": 1}, 90)
        finally:
            selector = "--selector=app.kubernetes.io/instance=gpus"
            subprocess.run(["kubectl", "-n", "kube-system", "logs", selector, "--tail=40"])

        whole = Pod("whole", {"ada": 1})
        client = Pod("client", {"gpu": 1})
        assert whole.running().sh("ls /dev/nvidia[0-9]*") == "/dev/nvidia0"
        assert whole.sh("cat /usr/lib64/libcuda.so.*") == "the driver's"
        assert client.running().sh("stat -c %F $CUDA_MPS_PIPE_DIRECTORY/control") == "socket"

        # The client and the MPS server share one /dev/shm, and it is bounded.
        assert "No space left" in client.sh("dd if=/dev/zero of=/dev/shm/fill bs=1M count=9 2>&1; true")
        mps_pod = "daemonset/gpus-nvidia-device-plugin-mps"
        size = kubectl("-n", "kube-system", "exec", mps_pod, "--", "busybox", "stat", "-c%s", "/dev/shm/fill")
        assert int(size) == 8 << 20
