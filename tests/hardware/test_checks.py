"""These tests take the checks for faults without an XID from the stand-in library and sysfs to a verdict."""

import pynvml
import pytest

from nvdp.config import reader
from nvdp.config.reader import Override
from nvdp.daemon.health_tracker import HealthTracker
from nvdp.hardware import pci_bus
from nvdp.hardware.child import check_queries, session
from nvdp.hardware.driver import nvml
from nvdp.hardware.driver.messages import Poll
from nvdp.model import Check
from tests.support.configs import text_of
from tests.support.faults import in_words
from tests.support.gpu_node import (
    A100,
    COMPLETED,
    EXCLUDED,
    H100,
    IN_PROGRESS,
    NOT_STARTED,
    NVSWITCH,
    PASSTHROUGH,
    RTX3090,
    T4,
    UNOPENABLE,
    Card,
    pci,
    uuid,
)
from tests.support.local_driver import LocalDriver

IDLE = pynvml.NVML_PSTATE_8


class Watched:
    """The stand-in node, polled and judged as the daemon would."""

    def __init__(self, gpus, monkeypatch, folder):
        self.node = gpus
        self.gpus = gpus.gpus
        self.monkeypatch = monkeypatch
        self.folder = folder
        self.config = {}
        self.overrides = {}
        self.flags = {}
        self.now = 100.0
        self.faults = {}
        self.restart()

    def restart(self):
        self.driver = LocalDriver(self.monkeypatch)
        self.tracker = HealthTracker(self.folder, "boot", 10)

    def plug(self, *cards, **fields):
        self.node.plug(*cards)
        for index in range(len(cards)):
            self.node.put_on_bus(index)
            self.set(index, **fields)

    def set(self, index, **fields):
        for name, value in fields.items():
            setattr(self.gpus[index], name, value)

    def hide(self, index):
        """As the container runtime keeps a GPU from a pod."""
        self.gpus[index].removed = UNOPENABLE
        (self.node.root / f"dev/nvidia{self.gpus[index].minor}").unlink()

    def fail(self, function, code):
        def failing(*_):
            raise pynvml.NVMLError(code)

        self.monkeypatch.setattr(pynvml, f"nvmlDeviceGet{function}", failing)

    def poll(self, after=0):
        """Gives what is reported."""
        self.now += after
        settings = reader.read_text(text_of(self.config), self.overrides)
        self.typed = self.tracker.update(settings, self.driver.inventory(**self.flags), [], self.now)
        self.faults = in_words(self.typed)
        return [str(failed.reason) for failed in self.tracker.failed_checks]

    def lasting(self):
        self.poll()
        return self.poll(after=60)


@pytest.fixture
def node(gpus, monkeypatch, tmp_path):
    monkeypatch.delenv("NVIDIA_VISIBLE_DEVICES", raising=False)
    return Watched(gpus, monkeypatch, tmp_path)


# Healthy nodes.


def hgx(node):
    node.plug(*[H100] * 8, nvlink_peer=NVSWITCH, nvlinks=18, fabric_state=COMPLETED)


def passthrough_gpus(node):
    node.plug(T4, T4, T4)
    node.node.remove(1)
    node.node.remove(2)
    node.node.put_on_bus(1, driver="vfio-pci")
    node.node.put_on_bus(2, driver=None, driver_override="vfio-pci")


def virtual_functions(node):
    node.plug(A100)
    node.node.device("nvidia1", 195, 1)
    node.node.put_on_bus(1, physfn="")
    node.node.put_on_bus(2, driver=None, physfn="")


def pod_that_sees_some_gpus(node):
    node.plug(T4, T4, T4, T4)
    node.hide(0)
    node.hide(2)


def pod_that_sees_some_gpus_and_the_hosts_dev(node):
    node.plug(T4, T4)
    for minor in (0, 1):
        node.node.write(f"driver-root/dev/nvidia{minor}", "")
    node.flags = {"container_dev_root": "/driver-root"}
    node.monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "0")
    node.hide(1)


def node_that_is_a_container_with_some_gpus(node):
    pod_that_sees_some_gpus(node)
    node.monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all")


def excluded_gpu(node):
    node.plug(T4, T4)
    node.set(1, removed=EXCLUDED)


def display_card_that_is_too_old_for_the_driver(node):
    node.plug(A100)
    node.node.put_on_bus(1, driver=None, device="0x128b", **{"class": "0x030000"})


def display_card_that_the_driver_has(node):
    node.plug(A100, Card("NVIDIA DGX Display"))


def other_devices_on_the_bus(node):
    node.plug(T4)
    node.node.put_on_bus(1, driver=None, **{"class": "0x068000"})  # an NVSwitch
    node.node.put_on_bus(2, driver=None, **{"class": "0x040300"})  # a card's audio
    node.node.put_on_bus(3, driver=None, vendor="0x1a03", **{"class": "0x030000"})  # the BMC's display


def narrow_slot_that_nvml_knows_of(node):
    node.plug(RTX3090, RTX3090)
    node.set(1, pcie_width=8, pcie_max_width=8)


def narrow_slot_that_only_sysfs_knows_of(node):
    node.plug(RTX3090, RTX3090)
    node.set(1, pcie_width=4)
    node.node.put_on_bus(1, port_width=4)


def slots_that_share_their_lanes(node):
    node.plug(RTX3090, RTX3090, pcie_width=8)


def narrow_card_of_another_model(node):
    node.plug(A100, T4)
    node.set(1, pcie_width=8)


def idle_gpu_that_narrows_its_link(node):
    node.plug(RTX3090, RTX3090)
    node.poll()
    node.set(1, pcie_width=2, performance_state=IDLE)


def cards_without_a_bridge(node):
    node.plug(A100, A100, nvlink_peer=0, nvlinks=12, nvlinks_down=12)


def odd_card_beside_a_bridged_pair(node):
    node.plug(A100, A100, A100, nvlink_peer=0, nvlinks=12)
    node.set(0, nvlink_peer=1)
    node.set(2, nvlinks_down=12)


def cards_that_use_some_of_their_links(node):
    node.plug(H100, H100, nvlink_peer=0, nvlinks=18, nvlinks_down=6)


def uneven_part_of_a_mesh(node):
    node.plug(*[Card("Tesla V100-SXM2-16GB")] * 4, nvlink_peer=0, nvlinks=6, nvlinks_down=1)
    node.set(0, nvlinks_down=2)
    node.set(1, nvlinks_down=2)


def links_that_fall_asleep(node):
    hgx(node)
    node.poll()
    node.set(3, nvlinks_asleep=18)


def mig_mode_beside_whole_twins(node):
    node.plug(A100.cut((3, 4), (3, 4)), A100, A100, nvlink_peer=NVSWITCH)
    node.poll()
    node.set(1, mig_on=1)


def mig_mode_at_the_far_end_of_a_bridge(node):
    node.plug(A100, A100, nvlink_peer=0)
    node.set(0, nvlink_peer=1)
    node.poll()
    node.set(1, mig_on=1)


def mig_mode_that_keeps_a_gpu_from_its_fabric(node):
    node.plug(H100, H100, fabric_state=IN_PROGRESS)
    node.lasting()
    node.plug(H100.cut((7, 8)), H100.cut((7, 8)), fabric_state=IN_PROGRESS)


def fabric_whose_mask_denies_every_flaw(node):
    node.plug(H100, fabric_state=COMPLETED, fabric_health=0b0001_10_10_10_10)


def virtual_machine_with_narrow_links(node):
    node.plug(T4, T4, virtualization=PASSTHROUGH)
    node.poll()
    node.set(1, pcie_width=8)


CALLS = (
    *("RemappedRows", "GpuFabricInfoV", "GpuFabricInfo", "NvLinkState", "FieldValues"),
    *("CurrPcieLinkWidth", "MaxPcieLinkWidth", "PerformanceState"),
)


def old_driver(node):
    hgx(node)
    for function in CALLS:
        node.fail(function, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)


def calls_that_begin_to_fail(node):
    hgx(node)
    node.poll()
    for function in CALLS:
        node.fail(function, pynvml.NVML_ERROR_UNKNOWN)


def driver_that_gives_no_addresses(node):
    node.plug(T4, T4)
    node.fail("PciInfo", pynvml.NVML_ERROR_NOT_SUPPORTED)


def wsl(node):
    node.plug(RTX3090, RTX3090)
    node.set(1, pcie_width=4, fabric_state=NOT_STARTED)
    node.node.put_on_bus(2, driver=None)
    node.node.write("dev/dxg", "")
    node.restart()


def jetson(node):
    node.plug(Card("NVIDIA Thor"), fabric_state=NOT_STARTED)
    node.node.put_on_bus(1, driver=None)


@pytest.mark.parametrize(
    "kind",
    [
        *(hgx, passthrough_gpus, virtual_functions, excluded_gpu, other_devices_on_the_bus),
        *(pod_that_sees_some_gpus, pod_that_sees_some_gpus_and_the_hosts_dev),
        node_that_is_a_container_with_some_gpus,
        *(display_card_that_is_too_old_for_the_driver, display_card_that_the_driver_has),
        *(narrow_slot_that_nvml_knows_of, narrow_slot_that_only_sysfs_knows_of, slots_that_share_their_lanes),
        *(narrow_card_of_another_model, idle_gpu_that_narrows_its_link),
        *(cards_without_a_bridge, odd_card_beside_a_bridged_pair, cards_that_use_some_of_their_links),
        *(uneven_part_of_a_mesh, links_that_fall_asleep),
        *(mig_mode_beside_whole_twins, mig_mode_at_the_far_end_of_a_bridge),
        *(mig_mode_that_keeps_a_gpu_from_its_fabric, fabric_whose_mask_denies_every_flaw),
        virtual_machine_with_narrow_links,
        *(old_driver, calls_that_begin_to_fail, driver_that_gives_no_addresses, wsl, jetson),
    ],
)
def test_healthy_node_raises_no_alarm(node, kind):
    node.config = {"health": {"withdrawFor": list(map(str, Check))}}
    kind(node)
    assert (node.lasting(), node.faults) == ([], {})


# Row remapping.

REMAP = "a bad row of its memory could not be remapped"


def test_failed_remapping_withdraws_at_once_and_neither_mig_nor_a_restart_nor_a_clear_hides_it(node):
    node.plug(A100, A100)
    node.set(1, remap_failed=1)
    assert (node.poll(), node.faults) == ([f"GPU 1 ({A100.name}): {REMAP}"], {uuid(1): REMAP})
    node.plug(A100, A100.cut((7, 8)))
    node.restart()
    node.poll()
    assert node.tracker.clear({uuid(1)}) == {uuid(1): f"nothing; the driver still says that {REMAP}"}
    assert (len(node.lasting()), node.faults) == (1, {uuid(1): REMAP})


def test_fault_of_a_check_joins_the_others_and_outlasts_their_clearing(node):
    node.plug(A100, remap_failed=1, ecc_errors=1)
    node.poll()
    assert node.faults == {uuid(0): f"uncorrectable ECC error, {REMAP}"}
    assert node.tracker.clear({uuid(0)}) == {
        uuid(0): f"uncorrectable ECC error; the driver still says that {REMAP}"
    }
    node.poll()
    assert node.faults == {uuid(0): REMAP}


# A missing GPU.


def missing(index):
    return f"GPU {pci(index)}: it is on the PCI bus, but the driver cannot use it"


@pytest.mark.parametrize("sickness", [{"removed": UNOPENABLE}, {"lost": 1}], ids=["not listed", "lost"])
def test_gpu_that_failed_at_boot_is_named_by_its_address_until_it_works(node, sickness):
    node.plug(T4, T4, A100)
    node.set(2, **sickness)
    assert (node.poll(), node.faults) == ([missing(2)], {})
    node.set(2, removed=0, lost=0)
    assert node.poll() == []


def test_twin_that_no_driver_took_is_missing_until_it_is_given_to_vfio(node):
    node.plug(T4, T4)
    node.hide(1)
    node.node.put_on_bus(1, driver=None)
    assert node.poll() == [missing(1)]
    node.node.put_on_bus(1, driver="vfio-pci")
    assert node.poll() == []


def test_pod_that_asks_for_all_gpus_misses_one_that_the_hosts_dev_has(node):
    pod_that_sees_some_gpus_and_the_hosts_dev(node)
    node.monkeypatch.setenv("NVIDIA_VISIBLE_DEVICES", "all")
    assert node.poll() == [missing(1)]


def test_gpu_that_was_seen_and_then_lost_has_only_its_own_fault(node):
    node.plug(T4, T4)
    node.poll()
    node.set(1, removed=UNOPENABLE)
    assert (node.poll(), node.faults) == ([], {uuid(1): "the GPU does not answer"})


# The fabric.


@pytest.mark.parametrize(
    ("fields", "problem"),
    [
        ({"fabric_state": NOT_STARTED}, "it has not joined the NVLink fabric"),
        ({"fabric_state": IN_PROGRESS}, "it has not joined the NVLink fabric"),
        ({"fabric_status": 23}, "it failed to join the NVLink fabric, with NVML error 23"),
        ({"fabric_status": 3}, "the driver has left it out of the NVLink fabric, as it does a degraded GPU"),
        ({"fabric_health": 0b10_10_10_01}, "its NVLink fabric is degraded by low bandwidth"),
        (
            {"fabric_health": 0b01_01_10_10},
            "its NVLink fabric is degraded by a bad route and an access timeout",
        ),
        ({"fabric_health": 4 << 8}, "its NVLink fabric is degraded by a wrong configuration"),
    ],
)
def test_fabric_is_reported_once_it_has_lasted_a_minute_across_a_restart(node, fields, problem):
    hgx(node)
    node.set(2, **fields)
    assert node.poll() == node.poll(after=59) == []
    node.restart()
    assert (node.poll(after=1), node.faults) == ([f"GPU 2 ({H100.name}): {problem}"], {})
    node.set(2, fabric_state=COMPLETED, fabric_status=0, fabric_health=0)
    assert node.poll() == []


def test_problem_does_not_last_on_old_evidence(node):
    node.plug(H100, fabric_state=IN_PROGRESS)
    node.poll()
    node.tracker.update(reader.read_text(""), node.driver.latest, [], node.now + 3600)
    assert node.tracker.failed_checks == ()


@pytest.mark.parametrize(
    ("function", "code"),
    [
        ("GpuFabricInfo", pynvml.NVML_ERROR_FUNCTION_NOT_FOUND),
        ("GpuFabricInfoV", pynvml.NVML_ERROR_FUNCTION_NOT_FOUND),
        ("GpuFabricInfoV", pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH),
    ],
)
def test_either_fabric_call_serves(node, function, code):
    node.plug(H100, H100, clique=7)
    node.set(1, fabric_state=IN_PROGRESS)
    node.fail(function, code)
    assert len(node.lasting()) == 1
    assert [gpu.clique and gpu.clique[-3:] for gpu in node.driver.latest.node.gpus] == ["1.7", None]


def test_deprecated_fabric_call_is_not_made_where_the_driver_has_its_successor(node, monkeypatch):
    node.plug(H100, T4)
    node.set(0, clique=7)
    monkeypatch.setattr(pynvml, "nvmlDeviceGetGpuFabricInfo", lambda *_: pytest.fail("it was called"))
    assert node.poll() == []


# Links.


def problems(node):
    return [reason.replace(f" ({node.gpus[0].name.decode()})", "") for reason in node.lasting()]


def test_gpus_behind_a_switch_are_held_to_the_best_of_them(node):
    hgx(node)
    node.set(1, nvlinks_down=1)
    node.set(5, nvlinks_down=18)
    assert node.poll() == []
    assert problems(node) == ["GPU 1: only 17 of 18 NVLinks are up", "GPU 5: only 0 of 18 NVLinks are up"]
    assert node.faults == {}


def test_bridged_gpu_is_held_to_its_worst_twin_and_to_what_it_had(node):
    node.plug(A100, A100, A100, A100, nvlink_peer=0, nvlinks=12)
    node.set(3, nvlinks_down=4)
    assert problems(node) == ["GPU 3: only 8 of 12 NVLinks are up"]
    node.set(3, nvlinks_down=0)
    assert node.poll() == []
    node.restart()
    for index in range(4):
        node.set(index, nvlinks_down=12)
    assert problems(node) == [f"GPU {index}: only 0 of 12 NVLinks are up" for index in range(4)]


def test_pcie_link_is_held_to_its_twins_as_far_as_its_slot_allows(node):
    node.plug(T4, T4, T4)
    node.set(1, pcie_width=8)
    node.set(2, pcie_width=2)
    node.node.put_on_bus(2, port_width=4)
    assert problems(node) == [
        "GPU 1: its PCIe link is x8, and should be x16",
        "GPU 2: its PCIe link is x2, and should be x4",
    ]


def test_pcie_link_is_held_to_what_it_was_and_rest_does_not_mend_it(node):
    node.plug(T4)
    node.poll()
    node.set(0, pcie_width=8)
    assert problems(node) == ["GPU 0: its PCIe link is x8, and should be x16"]
    node.set(0, pcie_width=1, performance_state=IDLE)
    assert problems(node) == ["GPU 0: its PCIe link is x8, and should be x16"]
    node.set(0, pcie_width=16)
    assert node.poll() == []


def test_clear_accepts_the_links_as_they_are_until_they_get_worse(node):
    hgx(node)
    node.set(1, nvlinks_down=2, pcie_width=8)
    node.set(2, nvlinks_down=1)
    node.lasting()
    assert node.tracker.clear({uuid(1)}) == {
        uuid(1): "only 16 of 18 NVLinks are up, its PCIe link is x8, and should be x16"
    }
    assert problems(node) == ["GPU 2: only 17 of 18 NVLinks are up"]
    node.set(1, nvlinks_down=3)
    assert problems(node)[0] == "GPU 1: only 15 of 16 NVLinks are up"


# The config.


def fail_every_check(node):
    hgx(node)
    node.set(0, remap_failed=1)
    node.set(1, fabric_state=IN_PROGRESS)
    node.set(2, nvlinks_down=1)
    node.set(3, pcie_width=8)
    node.set(7, removed=UNOPENABLE)


@pytest.mark.parametrize(
    ("health", "reported", "withdrawn"),
    [
        ({}, 5, [0]),
        ({"withdrawFor": []}, 5, []),
        ({"withdrawFor": "fabric, PCIeWidth"}, 5, [1, 3]),
        ({"withdrawFor": list(map(str, Check))}, 5, [0, 1, 2, 3]),
        ({"ignoreChecks": ["missingGpu", "rowRemapFailure"]}, 3, []),
        ({"withdrawFor": ["fabric"], "ignoreChecks": list(map(str, Check))}, 0, []),
    ],
)
def test_config_chooses_what_reports_and_what_withdraws_also_afterwards(node, health, reported, withdrawn):
    fail_every_check(node)
    node.lasting()
    node.config = {"health": health}
    assert (len(node.poll()), list(node.faults)) == (reported, list(map(uuid, withdrawn)))


def test_disabling_all_health_checks_leaves_only_the_reports(node):
    fail_every_check(node)
    node.overrides = {"disabled_checks": Override("disabled_checks", "all")}
    assert (len(node.lasting()), node.faults) == (5, {})


def test_chosen_fabric_holds_a_gpu_back_from_the_start_and_lets_it_go_at_once(node):
    fail_every_check(node)
    node.config = {"health": {"withdrawFor": ["fabric", "nvlinkDown"]}}
    node.poll()
    assert node.faults == {uuid(1): "it has not joined the NVLink fabric"}
    assert not node.typed[uuid(1)].confirmed
    node.poll(after=60)
    assert [cause.check for cause in node.typed[uuid(1)].confirmed] == [Check.FABRIC]
    node.set(1, fabric_state=COMPLETED)
    node.poll()
    assert list(node.faults) == [uuid(2)]


# Cost.


def count_calls(monkeypatch, module, name):
    calls = []
    function = getattr(module, name)
    monkeypatch.setattr(module, name, lambda *arguments: calls.append(1) or function(*arguments))
    return calls


def test_slow_questions_are_asked_seldom_and_the_bus_is_read_once(node, monkeypatch):
    node.plug(T4)
    slow = count_calls(monkeypatch, check_queries, "slow_reading")
    scans = count_calls(monkeypatch, pci_bus, "gpu_addresses")
    poll = Poll((), numa_by_socket=False)
    child = session.Session(poll, lambda _: None)
    for _ in range(21):
        child.poll(poll)
    nvml.stop()
    assert len(slow) == 3
    for _ in range(3):
        node.poll()
    assert len(scans) == 1
