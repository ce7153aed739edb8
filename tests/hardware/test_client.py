"""These tests run the client on GPUs that hang, crash, leave and return, in virtual time unless marked."""

import errno
import os
import queue
import random
import signal
import subprocess
import sys
import threading
import time

import pytest

from nvdp.config.settings import Flags
from nvdp.hardware.driver import client, snapshots
from nvdp.hardware.driver.child_process import ChildProcess
from nvdp.hardware.driver.child_state import HANG_SECONDS
from nvdp.hardware.driver.client import read_inventory
from nvdp.hardware.driver.messages import Asking, Poll
from nvdp.hardware.driver.supervision_state import Ended
from nvdp.model import Event, Layout, MigChange, Reading
from nvdp.support.errors import MachineError
from nvdp.support.workers import Workers
from tests.hardware.running_client import OnRealChildren, OnSimulatedChildren
from tests.support.gpu_node import A100, CRASHES, DOUBLE_BIT_ECC, HANGS, NO_DRIVER, T4, VERSION_MISMATCH, uuid
from tests.support.processes import children
from tests.support.waiting import eventually

SICKNESSES = pytest.mark.parametrize("sickness", [HANGS, CRASHES], ids=["hangs", "crashes"])
REAL = pytest.mark.parametrize("running", [OnRealChildren], indirect=True)
BOTH = pytest.mark.parametrize("running", [OnSimulatedChildren, OnRealChildren], indirect=True)


@pytest.fixture
def running(request, gpus, tmp_path, monkeypatch):
    gpus.plug(T4, T4, T4)
    running = getattr(request, "param", OnSimulatedChildren)(gpus, tmp_path, monkeypatch)
    yield running
    running.stop()
    for child in running.children:
        child.kill()


@pytest.fixture
def poll_once(running, monkeypatch):
    """`read_inventory` on the simulated children, whose time goes on while it waits."""
    monkeypatch.setattr(running.workers, "wait", lambda _: running.tick())
    monkeypatch.setattr(client, "Workers", lambda: running.workers)
    return lambda *state_dir: read_inventory(Flags(), *state_dir)


def test_daemon_never_imports_the_library():
    program = "import sys, nvdp.cli.commands.programs.serve; sys.exit('pynvml' in sys.modules)"
    subprocess.run([sys.executable, "-c", program], check=True)


def test_device_node_that_appears_late_is_noticed(gpus, running):
    (gpus.root / "dev/nvidia-uvm").unlink()
    running.start().expect(0, 1, 2)
    running.steadily(lambda: running.inventory().node.control_nodes, ("/dev/nvidiactl",), 45)
    gpus.device("nvidia-uvm", 235, 0)
    running.until(lambda: running.inventory().node.control_nodes, ("/dev/nvidiactl", "/dev/nvidia-uvm"))


@REAL
def test_events_name_their_gpu_and_instance(gpus, running):
    gpus.plug(T4, A100.cut((3, 4), (3, 4)))
    running.start().expect(0, 1)
    gpus.xid(1, 94, instance=1)
    gpus.xid(0, DOUBLE_BIT_ECC)
    eventually(running.events, [Event(uuid(1), 94, 2), Event(uuid(0), None)])


@SICKNESSES
@BOTH
def test_sick_gpu_costs_itself_hides_no_xid_and_returns(gpus, running, sickness):
    running.start().expect(0, 1, 2)
    gpus.gpus[1].lost = sickness
    running.expect(0, 2)
    assert running.inventory().readings[uuid(1)].hung
    gpus.xid(2, 48)
    running.until(running.events, [Event(uuid(2), 48)])
    gpus.gpus[1].lost = 0
    running.expect(0, 1, 2)
    assert running.inventory().node.gpus[2].links == {uuid(0): 20, uuid(1): 20}


@SICKNESSES
def test_gpus_that_are_sick_at_the_start_cost_only_themselves(gpus, running, poll_once, sickness):
    gpus.gpus[0].lost = gpus.gpus[2].lost = sickness
    running.start().expect(1)
    assert running.inventory().node.unreadable == ("0", "2")
    assert [gpu.index for gpu in poll_once().node.gpus] == [1]


@SICKNESSES
def test_only_gpu_of_a_node_is_blamed(gpus, running, sickness):
    gpus.plug(T4)
    running.start().expect(0)
    gpus.gpus[0].lost = sickness
    running.until(lambda: [reading.hung for reading in running.inventory().readings.values()], [True])


@SICKNESSES
def test_gpu_rejoins_the_list_beside_a_sick_one(gpus, running, sickness):
    gpus.remove(0)
    gpus.gpus[2].lost = sickness
    gpus.state.init_ms = 300
    running.until(running.start().answering, {0: 1})
    gpus.restore(0)
    running.until(running.answering, {0: 1, 2: 0})


@REAL
def test_xid_is_heard_while_a_call_hangs(gpus, running):
    running.start().expect(0, 1, 2)
    gpus.gpus[0].lost = HANGS
    running.client.poll_now()
    eventually(lambda: getattr(running.supervision().watcher.asking, "driver_index", None), 0)
    gpus.xid(2, 79)
    eventually(running.events, [Event(uuid(2), 79)])
    assert len(running.children) == 1


@SICKNESSES
@BOTH
def test_gpu_that_also_stops_every_new_process_costs_itself(gpus, running, sickness):
    running.start().expect(0, 1, 2)
    gpus.gpus[1].spoils_init = 1
    gpus.gpus[1].lost = sickness
    running.expect(0, 2)
    gpus.gpus[1].lost = 0
    running.expect(0, 1, 2)


@REAL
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


def test_hung_driver_blames_no_gpu_and_says_that_health_is_not_watched(gpus, running):
    running.start().expect(0, 1, 2)
    gpus.state.hung = 1
    running.until(running.warnings, ["DriverStalled"])
    running.steadily(running.is_any_gpu_blamed, False, 10 * HANG_SECONDS)
    assert len(running.inventory().unmonitored) == 3
    gpus.state.hung = 0
    running.until(running.warnings, [])
    running.expect(0, 1, 2)


def test_restart_on_a_hung_driver_keeps_the_gpus_of_this_boot(gpus, running):
    running.start().expect(0, 1, 2).stop()
    gpus.state.init_ms = 600_000
    running.start()
    running.until(running.warnings, ["DriverStalled"])
    assert running.inventory().unmonitored == {uuid(0), uuid(1), uuid(2)}


def test_children_that_cannot_be_killed_do_not_pile_up_and_fail_a_release(gpus, running):
    running.children_stick_in_kernel = True
    running.start().expect(0, 1, 2)
    gpus.gpus[1].lost = HANGS
    running.expect(0, 2)
    running.until(lambda: len(running.children) > 10)
    running.until(lambda: len(running.living()), 2)
    assert running.living()[0] is running.children[0]
    with pytest.raises(MachineError, match="stuck in the kernel"):
        running.blocking(running.client.release, 60)
    assert running.snapshot().released_until is None
    released_at = running.workers.clock()
    running.until(lambda: running.inventory().polled_at >= released_at - 1)
    running.expect(0, 2)
    gpus.gpus[1].lost = 0


@REAL
def test_killed_child_is_replaced_and_no_gpu_is_blamed(gpus, running, caplog):
    running.start().expect(0, 1, 2)
    os.kill(running.children[0].pid, signal.SIGKILL)
    eventually(lambda: running.children[0] in running.living(), False)
    killed_at = running.workers.clock()
    while running.inventory().polled_at < killed_at:
        assert not running.is_any_gpu_blamed()
        assert running.workers.clock() < killed_at + 60
        running.tick()
    assert not running.is_any_gpu_blamed()
    assert "has ended (SIGKILL)" in caplog.text
    gpus.xid(0, 79)
    eventually(running.events, [Event(uuid(0), 79)])


def test_child_ends_with_the_daemon_even_in_a_call_that_hangs(gpus):
    gpus.plug(T4).gpus[0].lost = HANGS
    said = queue.SimpleQueue()
    child = ChildProcess(Workers(), said.put)
    child.send(Poll((), numa_by_socket=False))
    assert isinstance(said.get(timeout=20), Asking)
    child.close()
    assert said.get(timeout=20) == Ended("exit status 0")


def test_child_that_cannot_be_started_is_a_warning_and_is_tried_again(gpus, running, poll_once):
    running.start().expect(0, 1, 2)
    running.start_error = OSError(errno.EAGAIN, "no more processes")
    gpus.gpus[1].lost = 1
    running.until(running.warnings, ["SideJobFailed"])
    running.expect(0, 2)
    with pytest.raises(MachineError, match="no more processes"):
        poll_once()
    running.start_error = None
    gpus.gpus[1].lost = 0
    running.expect(0, 1, 2)
    running.until(running.warnings, [])


def test_child_whose_reader_cannot_be_started_is_ended(gpus, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    before = set(children(os.getpid()))
    monkeypatch.setattr(threading.Thread, "start", refuse)
    with pytest.raises(MachineError, match=r"can't start new thread.*PID limit"):
        read_inventory(Flags())
    assert set(children(os.getpid())) <= before


def test_snapshot_can_be_taken_while_a_process_starts(running, monkeypatch):
    start_child = running._new_child

    def start_slowly(*arguments):
        taker = threading.Thread(target=running.client.take)
        taker.start()
        taker.join(20)
        assert not taker.is_alive()
        return start_child(*arguments)

    monkeypatch.setattr(running, "_new_child", start_slowly)
    running.start().expect(0, 1, 2)


@REAL
def test_release_closes_every_gpu_until_it_ends(gpus, running):
    running.start().expect(0, 1, 2)
    assert gpus.is_open(0)
    for seconds in (0, 5):
        running.client.release(600)
        running.steadily(lambda: any(map(gpus.is_open, range(3))), False, 20)
        assert running.snapshot().released_until
        assert len(running.inventory().node.gpus) == 3
        ended_at = running.workers.clock() + seconds
        running.client.release(seconds)
        running.until(lambda at=ended_at: running.inventory().polled_at >= at)
        running.expect(0, 1, 2)
        assert running.snapshot().released_until is None
    gpus.xid(1, 48)
    running.until(running.events, [Event(uuid(1), 48)])


@pytest.mark.parametrize("error", [NO_DRIVER, VERSION_MISMATCH])
@BOTH
def test_driver_upgrade_takes_a_new_child(gpus, running, error):
    running.start().expect(0, 1, 2)
    gpus.state.init_error = error
    running.until(lambda: "cannot reach the NVIDIA driver" in (running.snapshot().problem or ""))
    assert [reading.lost for reading in running.inventory().readings.values()] == [True] * 3
    gpus.state.init_error = 0
    running.expect(0, 1, 2)
    assert running.children[0] not in running.living()


def test_only_the_drivers_own_flags_start_a_new_child(running):
    running.start().expect(0, 1, 2)
    running.client.configure(Flags(default_gpu_name="card", mig_strategy="mixed"))
    running.steadily(lambda: len(running.children), 1, 60)


def test_poll_now_does_not_wait_for_the_next_poll(gpus, running):
    running.start(poll_seconds=600).expect(0, 1, 2)
    running.tick()
    gpus.gpus[0].busy = 1
    asked_at = running.workers.clock()
    running.client.poll_now()
    running.until(lambda: running.inventory().polled_at >= asked_at, True, 1)
    assert running.inventory().processes[uuid(0)]


def test_indices_hold_when_a_gpu_leaves_and_across_a_restart_but_not_a_reboot(
    gpus, running, poll_once, monkeypatch
):
    running.start().expect(0, 1, 2)
    gpus.remove(0)
    for _ in range(2):
        running.expect(1, 2)
        running.until(running.warnings, ["GpusRenumbered"])
        indices = [(gpu.index, gpu.driver_index) for gpu in running.inventory().node.gpus]
        assert indices == [(0, None), (1, 0), (2, 1)]
        running.start()
    assert poll_once(running.state_dir).node.gpus[1].uuid == uuid(1)
    gpus.restore(0)
    running.expect(0, 1, 2)
    gpus.remove(0)
    monkeypatch.setattr(snapshots, "boot_id", lambda: "another boot")
    running.until(running.start().answering, {0: 1, 1: 2})


@REAL
def test_gpus_and_slices_that_come_and_go_are_followed(gpus, running):
    gpus.plug(A100.cut((3, 4), (3, 4)), T4).remove(1)
    running.start().expect(0)
    for live, change, indices in ((0, gpus.restore, (0, 1)), (1, gpus.remove, (0,))):
        gpus.gpus[0].instances[1].live = live
        change(1)
        running.expect(*indices)
        running.until(lambda: len(running.inventory().node.gpus[0].slices), 1 + live)


@REAL
def test_change_of_mig_mode_leaves_the_gpu_watched(gpus, running):
    gpus.plug(A100, T4)
    running.start().expect(0, 1)
    running.client.repartition(MigChange(running.inventory().node.gpus[0], Layout(count=2)))
    assert running.snapshot().changing == {uuid(0)}
    running.until(lambda: running.snapshot().changing, set())
    assert (len(running.inventory().node.gpus[0].slices), running.snapshot().mig_failures) == (2, {})
    gpus.xid(0, 48)
    running.until(running.events, [Event(uuid(0), 48)])


@REAL
def test_one_child_makes_the_upcoming_changes_and_one_that_never_comes_is_not_made(gpus, running):
    gpus.plug(A100, A100, A100)
    running.workers.freeze()  # a child waits only a second for the next change
    running.start().expect(0, 1, 2)
    changes = [MigChange(gpu, Layout(count=2)) for gpu in running.inventory().node.gpus]
    for first in (0, 1):
        running.client.repartition(*changes[first:])
        running.until(lambda: running.snapshot().changing, set())
    assert ([gpu.mig for gpu in running.inventory().node.gpus], len(running.children)) == (
        [True, True, False],
        2,
    )
    running.until(lambda: running.children[1] in running.living(), False)
    gpus.xid(2, 48)
    running.until(running.events, [Event(uuid(2), 48)])


def test_change_that_waits_for_a_host_process_starts_no_child(gpus, running):
    gpus.plug(A100).gpus[0].busy = 1
    running.start().expect(0)
    running.client.repartition(MigChange(running.inventory().node.gpus[0], Layout(count=2)))
    running.until(lambda: [failure.outcome for failure in running.snapshot().mig_failures.values()], ["busy"])
    assert len(running.children) == 1


@SICKNESSES
def test_gpu_that_falls_sick_before_its_change_fails_it_and_no_other(gpus, running, sickness):
    gpus.plug(A100.cut((7, 8)), T4)
    running.start(poll_seconds=600).expect(0, 1)
    gpus.gpus[0].lost = sickness
    running.client.repartition(MigChange(running.inventory().node.gpus[0], Layout(count=2)))
    running.until(lambda: list(running.snapshot().mig_failures), [uuid(0)])
    running.expect(1)
    assert not running.snapshot().changing


@pytest.mark.parametrize("seed", range(5))
def test_gpu_that_stays_well_is_never_blamed_and_loses_no_xid_whatever_the_others_do(gpus, running, seed):
    choose = random.Random(seed).choice
    running.start().expect(0, 1, 2)
    sent = []

    def is_blamed():
        return running.inventory().readings.get(uuid(1), Reading()).lost

    for turn in range(20):
        gpus.gpus[choose((0, 2))].lost = choose((0, 0, 1, HANGS))
        running.client.configure(Flags(numa_scope=choose(("node", "socket"))))
        sent.append(Event(uuid(1), 1000 + turn))
        gpus.xid(1, sent[-1].xid)
        running.steadily(is_blamed, False, choose((0.1, 0.3, 1, 4, 12)))
    gpus.gpus[0].lost = gpus.gpus[2].lost = 0
    running.expect(0, 1, 2)
    running.until(lambda: len(running.living()), 1)
    assert running.events() == sent
