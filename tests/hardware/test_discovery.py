"""The real pynvml code, against the stand-in library."""

import json
from dataclasses import replace

import pynvml
import pytest

from nvdp.config.settings import Flags
from nvdp.hardware import catalog, nvml
from nvdp.hardware.backend import GpuBackend, NeedsRestart
from nvdp.model import Event, Reading
from nvdp.planning.allocation import allocate
from tests.support.configs import offered, plan_of
from tests.support.gpu_node import (
    A100,
    DOUBLE_BIT_ECC,
    NVSWITCH,
    OWN_LIBRARY_PATH,
    T4,
    VERSION_MISMATCH,
    Card,
    uuid,
)
from tests.support.plugin import nvdp

NOTHING = frozenset()


@pytest.fixture
def machine(gpus):
    machine = GpuBackend(probing=False)
    yield machine
    machine.close()


def survey(machine, released=NOTHING, **flags):
    return machine.survey(Flags(**flags), frozenset(released))


def notices(found, level):
    return [notice.text for notice in found.notices if notice.level == level]


def fail(monkeypatch, function, code):
    def failing(*_):
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, function, failing)


def test_gpus_are_described_and_their_nodes_go_by_minor_number(gpus, machine):
    gpus.plug(T4, A100).gpus[1].clique = 7
    node = survey(machine).node
    assert [(g.uuid, g.product, g.memory_mib, g.pci, g.nodes, g.mig) for g in node.gpus] == [
        (uuid(0), "Tesla T4", 15360, "0000:a0:00.0", ("/dev/nvidia1",), None),
        (uuid(1), A100.name, 40960, "0000:a1:00.0", ("/dev/nvidia0",), False),
    ]
    assert (node.driver, node.cuda, node.nodes_on_host) == ("570.124.06", "12.8", True)
    assert node.gpus[1].clique == "ab000000-0000-0000-0000-000000000001.7"


def test_each_answer_is_optional(gpus, machine):
    gpus.plug(Card("NVIDIA GB10", mib=0), T4, T4)
    gpus.gpus[1].minor, gpus.gpus[2].name = -1, b"Bad \xff\n name"
    found = survey(machine)
    first, second, third = found.node.gpus
    assert (first.memory_mib, second.nodes, third.product) == (None, (), "Bad \ufffd\\n name")
    assert (offered(plan_of({}, found.node)), notices(found, "warning")) == ({"gpu": 3}, [])


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, pynvml.NVML_ERROR_UNKNOWN])
@pytest.mark.parametrize(
    "function",
    "Name PciInfo MinorNumber MemoryInfo MemoryAffinity CudaComputeCapability GpuFabricInfo FieldValues "  # noqa: SIM905
    "TotalEccErrors SupportedEventTypes NvLinkState TopologyCommonAncestor".split(),
)
def test_gpu_is_offered_whichever_lesser_call_fails(gpus, machine, monkeypatch, function, code):
    gpus.plug(T4, T4)
    fail(monkeypatch, f"nvmlDeviceGet{function}", code)
    found = survey(machine)
    assert offered(plan_of({}, found.node)) == {"gpu": 2}
    assert not any(reading.lost for reading in found.readings.values())


def test_function_that_an_old_driver_lacks_is_not_supported(gpus, machine):
    gpus.plug(T4)
    survey(machine)
    handle = nvml.call("DeviceGetHandleByIndex", 0)
    assert [nvml.ask(f"DeviceGet{name}", handle) for name in ("MPSComputeRunningProcesses", "Serial")] == [
        None
    ] * 2


def test_dead_and_display_only_gpus_are_skipped_with_the_reason(gpus, machine):
    gpus.plug(T4, T4, Card("NVIDIA DGX Display")).gpus[0].lost = 1
    node = survey(machine).node
    assert [gpu.index for gpu in node.gpus] == [1]
    assert "GPU is lost" in node.skipped["0"]
    assert node.skipped["2"] == "it only drives a display"


@pytest.mark.parametrize(
    ("mask", "sysfs", "with_cpus", "numa"),
    [
        ((0, 1), "3", "0-3", (0, 1)),
        ((), "1", "0-1", (1,)),
        ((), "-1", "0", ()),
        ((1, 2, 9), "0", "0-1,4", (1,)),
    ],
)
def test_numa_nodes_come_from_the_driver_else_sysfs_and_have_cpus(
    gpus, machine, mask, sysfs, with_cpus, numa
):
    gpus.plug(replace(T4, numa=mask))
    gpus.write("sys/bus/pci/devices/0000:a0:00.0/numa_node", sysfs)
    gpus.write("sys/devices/system/node/has_cpu", with_cpus)
    found = survey(machine)
    assert (found.node.gpus[0].numa, len(notices(found, "info"))) == (numa, int(not mask))


def test_numa_error_is_a_warning(gpus, machine, monkeypatch):
    gpus.plug(T4)
    fail(monkeypatch, "nvmlDeviceGetMemoryAffinity", pynvml.NVML_ERROR_UNKNOWN)
    assert "nvmlDeviceGetMemoryAffinity" in notices(survey(machine), "warning")[0]


def test_links_count_pcie_nvlink_and_nvswitch(gpus, machine):
    gpus.plug(*[T4] * 5)
    for gpu, peer in {0: 2, 2: 0, 3: NVSWITCH, 4: NVSWITCH}.items():
        gpus.gpus[gpu].nvlink_peer = peer
    found = survey(machine).node.gpus
    assert (list(found[0].links.values()), found[3].links[uuid(4)]) == ([50, 420, 20, 10], 410)


@pytest.mark.parametrize("unprivileged", [0, 1])
def test_slices_have_their_profile_and_capability_nodes(gpus, machine, unprivileged):
    gpus.plug(A100.cut((3, 4), (1, 2), (1, 1))).state.unprivileged = unprivileged
    node = survey(machine).node
    assert [part.profile for part in node.gpus[0].slices] == ["3g.20gb", "1g.10gb", "1g.5gb"]
    result = plan_of({"flags": {"migStrategy": "mixed"}}, node)
    answer = allocate(result, "nvidia.com/mig-1g.10gb", [node.gpus[0].slices[1].uuid])
    assert list(answer.devices)[2:] == ["/dev/nvidia0", *(f"/dev/nvidia-caps/nvidia-cap{n}" for n in (5, 6))]


def test_wsl_has_one_device(gpus):
    gpus.plug(T4, T4).write("dev/dxg", "")
    machine = GpuBackend(probing=False)
    assert [(gpu.uuid, gpu.nodes) for gpu in survey(machine).node.gpus] == [("all", ("/dev/dxg",))]
    machine.close()


def test_tegra_has_one_device_with_or_without_nvml(gpus, machine, monkeypatch):
    gpus.plug(Card("Orin (nvgpu)")).write("etc/nv_tegra_release", "# R36")
    assert [gpu.uuid for gpu in survey(machine).node.gpus] == ["tegra"]
    machine.close()
    fail(monkeypatch, "nvmlInit", pynvml.NVML_ERROR_LIBRARY_NOT_FOUND)
    assert [gpu.uuid for gpu in survey(machine).node.gpus] == ["tegra"]


def test_events_and_readings_name_their_gpu_and_instance(gpus, machine):
    gpus.plug(T4, A100.cut((3, 4), (3, 4)))
    gpus.gpus[0].ecc_errors, gpus.gpus[0].recovery_action = 2, 1
    assert survey(machine).readings == {uuid(0): Reading(False, 2, 1), uuid(1): Reading()}
    gpus.xid(1, 94, instance=1)
    gpus.xid(0, DOUBLE_BIT_ECC)
    assert machine.wait(0) == ([Event(uuid(1), 94, 2), Event(uuid(0), None)], True)


def test_gpu_without_events_is_flagged(gpus, machine):
    gpus.plug(T4, T4).gpus[1].no_events = 1
    assert survey(machine).unmonitored == {uuid(1)}


def test_released_gpu_is_remembered_but_not_held_open(gpus, machine):
    gpus.plug(T4, T4)
    survey(machine)
    assert len(survey(machine, {uuid(0)}).node.gpus) == 2
    assert [gpus.gpus[n].attached for n in (0, 1)] == [0, 1]


def test_gpus_and_slices_that_come_and_go_are_followed(gpus, machine):
    gpus.plug(A100.cut((3, 4), (3, 4)), T4)
    for count, live in ((1, 1), (2, 0), (1, 1)):
        gpus.state.count, gpus.gpus[0].instances[1].live = count, live
        node = survey(machine).node
        assert (len(node.gpus), len(node.gpus[0].slices)) == (count, 1 + live)


def test_driver_upgrade_asks_for_a_new_process(gpus, machine):
    gpus.plug(T4)
    survey(machine)
    gpus.state.init_error = VERSION_MISMATCH
    with pytest.raises(NeedsRestart):
        survey(machine)


def test_library_is_found_under_the_container_driver_root(gpus):
    gpus.plug(T4)
    done = nvdp("plan", "-o", "json", LD_LIBRARY_PATH=OWN_LIBRARY_PATH, DRIVER_ROOT_CTR_PATH=str(gpus.root))
    assert json.loads(done.stdout)["resources"]["nvidia.com/gpu"]["devices"] == [uuid(0)]


def test_capture_opens_as_the_node_it_was_taken_from(gpus, machine, command, tmp_path):
    gpus.plug(A100.cut((3, 4), (1, 1)), T4)
    (tmp_path / "node.json").write_text(command("capture")[1])
    assert catalog.load(str(tmp_path / "node.json")) == survey(machine).node
