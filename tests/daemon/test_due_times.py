"""What changes by time alone happens on time, and an idle node runs no pass."""

import pytest

from nvdp.daemon.reconciler import Reconciler
from nvdp.model import CheckReading, Event, Reading
from nvdp.planning.facts import Outcome
from nvdp.planning.faults.checks import LASTING_SECONDS
from nvdp.planning.holders.processes import LONGEST_WAIT_SECONDS
from nvdp.support.workers import NEVER
from tests.support.api_model import bound_pod, container
from tests.support.configs import MIXED_ALIASES, domains, partitioned, shared
from tests.support.reconciled import Reconciled


@pytest.fixture
def node(tmp_path):
    return Reconciled(tmp_path)


def test_idle_node_with_a_pod_runs_no_pass(tmp_path, monkeypatch):
    node = Reconciled(tmp_path, fence=True, overrides=MIXED_ALIASES)
    node.start({"resources": {"aliases": ["{model}"]}}).api.bind(bound_pod("job", container(gpu=1)))
    node.admit("default/job")
    assert node.run(70).reconciler.reconcile() == NEVER
    passes = []
    monkeypatch.setattr(Reconciler, "reconcile", lambda _: passes.append(node.clock()) or NEVER)
    node.run(600)
    assert passes == []


def test_gpu_returns_when_its_hold_down_ends(node):
    first = node.driver.node.gpus[0].uuid
    node.driver.readings = {first: Reading(recovery_action=0)}
    node.start({}).driver.raise_event(Event(first, 999))
    assert node.run(9.9).offered() == {"gpu": 1}
    assert node.run(0.2).offered() == {"gpu": 2}


def test_check_is_reported_once_it_has_lasted(node):
    node.driver.readings = {node.driver.node.gpus[0].uuid: Reading(checks=CheckReading(fabric_state=2))}
    assert node.start({}, LASTING_SECONDS - 0.1).warning_codes() == []
    assert node.run(0.2).warning_codes() == ["FabricNotReady"]


def test_failed_layout_is_tried_again(tmp_path):
    node = Reconciled(tmp_path, "a100-t4").start(partitioned(2, key="*A100*"), 70)
    node.driver.finish_change(Outcome.RESTORED)
    node.run(0).driver.finish_change()
    assert node.run(1).driver.changed == [0, 1]
    assert node.run(120).driver.changed == [0, 1, 0]


def test_failure_of_a_side_job_is_shown_at_once_and_until_it_has_recovered(node):
    errors = [OSError("disk")]

    def step(_now):
        if errors:
            raise errors.pop()
        return NEVER

    node.start({}, 70).workers.side_job("job", step)
    assert node.run(0).warning_codes() == ["SideJobFailed"]
    assert node.run(9).warning_codes() == []


def test_state_that_could_not_be_written_is_written_later(node, tmp_path):
    node.start({}, 70)
    (obstacle := tmp_path / "state/.config.json.tmp").mkdir()
    assert node.edit(shared(gpu=2), 70).warning_codes() == ["StateNotSaved"]
    obstacle.rmdir()
    assert node.run().warning_codes() == []


def test_replicas_go_once_the_mps_report_is_out_of_date(node):
    node.start(shared("mps", gpu=2)).mps.obey()
    assert node.run(70).offered() == {"gpu": 4}
    node.workers.held_back = {"mps"}
    assert node.run(13).offered() == {}


def test_imex_channel_that_comes_late_is_offered(node, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(node.driver, "missing_channels", lambda *_, create: {1: "it is not there"})
        assert node.start(domains(a=1), 70).offered() == {"gpu": 2}
    assert node.run().offered() == {"gpu": 2, "a": 4}


def test_pod_that_only_a_process_stands_for_is_given_up_in_the_end(node):
    node.kubelet.other_pods = {"kube-system/nvdp"}
    node.driver.processes[node.start({}).admit("a/job")] = frozenset({4242})
    node.run().kubelet.end("a/job")
    assert node.run(10).skip(LONGEST_WAIT_SECONDS - 60).reconciler.view.holders.processes
    assert not node.run(60).reconciler.view.holders.processes
