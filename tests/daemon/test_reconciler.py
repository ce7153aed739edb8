"""The reconciler alone, pass by pass."""

import logging
import os
import shutil
from dataclasses import replace

import pytest

from nvdp.model import Event
from nvdp.planning import plan as plan_module
from nvdp.planning import withdrawals
from nvdp.support.errors import InputError, MachineError
from nvdp.support.state_file import kept_files
from tests.support.configs import named, partitioned, shared
from tests.support.reconciled import Reconciled

PATIENT = {"flags": {"failOnInitError": False}}
RENAMED = {"resources": {"defaultGpuName": "new"}}
MISSPELT = {"resoruces": {"defaultGpuName": "new"}}


@pytest.fixture
def node(tmp_path):
    return Reconciled(tmp_path)


def finish_changes(node):
    for _ in node.driver.node.gpus:
        node.driver.finish_change()
        node.run()


def test_gpus_are_cut_one_at_a_time(tmp_path):
    node = Reconciled(tmp_path, "8xa100").start(partitioned(2, "single"))
    assert (node.driver.changed, node.offered()) == ([0], {})
    finish_changes(node)
    assert (node.driver.changed, node.offered()) == (list(range(8)), {"gpu": 16})


def test_reverted_mig_edit_cuts_no_further_gpu(tmp_path):
    node = Reconciled(tmp_path, "8xa100").start(partitioned("none"))
    node.edit(partitioned(2))
    node.edit(partitioned("none"))
    assert node.offered() == {"gpu": 7}
    finish_changes(node)
    assert (node.driver.changed, node.offered()) == ([0, 0], {"gpu": 8})


def test_config_that_does_not_fit_never_becomes_the_last_good_one_while_the_driver_is_late(node):
    node.start(PATIENT | shared(gpu=2))
    node.driver.problem = "the driver is not loaded"
    node.start(PATIENT | shared(gpu=99_999))
    assert (node.offered(), node.warning_codes()) == ({}, ["DriverUnavailable"])
    node.driver.problem = None
    assert node.run().offered() == {"gpu": 4}
    assert not node.status()["config"]["inForce"]
    assert node.start(PATIENT | shared(gpu=99_999)).offered() == {"gpu": 4}


def test_missing_driver_is_an_error_only_at_start(node):
    node.start({})
    node.driver.problem = "the driver is not loaded"
    assert node.run().offered() == {}
    with pytest.raises(MachineError, match="failOnInitError: false"):
        node.start({})


def test_warning_of_a_live_edit_is_logged_once_and_shown_while_it_holds(node, caplog):
    node.start({}).edit({"flags": {"colour": "green"}} | named(gpu="*RTX*"))
    warnings = node.status()["warnings"]
    assert len(warnings) == 2
    assert all(node.warning_codes())
    assert [record.getMessage() for record in caplog.records if record.levelname == "WARNING"] == warnings
    assert node.edit({}).status()["warnings"] == []


def test_misspelt_section_is_refused_on_an_edit_and_after_a_restart(node):
    node.start(shared(gpu=2)).edit(MISSPELT)
    assert 'did you mean "resources"' in node.status()["config"]["problems"][0]
    assert node.offered() == {"gpu": 4}
    assert node.start(MISSPELT).offered() == {"gpu": 4}


def test_empty_file_means_the_defaults_only_where_no_config_was_ever_good(node):
    assert node.start("").offered() == {"gpu": 2}
    assert node.edit(shared(gpu=2)).edit("").offered() == {"gpu": 4}
    assert node.start("").offered() == {"gpu": 4}
    assert 'for the defaults write "version: v1"' in node.status()["config"]["problems"][0]


def test_misspelt_section_is_served_with_a_warning_where_no_config_was_ever_good(node):
    for _ in range(2):
        assert node.start(MISSPELT).offered() == {"gpu": 2}
        assert 'did you mean "resources"' in node.status()["warnings"][0]


@pytest.mark.parametrize("bad", [MISSPELT, "sharing: [oops", shared(gpu=99_999)], ids=str)
def test_removed_config_does_not_come_back_with_a_bad_one(node, bad):
    assert node.start(shared(gpu=2)).start(None).offered() == {"gpu": 2}
    assert node.start(bad).offered() == {"gpu": 2}
    assert not node.status()["config"]["inForce"]


def test_config_in_force_stays_when_a_bad_one_comes_at_another_path(node, tmp_path):
    node.start(shared(gpu=2))
    node.options = replace(node.options, config_path=tmp_path / "other.yaml")
    assert node.start("sharing: [oops").offered() == {"gpu": 4}
    assert node.start("").offered() == {"gpu": 2}


@pytest.mark.parametrize("lost", ["state", "plugins"])
def test_either_copy_of_the_last_good_config_is_enough(node, tmp_path, lost):
    node.start(shared(gpu=2))
    shutil.rmtree(tmp_path / lost)
    assert node.start("sharing: [oops").offered() == {"gpu": 4}


@pytest.mark.parametrize("folder", ["state", "plugins/nvdp"])
def test_newer_copy_of_the_last_good_config_wins_when_the_other_could_not_be_written(node, tmp_path, folder):
    node.start(shared(gpu=2))
    os.utime(tmp_path / folder / "config.json", (0, 0))
    (tmp_path / folder / ".config.json.tmp").mkdir()
    assert "StateNotSaved" in node.edit(RENAMED).warning_codes()
    assert node.start("sharing: [oops").offered() == {"new": 2}


@pytest.mark.parametrize("content", ['{"version": 2, "reasons": {"GPU-0": "scorched"}}', '{"scorched'])
@pytest.mark.parametrize(
    "name", ["plugins/nvdp/cordons", "plugins/nvdp/config", "state/health", "state/holders"]
)
def test_file_that_cannot_be_read_is_kept_and_shown_until_someone_deletes_it(node, tmp_path, name, content):
    def warnings():
        return [*node.warning_codes(), *(reason.code for reason in kept_files(file.parent))]

    file = tmp_path / f"{name}.json"
    file.parent.mkdir(parents=True)
    file.write_text(content)
    node.start({})
    assert warnings() == ["StateUnreadable"]
    node.operator().cordons.cordon(node.driver.node.gpus[0].uuid, "another")
    assert node.run().start({}).offered() == {"gpu": 1}
    (kept,) = (path for path in file.parent.iterdir() if path.read_text() == content)
    assert warnings() == ["StateUnreadable"]
    kept.unlink()
    assert warnings() == []


def test_bad_config_with_no_last_good_one_is_an_error(node):
    with pytest.raises(InputError, match="replicas"):
        node.start(shared(gpu=99_999))


@pytest.mark.parametrize(
    "module", [plan_module, withdrawals], ids=["in the check", "with the node's holders"]
)
def test_exception_while_planning_leaves_the_last_good_config_in_force(node, monkeypatch, module):
    def plan(facts, plan=plan_module.plan):
        return 1 / 0 if facts.settings.sharing else plan(facts)

    monkeypatch.setattr(module, "plan", plan)
    node.start(RENAMED).edit(shared(gpu=2))
    for _ in range(2):
        assert node.offered() == {"new": 2}
        assert "ZeroDivisionError" in node.status()["config"]["problems"][0]
        node.start(shared(gpu=2))
    assert node.edit({}).status()["config"]["inForce"]


def test_cordon_holds_under_every_name_and_across_a_reboot(node, tmp_path):
    config = shared(gpu=2) | {"resources": {"aliases": ["any"]}}
    node.start(config).operator().cordons.cordon(node.driver.node.gpus[0].uuid, "fan")
    assert node.run().offered() == {"gpu": 2, "any": 2}
    shutil.rmtree(tmp_path / "state")
    node.boot = "second boot"
    assert node.start(RENAMED).codes() == ["Cordoned", ""]


def test_failing_step_is_a_warning_and_the_next_pass_tries_it_again(node, monkeypatch):
    node.start({})
    with monkeypatch.context() as patch:
        patch.setattr(node.parts.outputs, "write", lambda *_: 1 / 0)
        assert node.edit(shared(gpu=2)).offered() == {"gpu": 4}
        assert node.warning_codes() == ["SideJobFailed"]
    assert node.run().warning_codes() == []


def test_pass_that_finds_nothing_changed_keeps_its_plan(node):
    plan = node.start({}).reconciler.view.plan
    assert node.run(60).reconciler.view.plan is plan


def test_debug_log_says_what_changed_in_the_plan(node, caplog):
    node.start({})
    caplog.set_level(logging.DEBUG, "nvdp")
    node.driver.raise_event(Event(node.driver.node.gpus[0].uuid, 79))
    node.run()
    assert "plan: nvidia.com/gpu: 2 of 2 -> 1 of 2" in caplog.messages
    assert not any(message.startswith("plan: GPU 1") for message in caplog.messages)
