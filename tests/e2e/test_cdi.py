"""Pods that start through CDI, on containerd 1.7. The stand-in nvidia-ctk writes the spec."""

import os
import shutil

import pytest

from tests.e2e.rig import Pod, allocatable
from tests.support.configs import named, partitioned
from tests.support.gpu_node import A100, RTX3090, RTX4090, T4
from tests.support.programs import install
from tests.support.waiting import eventually

HOOK = '#!/bin/sh\necho "$@" >>"$0.calls"\n'


@pytest.fixture
def start(node, plugin, tmp_path):
    """Starts nvdp with the toolkit on its PATH. The driver's root is not /, as with a driver container."""
    toolkit = install(tmp_path / "toolkit", "nvidia-ctk", "nvidia_ctk.py")
    hook = toolkit / "nvidia-cdi-hook"
    hook.write_text(HOOK)
    hook.chmod(0o755)
    node.write("usr/lib64/libcuda.so.570.124.06", "the driver's")

    def start(config, strategy="cdi-cri"):
        path = f"{toolkit}:{os.environ['PATH']}"
        plugin.start(config, f"--device-list-strategy={strategy}", PATH=path, NVIDIA_CDI_HOOK_PATH=str(hook))

    yield start
    plugin.kill()
    shutil.rmtree("/run/cdi", ignore_errors=True)


def device_nodes(pod):
    return sorted(pod.sh("find /dev -type c -name 'nvidia*[0-9]'").split())


@pytest.mark.parametrize("strategy", ["cdi-cri", "cdi-annotations"])
def test_container_gets_exactly_its_gpus_also_of_two_models(node, start, tmp_path, strategy):
    node.plug(RTX3090, RTX4090, T4)
    start(named(ampere="*3090", ada="*4090"), strategy)
    eventually(allocatable, {"ampere": 1, "ada": 1, "gpu": 1})
    both = Pod("both", {"ampere": 1, "ada": 1})
    single = Pod("single", {"gpu": 1})
    assert device_nodes(both.running()) == ["/dev/nvidia1", "/dev/nvidia2"]
    assert device_nodes(single.running()) == ["/dev/nvidia0"]
    assert both.sh("cat /usr/lib64/libcuda.so.*") == "the driver's"
    assert (tmp_path / "toolkit/nvidia-cdi-hook.calls").read_text() == "update-ldcache\n" * 2


def test_slice_that_nvdp_cuts_gets_its_capability_nodes(node, start):
    node.plug(A100)
    shutil.rmtree(node.root / "dev/nvidia-caps", ignore_errors=True)
    start(partitioned(2) | {"flags": {"migStrategy": "single"}})
    eventually(allocatable, {"gpu": 2})
    pods = [Pod(name, {"gpu": 1}) for name in ("a", "b")]
    first, second = (set(device_nodes(pod.running())) for pod in pods)
    assert (len(first), len(second), first & second) == (3, 3, {"/dev/nvidia0"})
