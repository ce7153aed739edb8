"""What only time shows: an idle holder, an excess over a share, and a throttled card."""

from types import SimpleNamespace

import pytest

from nvdp.features.use.meter import MeterParts, UseMeter
from nvdp.hardware import catalog
from nvdp.planning.facts import Holders
from nvdp.reporting.view import View
from nvdp.simulation.node import SimulatedNode
from tests.support.configs import by_memory, shared
from tests.support.virtual_time import VirtualWorkers
from tests.use.node import MPS_SERVER, Node, process


def sized(size):
    return by_memory(size, "timeSlicing")


def test_time_idle_counts_from_the_last_work_or_change_of_memory():
    node = Node().admit("a").run(process("a", 100, 1))
    assert node.idle(60) == {"a": 0}
    assert node.run(process("a", 100)).idle(66) == {"a": 60}
    assert node.run(process("a", 101)).idle(12) == {"a": 6}
    assert node.run(process("a", 101, 1)).idle() == {"a": 0}


def test_work_that_cannot_be_ruled_out_ends_the_time_idle():
    node = Node(shared("mps", gpu=4)).admit("a", "b")
    clients = process("a", 100), process("b", 100)
    assert node.run(process(MPS_SERVER), *clients).idle(66) == {"a": 60, "b": 60}
    assert node.run(process(MPS_SERVER, work=9), *clients).idle() == {"a": None, "b": None}
    assert node.run(process(MPS_SERVER), *clients).idle() == {"a": 0, "b": 0}


@pytest.mark.parametrize(("gap", "idle_after"), [(600, 666), (1200, 0)])
def test_missing_samples_cost_the_time_idle_only_after_a_quarter_of_an_hour(gap, idle_after):
    node = Node().admit("a")
    assert node.idle(66) == {"a": 60}
    assert node.idle(gap, is_answered=False) == {"a": None}
    assert node.idle() == {"a": idle_after}


def test_new_pod_of_the_same_name_starts_afresh():
    node = Node().admit("a")
    node.sample(600)
    node.claims = []
    assert node.admit("a", pod_uid="another").idle() == {"a": 0}


def test_excess_gets_an_event_at_its_second_sample_and_is_a_fact_after_30_s():
    node = Node(sized("4Gi")).admit("modest", "greedy").run(process("modest", 4096), process("greedy", 4097))
    assert {pod: use.over_share for pod, use in node.sample().items()} == {"modest": False, "greedy": True}
    assert node.events() == []
    node.sample(24)
    assert (node.events(), node.report.over_share) == ([("greedy", "GpuOverShare")], ())
    node.sample()
    findings = node.report._replace(measured=None)
    assert findings.over_share == (("uid-of-greedy", "default/greedy", "main", "0", 4096),)
    node.run(process("greedy", 9000)).sample(60)
    assert node.report._replace(measured=None) == findings  # so nothing is written again


@pytest.mark.parametrize("pause", ["dip", "silence"])
def test_excess_must_be_seen_without_a_break(pause):
    node = Node(sized("4Gi")).admit("a").run(process("a", 5000))
    node.sample(60)
    node.run(process("a", 100)).sample(24, is_answered=pause == "dip")
    assert node.report.over_share == ()
    node.run(process("a", 5000)).sample(30)
    assert node.report.over_share == ()


@pytest.mark.parametrize(
    ("before", "after"),
    [(sized("8Gi"), sized("4Gi")), (shared(gpu=2), by_memory("4Gi", "timeSlicing", rename="gpu"))],
    ids=["smaller", "first"],
)
def test_new_size_in_the_config_is_not_held_against_a_pod_that_runs(before, after):
    node = Node(before).admit("old").run(process("old", 7000))
    node.sample()
    node.configure(after)
    node.admit("new").run(process("old", 7000), process("new", 7000)).sample(60)
    assert [fact.pod for fact in node.report.over_share] == ["default/new"]


def test_throttled_card_is_a_warning_once_it_has_lasted():
    node = Node()
    node.throttles = {"powerBrake": True, "hardwareSlowdown": True, "hardwareThermal": False}
    node.sample(30)
    assert node.report.warnings == ()
    node.sample()
    assert str(node.report.warnings[0]).endswith("RTX 3090) is slowed down by the power supply's brake")


@pytest.fixture
def metered(tmp_path):
    """The job, on a node with one holder. `start` is a new daemon's."""
    node, workers = Node().admit("a"), VirtualWorkers()
    driver = SimulatedNode(catalog.load("workstation"))
    view = View(node.plan, holders=Holders(tuple(node.claims)))

    def start(boot="first"):
        for job in workers._jobs:
            job.stop()
        rig.meter = UseMeter(workers, tmp_path, "node-1", sample_seconds=5)
        rig.meter.start(MeterParts(driver, lambda: view, tuple), boot)

    def idle(seconds, *, is_answered=True):
        for _ in range(seconds // 6):
            workers.advance(6)
            if is_answered:
                driver.send_sample({})
            workers.advance()
        return rig.meter.report.measured.containers[0].idle_seconds

    rig = SimpleNamespace(start=start, idle=idle, workers=workers)
    start()
    return rig


def test_time_idle_outlives_a_restart_and_not_a_reboot(metered):
    assert metered.idle(66) == 60
    metered.start()
    assert metered.idle(6) == 66
    metered.start("second")
    assert metered.idle(6) == 0


def test_old_sample_is_not_shown_and_no_sample_wakes_the_reconciler(metered):
    assert metered.idle(66) == 60
    assert metered.idle(24, is_answered=False) is None
    assert metered.workers.wait(0) == set()
