"""These tests run the client with real child processes, on GPUs that hang, crash, leave and return."""

import errno
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nvdp.config.settings import Flags
from nvdp.hardware.driver import client, launcher, supervisor
from nvdp.hardware.driver.child_process import ChildProcess
from nvdp.hardware.driver.client import DriverClient, read_inventory
from nvdp.hardware.driver.interface import GpuInventory
from nvdp.hardware.driver.messages import Fault, Poll
from nvdp.model import Event, Layout, MigChange
from nvdp.support.errors import MachineError
from nvdp.support.workers import Workers
from tests.support.gpu_node import A100, CRASHES, DOUBLE_BIT_ECC, HANGS, NO_DRIVER, T4, VERSION_MISMATCH, uuid
from tests.support.waiting import eventually, steadily

SICKNESSES = pytest.mark.parametrize("sickness", [HANGS, CRASHES], ids=["hangs", "crashes"])


class Running:
    """A client, with every event that it has given and every child that it has started."""

    def __init__(self, state_dir, monkeypatch):
        self.state_dir = state_dir
        self.client = None
        self.children = []
        self._workers = Workers()
        self._events = []
        launch = launcher.launch

        def recording_launch():
            self.children.append(launch())
            return self.children[-1]

        monkeypatch.setattr(launcher, "launch", recording_launch)

    def start(self, poll_seconds=0.1):
        self.stop()
        self.client = DriverClient(self._workers, self.state_dir, poll_seconds)
        self.client.configure(Flags())
        return self

    def stop(self):
        if self.client:
            self.client.stop(10)
        assert not self._workers.failures()

    def snapshot(self):
        snapshot, events = self.client.take()
        self._events += events
        return snapshot

    def events(self):
        self.snapshot()
        return self._events

    def inventory(self):
        return self.snapshot().inventory or GpuInventory()

    def answering(self):
        """The last digit of each one's UUID, by index."""
        inventory = self.inventory()
        well = [uuid for uuid, reading in inventory.readings.items() if not reading.lost]
        return {gpu.index: int(gpu.uuid[-1]) for gpu in inventory.node.gpus if gpu.uuid in well}

    def expect(self, *indices):
        eventually(self.answering, {index: index for index in indices}, 40)
        return self

    def warnings(self):
        return [notice.text.code for notice in self.inventory().notices if notice.level == "warning"]

    def living(self):
        return [child for child in self.children if child.returncode is None]


@pytest.fixture
def running(gpus, tmp_path, monkeypatch):
    monkeypatch.setattr(supervisor, "HANG_SECONDS", 1.0)
    gpus.plug(T4, T4, T4)
    running = Running(tmp_path, monkeypatch)
    yield running
    running.stop()
    for child in running.children:
        child.kill()
        child.wait()


def test_daemon_never_imports_the_library_and_the_child_little_else():
    def imported(module):
        program = f"import sys, {module}; print(*sys.modules)"
        return set(subprocess.check_output([sys.executable, "-c", program], text=True).split())

    assert "pynvml" not in imported("nvdp.cli.serve")
    assert not imported("nvdp.hardware.child.request_loop") & {
        "nvdp.model",
        "msgspec",
        "logging",
        "dataclasses",
    }


def test_plain_daemon_loads_neither_nvml_nor_openssl(served, process):
    process.start()
    served.expect(gpu=2)
    maps = Path(f"/proc/{process.process.pid}/maps").read_text()
    assert not re.search(r"libnvidia-ml|/_ssl\.|/_hashlib\.", maps)


def test_device_node_that_appears_late_is_noticed(gpus, running):
    (gpus.root / "dev/nvidia-uvm").unlink()
    running.start().expect(0, 1, 2)
    steadily(lambda: running.inventory().node.control_nodes, ("/dev/nvidiactl",), 1.5)
    gpus.device("nvidia-uvm", 235, 0)
    eventually(lambda: running.inventory().node.control_nodes, ("/dev/nvidiactl", "/dev/nvidia-uvm"))


def test_events_name_their_gpu_and_instance(gpus, running):
    gpus.plug(T4, A100.cut((3, 4), (3, 4)))
    running.start().expect(0, 1)
    gpus.xid(1, 94, instance=1)
    gpus.xid(0, DOUBLE_BIT_ECC)
    eventually(running.events, [Event(uuid(1), 94, 2), Event(uuid(0), None)])


@SICKNESSES
def test_sick_gpu_costs_itself_hides_no_xid_and_returns(gpus, running, sickness):
    running.start().expect(0, 1, 2)
    gpus.gpus[1].lost = sickness
    running.expect(0, 2)
    assert running.inventory().readings[uuid(1)].hung
    gpus.xid(2, 48)
    eventually(running.events, [Event(uuid(2), 48)])
    gpus.gpus[1].lost = 0
    running.expect(0, 1, 2)
    assert running.inventory().node.gpus[2].links == {uuid(0): 20, uuid(1): 20}


@SICKNESSES
def test_gpus_that_are_sick_at_the_start_cost_only_themselves(gpus, running, sickness):
    gpus.gpus[0].lost = gpus.gpus[2].lost = sickness
    running.start().expect(1)
    assert running.inventory().node.unreadable == ("0", "2")
    assert [gpu.index for gpu in read_inventory(Flags()).node.gpus] == [1]


@SICKNESSES
def test_only_gpu_of_a_node_is_blamed(gpus, running, sickness):
    gpus.plug(T4)
    running.start().expect(0)
    gpus.gpus[0].lost = sickness
    eventually(lambda: [reading.hung for reading in running.inventory().readings.values()], [True])


@SICKNESSES
def test_gpu_rejoins_the_list_beside_a_sick_one(gpus, running, sickness):
    gpus.remove(0)
    gpus.gpus[2].lost = sickness
    gpus.state.init_ms = 300
    eventually(running.start().answering, {0: 1})
    gpus.restore(0)
    eventually(running.answering, {0: 1, 2: 0})


def test_xid_is_heard_while_a_call_hangs(gpus, running, monkeypatch):
    monkeypatch.setattr(supervisor, "HANG_SECONDS", 600)
    running.start().expect(0, 1, 2)
    gpus.gpus[0].lost = HANGS
    time.sleep(0.3)
    gpus.xid(2, 79)
    eventually(running.events, [Event(uuid(2), 79)])


@SICKNESSES
def test_gpu_that_also_stops_every_new_process_costs_itself(gpus, running, sickness):
    running.start().expect(0, 1, 2)
    gpus.gpus[1].spoils_init = 1
    gpus.gpus[1].lost = sickness
    running.expect(0, 2)
    gpus.gpus[1].lost = 0
    running.expect(0, 1, 2)


def test_no_xid_is_lost_or_doubled_while_a_slow_child_takes_over(gpus, running):
    running.start().expect(0, 1, 2)
    gpus.state.init_ms = 500
    running.client.configure(Flags(numa_scope="socket"))
    sent = []
    while running.children[0] in running.living():
        sent.append(Event(uuid(0), 1000 + len(sent)))
        gpus.xid(0, sent[-1].xid)
        time.sleep(0.02)
    eventually(lambda: sorted(running.events()), sent)
    assert len(sent) > 5


def test_fault_that_repeats_is_no_echo():
    echoes = supervisor.EchoFilter()
    fault = Fault(uuid(0), 13, None)
    assert [echoes.is_new(fault, child, 0) for child in (1, 1, 2, 2, 2)] == [True, True, False, False, True]


def test_hung_driver_blames_no_gpu_and_says_that_health_is_not_watched(gpus, running):
    running.start().expect(0, 1, 2)
    gpus.state.hung = 1
    eventually(running.warnings, ["DriverStalled"])
    steadily(lambda: any(reading.lost for reading in running.inventory().readings.values()), False, 4)
    assert len(running.inventory().unmonitored) == 3
    gpus.state.hung = 0
    eventually(running.warnings, [])
    running.expect(0, 1, 2)


def test_restart_on_a_hung_driver_keeps_the_gpus_of_this_boot(gpus, running):
    running.start().expect(0, 1, 2).stop()
    gpus.state.init_ms = 600_000
    running.start()
    eventually(running.warnings, ["DriverStalled"])
    assert running.inventory().unmonitored == {uuid(0), uuid(1), uuid(2)}


def test_children_that_cannot_be_killed_do_not_pile_up_and_fail_a_release(gpus, running, monkeypatch):
    monkeypatch.setattr(supervisor, "_SHORTEST_RETRY_SECONDS", 0.05)
    monkeypatch.setattr(client, "_RELEASE_SECONDS", 1.0)
    kill = ChildProcess.kill
    stuck = set()
    monkeypatch.setattr(
        ChildProcess, "kill", lambda child: stuck.add(child) if child.hung_on() else kill(child)
    )
    running.start().expect(0, 1, 2)
    gpus.gpus[1].lost = HANGS
    running.expect(0, 2)
    eventually(lambda: len(running.children) > 10, True, 60)
    assert len(stuck) == 1
    with pytest.raises(MachineError, match="stuck in the kernel"):
        running.client.release(60)
    assert running.snapshot().released_until is None
    running.expect(0, 2)


def test_killed_child_is_replaced_and_no_gpu_is_blamed(gpus, running, caplog):
    running.start().expect(0, 1, 2)
    os.kill(running.children[0].pid, signal.SIGKILL)
    killed_at = time.monotonic()
    while running.inventory().polled_at < killed_at + 0.2:
        assert not any(reading.lost for reading in running.inventory().readings.values())
        assert time.monotonic() < killed_at + 20
        time.sleep(0.01)
    assert "has ended (SIGKILL)" in caplog.text
    gpus.xid(0, 79)
    eventually(running.events, [Event(uuid(0), 79)])


def test_child_ends_with_the_daemon_even_in_a_call_that_hangs(gpus):
    gpus.plug(T4).gpus[0].lost = HANGS
    child = ChildProcess(Poll((), numa_by_socket=False))
    eventually(lambda: gpus.is_open(0))
    child.close()
    eventually(child.is_gone)


def test_child_that_cannot_be_started_is_a_warning_and_is_tried_again(gpus, running, monkeypatch):
    def refuse():
        raise OSError(errno.EAGAIN, "no more processes")

    running.start().expect(0, 1, 2)
    with monkeypatch.context() as patch:
        patch.setattr(launcher, "launch", refuse)
        gpus.gpus[1].lost = 1
        eventually(running.warnings, ["SideJobFailed"])
        running.expect(0, 2)
        with pytest.raises(MachineError, match="no more processes"):
            read_inventory(Flags())
    gpus.gpus[1].lost = 0
    running.expect(0, 1, 2)
    eventually(running.warnings, [])


def test_release_closes_every_gpu_until_it_ends(gpus, running):
    running.start().expect(0, 1, 2)
    assert gpus.is_open(0)
    for end in (lambda: running.client.release(0), lambda: running.client.release(0.5)):
        running.client.release(600)
        steadily(lambda: any(map(gpus.is_open, range(3))), False)
        assert running.snapshot().released_until
        assert len(running.inventory().node.gpus) == 3
        end()
        running.expect(0, 1, 2)
        assert running.snapshot().released_until is None
    gpus.xid(1, 48)
    eventually(running.events, [Event(uuid(1), 48)])


@pytest.mark.parametrize("error", [NO_DRIVER, VERSION_MISMATCH])
def test_driver_upgrade_takes_a_new_child(gpus, running, error):
    running.start().expect(0, 1, 2)
    gpus.state.init_error = error
    eventually(lambda: "cannot reach the NVIDIA driver" in (running.snapshot().problem or ""))
    assert [reading.lost for reading in running.inventory().readings.values()] == [True] * 3
    gpus.state.init_error = 0
    running.expect(0, 1, 2)
    assert running.children[0] not in running.living()


def test_only_the_drivers_own_flags_start_a_new_child(running):
    running.start().expect(0, 1, 2)
    running.client.configure(Flags(default_gpu_name="card", mig_strategy="mixed"))
    steadily(lambda: len(running.children), 1)


def test_poll_now_does_not_wait_for_the_next_poll(gpus, running):
    running.start(poll_seconds=600).expect(0, 1, 2)
    gpus.gpus[0].busy = 1
    asked_at = time.monotonic()
    running.client.poll_now()
    eventually(lambda: running.inventory().polled_at >= asked_at)
    assert running.inventory().processes[uuid(0)]


def test_indices_hold_when_a_gpu_leaves_and_across_a_restart_but_not_a_reboot(gpus, running, monkeypatch):
    running.start().expect(0, 1, 2)
    gpus.remove(0)
    for _ in range(2):
        running.expect(1, 2)
        eventually(running.warnings, ["GpusRenumbered"])
        indices = [(gpu.index, gpu.driver_index) for gpu in running.inventory().node.gpus]
        assert indices == [(0, None), (1, 0), (2, 1)]
        running.start()
    assert read_inventory(Flags(), running.state_dir).node.gpus[1].uuid == uuid(1)
    gpus.restore(0)
    running.expect(0, 1, 2)
    gpus.remove(0)
    monkeypatch.setattr(client, "boot_id", lambda: "another boot")
    eventually(running.start().answering, {0: 1, 1: 2})


def test_gpus_and_slices_that_come_and_go_are_followed(gpus, running):
    gpus.plug(A100.cut((3, 4), (3, 4)), T4).remove(1)
    running.start().expect(0)
    for live, change, indices in ((0, gpus.restore, (0, 1)), (1, gpus.remove, (0,))):
        gpus.gpus[0].instances[1].live = live
        change(1)
        running.expect(*indices)
        eventually(lambda: len(running.inventory().node.gpus[0].slices), 1 + live)


def test_change_of_mig_mode_leaves_the_gpu_watched(gpus, running):
    gpus.plug(A100, T4)
    running.start().expect(0, 1)
    running.client.repartition(MigChange(running.inventory().node.gpus[0], Layout(count=2)))
    assert running.snapshot().changing == {uuid(0)}
    eventually(lambda: running.snapshot().changing, set())
    assert (len(running.inventory().node.gpus[0].slices), running.snapshot().mig_failures) == (2, {})
    gpus.xid(0, 48)
    eventually(running.events, [Event(uuid(0), 48)])


def test_one_child_makes_the_upcoming_changes_and_one_that_never_comes_is_not_made(
    gpus, running, monkeypatch
):
    monkeypatch.setattr(supervisor, "_SHORTEST_RETRY_SECONDS", 3)
    gpus.plug(A100, A100, A100)
    running.start().expect(0, 1, 2)
    changes = [MigChange(gpu, Layout(count=2)) for gpu in running.inventory().node.gpus]
    for first in (0, 1):
        running.client.repartition(*changes[first:])
        eventually(lambda: running.snapshot().changing, set())
    assert ([gpu.mig for gpu in running.inventory().node.gpus], len(running.children)) == (
        [True, True, False],
        2,
    )
    eventually(lambda: running.children[1] in running.living(), False)
    gpus.xid(2, 48)
    eventually(running.events, [Event(uuid(2), 48)])


def test_change_that_waits_for_a_host_process_starts_no_child(gpus, running):
    gpus.plug(A100).gpus[0].busy = 1
    running.start().expect(0)
    running.client.repartition(MigChange(running.inventory().node.gpus[0], Layout(count=2)))
    eventually(lambda: [failure.outcome for failure in running.snapshot().mig_failures.values()], ["busy"])
    assert len(running.children) == 1


@SICKNESSES
def test_gpu_that_falls_sick_before_its_change_fails_it_and_no_other(gpus, running, monkeypatch, sickness):
    monkeypatch.setattr(supervisor, "CHANGE_SECONDS", 5.0)
    gpus.plug(A100.cut((7, 8)), T4)
    running.start(poll_seconds=600).expect(0, 1)
    gpus.gpus[0].lost = sickness
    running.client.repartition(MigChange(running.inventory().node.gpus[0], Layout(count=2)))
    eventually(lambda: list(running.snapshot().mig_failures), [uuid(0)], 40)
    running.expect(1)
    assert not running.snapshot().changing
