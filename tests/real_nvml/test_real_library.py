"""These tests check on NVIDIA's real library what the stand-in could get wrong."""

import json
import os
import re
import shutil
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest

from tests.support.waiting import eventually, steadily

WELL, LOST, HANGS, CRASHES, UNOPENABLE, REMAP_FAILED, JOINING_FABRIC = range(7)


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

    def hears_an_xid():
        """The release ends a moment before the new child listens, and the driver keeps no earlier event."""
        kernel.xid(2, 79)
        return plugin.status()["devices"][2]["health"] == "unhealthy"

    eventually(lambda: list(open_gpus().values()), [minors])
    eventually(hears_an_xid)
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


def test_checks_fail_only_for_what_the_kernel_reports(kernel, plugin):
    """A minute passes at once here, and every check may withdraw."""

    def failed_checks():
        command = [sys.executable, "-m", "tests.real_nvml.failed_checks"]
        return json.loads(subprocess.check_output(command, env=os.environ | plugin.env))

    try:
        for gpu in range(3):
            device = Path(f"/sys/bus/pci/devices/0000:0{gpu + 1}:00.0")
            device.mkdir(parents=True)
            (device / "driver").symlink_to("nvidia")
            for name, text in {"vendor": "0x10de", "device": "0x20b0", "class": "0x030200"}.items():
                (device / name).write_text(text)
            Path(f"/dev/nvidia{gpu}").touch()
        assert failed_checks() == {"gpus": 3, "failed": []}
        kernel.gpus[:] = REMAP_FAILED, WELL, JOINING_FABRIC
        assert failed_checks()["failed"] == [["rowRemapFailure", "0000:01:00.0"], ["fabric", "0000:03:00.0"]]
        kernel.gpus[:] = WELL, UNOPENABLE, WELL
        assert failed_checks() == {"gpus": 2, "failed": [["missingGpu", "0000:02:00.0"]]}
        Path("/dev/nvidia1").unlink()
        assert failed_checks() == {"gpus": 2, "failed": []}
    finally:
        shutil.rmtree("/sys/bus")
        for gpu in range(3):
            Path(f"/dev/nvidia{gpu}").unlink(missing_ok=True)


def test_each_call_of_a_sample_is_answered_or_refused_without_harm(plugin):
    command = [sys.executable, "-m", "tests.real_nvml.use_calls"]
    done = json.loads(subprocess.check_output(command, env=os.environ | plugin.env))
    print(done)
    lists = (f"DeviceGet{kind}RunningProcesses_v3" for kind in ("Compute", "Graphics", "MPSCompute"))
    card = ("MemoryInfo", "PowerUsage", "Temperature", "CurrentClocksEventReasons", "UtilizationRates")
    gpm = ("QueryDeviceSupport", "SampleAlloc", "MigSampleGet", "MetricsGet", "SampleFree")
    expected = {
        *lists,
        *(f"DeviceGet{name}" for name in (*card, "ProcessUtilization")),
        *(f"Gpm{n}" for n in gpm),
    }
    assert expected <= {function for function, outcome in done["outcomes"].items() if outcome != "absent"}
    assert done["uuid"] == uuid(0)


def test_sampling_keeps_its_child_and_every_gpu(plugin, kubelet):
    plugin.start({}, "--sample-seconds=1")
    expect(kubelet, 0, 1, 2)
    children = open_gpus()

    def sampled():
        gpus = json.loads(plugin.run("top", "-o", "json").stdout)["gpus"]
        return [gpu["gpu"] for gpu in gpus if "memoryUsedBytes" in gpu]

    eventually(sampled, [uuid(gpu) for gpu in range(3)])
    steadily(open_gpus, children, 4)
    expect(kubelet, 0, 1, 2)
