"""These tests check on NVIDIA's real library what the stand-in could get wrong."""

import json
import os
import re
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.waiting import eventually, steadily

WELL, LOST, HANGS, CRASHES, UNOPENABLE = range(5)


def uuid(gpu):
    return f"GPU-{gpu:08x}-2222-3333-4444-555555555555"


def expect(kubelet, *gpus, seconds=30):
    def healthy():
        lists = kubelet.lists.get("nvidia.com/gpu") or [[]]
        return sorted(device.ID for device in lists[-1] if device.health == "Healthy")

    eventually(healthy, [uuid(gpu) for gpu in gpus], seconds)


def open_gpus():
    """By PID. The PID namespace is private."""
    minors = {}
    for descriptor in Path("/proc").glob("[0-9]*/fd/*"):
        with suppress(OSError):
            if device := re.search(r"/dev/nvidia(\w+)", os.readlink(descriptor)):
                minors.setdefault(int(descriptor.parts[2]), set()).add(device[1])
    return minors


def test_gpus_are_discovered(plugin):
    gpus = json.loads(plugin.run("capture").stdout)["gpus"]
    assert [(gpu["uuid"], gpu["product"], gpu["pci"], gpu["nodes"], gpu["compute"]) for gpu in gpus] == [
        (uuid(n), "NVIDIA A100-SXM4-40GB", f"0000:0{n + 1}:00.0", [f"/dev/nvidia{n}"], [8, 0])
        for n in range(3)
    ]


def test_xids_arrive_and_a_release_closes_every_gpu(plugin, kubelet, kernel):
    plugin.start()
    expect(kubelet, 0, 1, 2)
    ((child, minors),) = open_gpus().items()
    assert (child != plugin.process.pid, minors) == (True, {"0", "1", "2", "ctl"})
    kernel.xid(0, 13)
    kernel.xid(1, 119)
    expect(kubelet, 0, 2)

    assert plugin.run("release").returncode == 0
    steadily(open_gpus, {}, 2)
    assert kubelet.admit("job", "nvidia.com/gpu")
    assert plugin.run("health", "clear", "1").returncode == 0
    assert plugin.run("release", "--seconds", "0").returncode == 0
    eventually(lambda: {device["health"] for device in plugin.status()["devices"]}, {"healthy"})
    kernel.xid(2, 79)
    expect(kubelet, 0, 1)


@pytest.mark.parametrize("sickness", [LOST, HANGS, CRASHES], ids=["lost", "hangs", "crashes"])
def test_sick_gpu_costs_itself_and_hides_no_xid(plugin, kubelet, kernel, sickness):
    plugin.start()
    expect(kubelet, 0, 1, 2)
    kernel.gpus[1] = sickness
    expect(kubelet, 0, 2)
    kernel.xid(2, 79)
    expect(kubelet, 0)


@pytest.mark.parametrize("sickness", [LOST, HANGS, CRASHES], ids=["lost", "hangs", "crashes"])
def test_gpu_that_is_sick_at_the_start_costs_itself(plugin, kubelet, kernel, sickness):
    kernel.gpus[1] = sickness
    plugin.start()
    expect(kubelet, 0, 2)
    kernel.gpus[1] = WELL
    expect(kubelet, 0, 1, 2)


def test_gpu_that_cannot_be_opened_after_a_restart_moves_no_index(plugin, kubelet, kernel):
    """From 550 on, the library leaves such a GPU out of its list."""
    plugin.start({"resources": {"ignore": [2]}})
    expect(kubelet, 0, 1)
    plugin.kill()
    kernel.gpus[0] = UNOPENABLE
    plugin.start()
    expect(kubelet, 1)
