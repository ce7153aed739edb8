"""These tests run the real pynvml code against the stand-in library, and check what nvdp makes of it."""

import json
from dataclasses import replace

import pynvml
import pytest

from nvdp.config.settings import Flags
from nvdp.hardware import catalog
from nvdp.hardware.driver import mig_names, nvml
from nvdp.hardware.driver.client import read_inventory
from nvdp.hardware.driver.messages import InstanceProfile, MigDevice
from nvdp.model import CheckReading, Reading
from nvdp.planning.allocation import allocate
from tests.support.configs import offered, plan_of
from tests.support.gpu_node import (
    A100,
    EXCLUDED,
    FIRST_PID,
    GRAPHICS,
    MPS,
    NVSWITCH,
    OWN_LIBRARY_PATH,
    T4,
    UNOPENABLE,
    Card,
    uuid,
)
from tests.support.local_driver import LocalDriver
from tests.support.plugin import nvdp


@pytest.fixture
def driver(gpus, monkeypatch):
    return LocalDriver(monkeypatch)


def notices(found, level):
    return [notice.text for notice in found.notices if notice.level == level]


def fail(monkeypatch, function, code):
    def failing(*_):
        raise pynvml.NVMLError(code)

    monkeypatch.setattr(pynvml, function, failing)


def test_gpus_are_described_and_their_nodes_go_by_minor_number(gpus, driver):
    gpus.plug(T4, A100).gpus[1].clique = 7
    node = driver.inventory().node
    assert [(g.uuid, g.product, g.memory_mib, g.pci, g.nodes, g.mig) for g in node.gpus] == [
        (uuid(0), "Tesla T4", 15360, "0000:a0:00.0", ("/dev/nvidia1",), None),
        (uuid(1), A100.name, 40960, "0000:a1:00.0", ("/dev/nvidia0",), False),
    ]
    assert (node.driver, node.cuda, node.nodes_on_host) == ("570.124.06", "12.8", True)
    assert node.gpus[1].clique == "ab000000-0000-0000-0000-000000000001.7"


def test_each_answer_is_optional(gpus, driver):
    gpus.plug(Card("NVIDIA GB10", mib=0), T4, T4)
    gpus.gpus[1].minor = -1
    gpus.gpus[2].name = b"Bad \xff\n name"
    found = driver.inventory()
    first, second, third = found.node.gpus
    assert (first.memory_mib, second.nodes, third.product) == (None, (), "Bad \ufffd\\n name")
    assert (offered(plan_of({}, found.node)), notices(found, "warning")) == ({"gpu": 3}, [])


@pytest.mark.parametrize("code", [pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, pynvml.NVML_ERROR_UNKNOWN])
@pytest.mark.parametrize(
    "function",
    "Name PciInfo MinorNumber MemoryInfo MemoryAffinity CudaComputeCapability GpuFabricInfoV FieldValues "  # noqa: SIM905
    "RemappedRows CurrPcieLinkWidth MaxPcieLinkWidth PerformanceState "
    "TotalEccErrors SupportedEventTypes NvLinkState TopologyCommonAncestor".split(),
)
def test_gpu_is_offered_whichever_lesser_call_fails(gpus, driver, monkeypatch, function, code):
    gpus.plug(T4, T4)
    fail(monkeypatch, f"nvmlDeviceGet{function}", code)
    found = driver.inventory()
    assert offered(plan_of({}, found.node)) == {"gpu": 2}
    assert not any(reading.lost for reading in found.readings.values())


def test_function_that_an_old_driver_lacks_is_not_supported(gpus):
    gpus.plug(T4)
    nvml.start()
    handle = nvml.call("DeviceGetHandleByIndex", 0)
    answers = [nvml.call_if_supported(f"DeviceGet{name}", handle) for name in ("PowerUsage", "Serial")]
    nvml.stop()
    assert answers == [None, None]


def test_dead_and_display_only_gpus_are_skipped_with_the_reason(gpus, driver):
    gpus.plug(T4, T4, Card("NVIDIA DGX Display")).gpus[0].lost = 1
    node = driver.inventory().node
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
def test_numa_nodes_come_from_the_driver_else_sysfs_and_have_cpus(gpus, driver, mask, sysfs, with_cpus, numa):
    gpus.plug(replace(T4, numa=mask))
    gpus.write("sys/bus/pci/devices/0000:a0:00.0/numa_node", sysfs)
    gpus.write("sys/devices/system/node/has_cpu", with_cpus)
    found = driver.inventory()
    assert (found.node.gpus[0].numa, len(notices(found, "info"))) == (numa, int(not mask))


def test_numa_error_is_a_warning(gpus, driver, monkeypatch):
    gpus.plug(T4)
    fail(monkeypatch, "nvmlDeviceGetMemoryAffinity", pynvml.NVML_ERROR_UNKNOWN)
    assert "nvmlDeviceGetMemoryAffinity" in notices(driver.inventory(), "warning")[0].message


def test_links_count_pcie_nvlink_and_nvswitch(gpus, driver):
    gpus.plug(*[T4] * 5)
    for gpu, peer in {0: 2, 2: 0, 3: NVSWITCH, 4: NVSWITCH}.items():
        gpus.gpus[gpu].nvlink_peer = peer
    found = driver.inventory().node.gpus
    assert (list(found[0].links.values()), found[3].links[uuid(4)]) == ([50, 420, 20, 10], 410)


@pytest.mark.parametrize("unprivileged", [0, 1])
def test_slices_have_their_profile_and_capability_nodes(gpus, driver, unprivileged):
    gpus.plug(A100.cut((3, 4), (1, 2), (1, 1))).state.unprivileged = unprivileged
    node = driver.inventory().node
    assert [part.profile for part in node.gpus[0].slices] == ["3g.20gb", "1g.10gb", "1g.5gb"]
    result = plan_of({"flags": {"migStrategy": "mixed"}}, node)
    answer = allocate(result, "nvidia.com/mig-1g.10gb", [node.gpus[0].slices[1].uuid])
    assert list(answer.devices)[2:] == ["/dev/nvidia0", *(f"/dev/nvidia-caps/nvidia-cap{n}" for n in (5, 6))]


def test_profile_with_no_memory_or_an_impossible_size_is_left_out():
    sound = InstanceProfile(nvml_index=0, id=19, slices=1, memory_mib=4864, most=7, size=1, starts=(0,))
    profiles = (sound, sound._replace(memory_mib=0), sound._replace(size=2**32 - 1))
    assert [profile.name for profile in mig_names.named_profiles(profiles, 40960)] == ["1g.5gb"]
    assert mig_names.named_profiles((sound._replace(memory_mib=0),), None) == ()


def test_slice_without_attributes_goes_by_the_drivers_name():
    device = MigDevice("MIG-0", 0, "A100 MIG 1g.5gb", 7, 0, 19, memory_mib=4864, attributes={})
    assert mig_names.profile_name(device, (), 40960) == "1g.5gb"


def test_wsl_has_one_device(gpus):
    gpus.plug(T4, T4).write("dev/dxg", "")
    assert [(gpu.uuid, gpu.nodes) for gpu in read_inventory(Flags()).node.gpus] == [("all", ("/dev/dxg",))]


def test_tegra_has_one_device_with_or_without_nvml(gpus):
    gpus.plug(Card("Orin (nvgpu)")).write("etc/nv_tegra_release", "# R36")
    assert [gpu.uuid for gpu in read_inventory(Flags()).node.gpus] == ["tegra"]
    gpus.state.init_error = pynvml.NVML_ERROR_LIBRARY_NOT_FOUND
    assert [gpu.uuid for gpu in read_inventory(Flags()).node.gpus] == ["tegra"]


def test_readings_name_their_gpu(gpus, driver):
    gpus.plug(T4, A100.cut((3, 4), (3, 4)))
    gpus.gpus[0].ecc_errors = 2
    gpus.gpus[0].recovery_action = 1
    checks = CheckReading(fabric_state=0, pcie_width=16, slot_width=16)
    assert driver.inventory().readings == {
        uuid(0): Reading(False, 2, 1, checks=checks),
        uuid(1): Reading(checks=checks),
    }


def test_dead_imex_daemon_is_one_warning(gpus, driver):
    gpus.plug(T4, T4)
    gpus.gpus[0].recovery_action = gpus.gpus[1].recovery_action = 5
    (warning,) = notices(driver.inventory(), "warning")
    assert (warning.code, warning.facts) == ("ImexDomainDown", {"indices": [0, 1]})


@pytest.mark.parametrize("kind", [0, GRAPHICS, MPS])
def test_processes_of_every_kind_are_listed_by_gpu_and_slice(gpus, driver, kind):
    gpus.plug(T4, A100.cut((3, 4), (3, 4)))
    gpus.gpus[0].process_kind = gpus.gpus[1].process_kind = kind
    gpus.gpus[0].busy = 2
    gpus.gpus[1].instances[1].busy = 1
    idle, busy = gpus.uuids(1)
    assert driver.inventory().processes == {
        uuid(0): {FIRST_PID, FIRST_PID + 1},
        uuid(1): {FIRST_PID},
        idle: set(),
        busy: {FIRST_PID},
    }
    gpus.state.unprivileged = 1
    assert driver.inventory().processes.keys() == {uuid(0), idle, busy}


def test_gpu_that_the_driver_never_listed_is_unreadable_and_fits_count_rules(gpus, driver):
    rules = [{"name": "gpu", "devices": count, "rename": f"gpu-{count}", "replicas": 2} for count in (3, 1)]
    gpus.plug(T4, T4, T4, T4).gpus[1].removed = UNOPENABLE
    node = driver.inventory().node
    result = plan_of({"sharing": {"timeSlicing": {"resources": rules}}}, node)
    assert (node.unreadable, result.errors, sum(offered(result).values())) == (("3",), (), 6)
    gpus.restore(1)
    node = driver.inventory().node
    assert (node.skipped, [gpu.uuid for gpu in node.gpus]) == ({}, [uuid(0), uuid(2), uuid(3), uuid(1)])


def test_gpu_that_is_excluded_or_not_given_to_the_container_is_no_fault(gpus, driver):
    gpus.plug(T4, T4).gpus[1].removed = EXCLUDED
    assert driver.inventory().node.skipped == {}
    gpus.gpus[1].removed = UNOPENABLE
    (gpus.root / f"dev/nvidia{gpus.gpus[1].minor}").unlink()
    assert driver.inventory().node.skipped == {}


def test_second_gpu_with_one_uuid_is_not_offered(gpus, driver):
    gpus.plug(T4, T4).gpus[1].uuid = uuid(0).encode()
    node = driver.inventory().node
    assert ([gpu.index for gpu in node.gpus], node.unreadable) == ([0], ("1",))


def test_gpu_without_events_is_flagged(gpus, driver):
    gpus.plug(T4, T4).gpus[1].no_events = 1
    assert driver.inventory().unmonitored == {uuid(1)}


def test_library_is_found_under_the_container_driver_root(gpus):
    gpus.plug(T4)
    done = nvdp("plan", "-o", "json", LD_LIBRARY_PATH=OWN_LIBRARY_PATH, DRIVER_ROOT_CTR_PATH=str(gpus.root))
    assert json.loads(done.stdout)["resources"]["nvidia.com/gpu"]["devices"] == [uuid(0)]


def test_capture_opens_as_the_node_it_was_taken_from(gpus, driver, command, tmp_path):
    gpus.plug(A100.cut((3, 4), (1, 1)), T4)
    (tmp_path / "node.json").write_text(command("capture")[1])
    assert catalog.load(str(tmp_path / "node.json")) == driver.inventory().node


def test_usable_memory_leaves_out_what_the_driver_reserves(gpus, monkeypatch):
    gpus.plug(T4, A100.cut((3, 4)))
    gpus.gpus[1].reserved_mib = 620
    units = LocalDriver(monkeypatch).inventory().node.units()
    assert [(unit.memory_mib, unit.usable_mib) for unit in units] == [
        (15360, 14967),
        (40960, 40340),
        (19456, 19456),
    ]
