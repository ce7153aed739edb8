"""These tests run the daemon under faults of the GPUs, the driver and its own state folder."""

import errno
import json
from dataclasses import replace

import pytest

from nvdp.model import Event
from nvdp.support import state_file
from tests.support import skipping_time
from tests.support.configs import cut, partitioned, shared
from tests.support.gpu_node import A100, NO_DRIVER, RESET_REQUIRED, T4, UNOPENABLE, uuid
from tests.support.reconciled import Reconciled
from tests.support.served import free_address
from tests.support.waiting import eventually


@pytest.fixture
def clock(monkeypatch):
    """The daemon's. A skip of a second brings on the next probe of a GPU that does not answer."""
    return skipping_time.for_served(monkeypatch)


def raise_xid(node, gpu, xid, gpu_instance=None):
    node.driver.raise_event(Event(node.driver.node.gpus[gpu].uuid, xid, gpu_instance))
    return node.run()


def reasons(node):
    return [device["reason"] for device in node.status()["devices"]]


def test_fault_outlives_a_restart_but_not_a_reboot(tmp_path):
    config = shared(gpu=3)
    node = Reconciled(tmp_path).start(config)
    raise_xid(node, 0, 13)
    assert raise_xid(node, 1, 79).offered() == {"gpu": 3}
    assert (node.start(config).offered(), reasons(node)) == ({"gpu": 3}, ["", "XID 79"])
    node.boot = "another boot"
    assert node.start(config).offered() == {"gpu": 6}


def test_withdrawn_gpu_returns_after_its_reset(served, gpus, clock):
    served.start({}).expect(gpu=2)
    gpus.xid(0, 119)
    served.expect(gpu=1)
    gpus.gpus[0].lost = 1
    eventually(served.reason, "XID 119, the GPU does not answer")
    gpus.gpus[0].lost = 0
    clock.skip(1)
    served.expect(gpu=2)


def test_gpu_that_is_dead_at_start_joins_later(served, gpus, clock):
    gpus.gpus[0].lost = 1
    served.start({}).expect(gpu=1)
    gpus.gpus[0].lost = 0
    clock.skip(1)
    served.expect(gpu=2)


def test_gpu_that_never_answered_is_logged_once_and_commands_warn_of_it(served, gpus, caplog, command):
    gpus.plug(T4, T4, T4)
    gpus.gpus[0].lost = 1
    gpus.gpus[2].removed = UNOPENABLE
    served.start({}).expect(gpu=1)
    served.configure(shared(gpu=2))
    served.expect(gpu=2)
    lines = [line for line in caplog.records if "is not offered" in line.message]
    assert [(line.message.partition(":")[0], line.levelname, line.code) for line in lines] == [
        ("GPU 0 is not offered", "WARNING", "GpuUnreadable"),
        ("GPU 2 is not offered", "WARNING", "GpuUnreadable"),
    ]
    assert "the kernel has more GPUs than the driver lists" in lines[1].message
    for name in ("capture", "plan"):
        status, _, errors = command(name, "--state-dir", served.state)
        assert (status, errors) == (0, "".join(f"warning: {line.message}\n" for line in lines))


def test_status_shows_a_fault_and_health_clear_lifts_it(served, gpus, command):
    served.start({}).expect(gpu=2).admit("job")
    gpus.xid(0, 79)
    where = ("--state-dir", served.state)
    row = "0 NVIDIA GeForce RTX 3090 nvidia.com/gpu 1 unhealthy unhealthy default/job XID 79"
    eventually(lambda: row in " ".join(command("status", *where)[1].split()))
    assert (served.state / "control.sock").stat().st_mode & 0o777 == 0o600
    assert command("health", "clear", "9", *where)[0] == 2
    assert command("health", "clear", "0", *where)[:2] == (0, f"{uuid(0)}: cleared XID 79\n")
    served.expect(gpu=2)


def test_driver_that_comes_late_or_is_reloaded_is_picked_up(served, gpus, clock):
    gpus.state.init_error = NO_DRIVER
    served.start({"flags": {"failOnInitError": False}})
    for _ in range(2):
        gpus.state.init_error = NO_DRIVER
        eventually(lambda: bool(served.status()["driverProblem"]))
        served.expect()
        gpus.state.init_error = 0
        clock.skip(1)
        served.expect(gpu=2)


def test_hung_driver_stops_neither_liveness_nor_admission_nor_reload(served, gpus, clock):
    served.start({}, metrics_address=free_address()).expect(gpu=2)
    gpus.state.hung = 1
    for _ in range(20):
        clock.skip(1)
        assert served.get("/healthz")[0] == 200
    eventually(lambda: "DriverStalled" in str(served.status()))
    assert served.get("/healthz")[0] == 200
    served.configure(shared(gpu=2))
    assert served.expect(gpu=4).admit("job")


def test_layout_returns_after_a_reboot_and_a_needed_reset_leaves_a_marker(served, gpus):
    gpus.plug(A100, A100).gpus[1].mig_needs_reset = RESET_REQUIRED
    served.start(partitioned(7, "single")).expect(gpu=7)
    marker = served.state / "reboot-required"
    eventually(lambda: marker.exists() and marker.read_text(), f"{uuid(1)}\n")
    served.stop()
    gpus.plug(A100, A100)
    served.start().expect(gpu=14)
    eventually(marker.exists, False)
    healthy = {d.ID for each in served.kubelet.lists["nvidia.com/gpu"] for d in each if d.health == "Healthy"}
    assert all(each.startswith("MIG-") for each in healthy)


def test_gpu_that_a_host_process_uses_is_partitioned_after_it(served, gpus, clock):
    gpus.plug(A100).gpus[0].busy = 1
    served.start(partitioned(2, "single"))
    eventually(lambda: "a process on the host uses it" in served.reason())
    gpus.gpus[0].busy = 0
    clock.skip(2)
    served.expect(gpu=2)


@pytest.mark.parametrize("text", ["", "{", '{"version": 99}', '{"version": 1, "boot": 7}', "\x00\udcff"])
def test_corrupt_state_costs_a_warning(served, text):
    served.state.mkdir()
    for name in ("health", "served", "holders", "config"):
        (served.state / f"{name}.json").write_text(text, errors="surrogateescape")
    served.start({}).expect(gpu=2)
    eventually(lambda: [each["code"] for each in served.status()["warningDetails"]], ["StateUnreadable"] * 4)
    assert json.loads((served.state / "config.json").read_text())["version"] == 1


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EROFS])
def test_unwritable_state_costs_one_warning_a_file_and_is_written_later(tmp_path, caplog, monkeypatch, code):
    def refuse(*_, **__):
        raise OSError(code, "no room")

    node = Reconciled(tmp_path)
    with monkeypatch.context() as patch:
        patch.setattr(state_file, "replace_file", refuse)
        assert raise_xid(node.start({}), 0, 79).offered() == {"gpu": 1}
        assert caplog.text.count("cannot write") == 5
        assert raise_xid(node, 1, 79).offered() == {}
        assert caplog.text.count("cannot write") == 5
    node.run(60)
    assert (node.options.state_dir / "health.json").exists()


def test_state_folder_that_cannot_be_made_costs_a_warning(served, caplog):
    served.state.touch()
    served.start({}).expect(gpu=2)
    assert "`nvdp status` will not work" in caplog.text


def test_new_layout_keeps_a_slices_fault_also_across_a_restart(tmp_path):
    seven = cut("8xa100", {"1g.5gb": 7})
    node = Reconciled(tmp_path, replace(seven, gpus=seven.gpus[:1])).start(partitioned(7, "single"))
    (gpu,) = node.driver.node.gpus
    assert raise_xid(node, 0, 48, gpu.slices[2].gpu_instance).offered() == {"gpu": 6}
    node.start(partitioned(2, "single")).driver.finish_change()
    assert (node.run().offered(), reasons(node)) == ({}, ["XID 48"] * 2)
    assert node.parts.health.clear({gpu.uuid}) == {gpu.uuid: "XID 48"}
    node.driver.poll_now()
    assert node.run().offered() == {"gpu": 2}
