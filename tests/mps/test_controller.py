"""The plugin and `nvdp mps-daemon` together, with a stand-in control program."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest

from nvdp.config.settings import Flags
from nvdp.hardware.driver import compute_mode
from nvdp.model import MpsDaemon
from nvdp.mps import control_daemon, shared_memory
from nvdp.mps import shared_files as mps_files
from nvdp.mps.controller import MpsController
from nvdp.planning.facts import Mps
from tests.support.configs import cut, named, plan_of, shared
from tests.support.gpu_node import CRASHES, HANGS, T4, uuid
from tests.support.plugin import NVDP, Plugin
from tests.support.programs import install
from tests.support.waiting import eventually, steadily

GPU = "nvidia.com/gpu"
EXCLUSIVE = 3


@pytest.fixture
def root(folder, monkeypatch):
    monkeypatch.setenv("PATH", str(install(folder / "bin", "nvidia-cuda-mps-control", "mps_control.py")))
    mps_files.write_report(folder / "mps", Mps())  # as after an earlier run, so that no tmpfs is mounted
    return folder / "mps"


@pytest.fixture
def controller(gpus, root):
    gpus.plug(T4, T4)
    yield MpsController(root, Flags())
    (root / GPU / "pipe/alive").unlink(missing_ok=True)  # which ends the stand-in's daemon


def order(controller, root, replicas=4):
    mps_files.write_orders(root, {GPU: MpsDaemon((uuid(1),), (15360,), replicas)} if replicas else {})
    controller.reconcile()
    return root / GPU / "pipe"


def report_in(root):
    return mps_files.read_report(root, time.monotonic())


def commands(pipe):
    return (pipe / "commands").read_text().splitlines()


def test_daemon_gets_its_gpus_and_limits_and_the_mode_is_restored(gpus, controller, root):
    pipe = order(controller, root)
    assert ((pipe / "alive").read_text(), [gpus.gpus[n].compute_mode for n in (0, 1)]) == (
        uuid(1),
        [0, EXCLUSIVE],
    )
    controller.reconcile()
    controller.stop()
    limits = ["set_default_active_thread_percentage 25", "set_default_device_pinned_mem_limit 0 3840M"]
    assert (commands(pipe), gpus.gpus[1].compute_mode) == (["start", *limits, "quit -t 2"], 0)


def test_dead_daemon_is_restarted_and_does_not_count_until_it_answers(controller, root):
    pipe = order(controller, root)
    (pipe / "alive").rename(pipe / "broken")
    controller.reconcile()
    assert report_in(root).answering == ()
    (pipe / "broken").unlink()
    controller.reconcile()
    assert (commands(pipe)[3:], report_in(root).answering) == (commands(pipe)[:3], (GPU,))


def test_daemon_with_clients_outlives_reloads_and_a_crash_of_its_controller(gpus, controller, root):
    pipe = order(controller, root)
    (pipe / "clients").write_text("4242")
    order(controller, root, 2)
    assert "set_active_thread_percentage 77 50" in commands(pipe)
    controller = MpsController(root, Flags())
    order(controller, root, 0)
    assert "quit" not in commands(pipe)
    (pipe / "clients").unlink()
    controller.reconcile()
    assert (commands(pipe)[-1], gpus.gpus[1].compute_mode) == ("quit", 0)


def as_release_555(root):
    (root / GPU / "pipe").mkdir(parents=True)
    (root / GPU / "pipe/555").touch()


def test_daemon_serves_every_user_at_once_where_the_program_can(controller, root):
    as_release_555(root)
    assert commands(order(controller, root))[0] == "start -multiuser-server"


def test_servers_fault_is_reported_until_it_ends_whatever_commands_are_dropped(controller, root, monkeypatch):
    as_release_555(root)
    pipe = order(controller, root)
    (pipe / "clients").write_text("4242")
    (pipe / "status").write_text("FAULT")
    controller.reconcile()
    assert (report_in(root).faulty, report_in(root).answering) == ((GPU,), (GPU,))
    with monkeypatch.context() as patch:
        patch.setattr(control_daemon.ControlDaemon, "has_thread_limit", lambda *_: True)
        (pipe / "busy").write_text("silence error")
        controller.reconcile()
    assert report_in(root).faulty == (GPU,)
    (pipe / "status").unlink()
    controller.reconcile()
    assert report_in(root).faulty == ()


def test_client_that_hangs_behind_another_users_is_reported_until_it_is_served_or_ends(controller, root):
    pipe = order(controller, root)
    log = root / GPU / "log/control.log"

    def waiting_after(*lines):
        with log.open("a") as file:
            file.writelines(f"[2026-01-01 09:14:05.193 Control  9576] {line}\n" for line in lines)
        controller.reconcile()
        return report_in(root).waiting.get(GPU)

    def arrives(pid, user):
        return f"NEW CLIENT {pid} from user {user}: Server is not ready, push client to pending list"

    own = os.getpid()
    assert waiting_after(arrives(own, 1000), "Starting new server 77 for user 1000") is None
    (pipe / "clients").write_text("4242")
    assert waiting_after("NEW SERVER 77: Ready", f"Cmd:{arrives(own, 5)}") is None
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as client:
        assert waiting_after(arrives(own, 1001), arrives(client.pid, 1002)) == (1001, 1002)
        assert waiting_after("x" * control_daemon.LOG_LIMIT_BYTES) == (1001, 1002)
        assert waiting_after("Starting new server 78 for user 1001", "NEW SERVER 78: Ready") == (1002,)
        client.communicate(b"\n")
    assert waiting_after() is None
    assert waiting_after(arrives(0, 1003)) == (1003,)
    assert waiting_after("Starting control daemon using socket /mps/control") is None


def test_order_with_a_path_for_a_name_is_ignored(controller, root):
    mps_files.write_orders(root, {"../escape": MpsDaemon((uuid(0),), (1,), 2)})
    controller.reconcile()
    assert not (root.parent / "escape").exists()


def test_replicas_are_offered_only_while_their_daemon_answers_and_never_as_time_slices(served, gpus, root):
    def config(strategy):
        sharing = shared(strategy, ada=4)["sharing"]
        sharing.setdefault("timeSlicing", {"resources": []})["resources"].append(
            {"name": "gpu", "replicas": 2}
        )
        return named(ada="*4090") | {"flags": {"mpsRoot": str(root)}, "sharing": sharing}

    served.start(config("mps")).expect(gpu=2)
    eventually(lambda: "is `nvdp mps-daemon` running" in served.reason(1))
    controller = Plugin(served.folder / "controller", {"MPS_ROOT": str(root)}).start(None, "mps-daemon")
    try:
        assert "CUDA_MPS_PIPE_DIRECTORY" in served.expect(gpu=2, ada=4).admit("client", "ada").envs
        served.configure(config("timeSlicing"))
        served.expect(gpu=2)
        steadily(lambda: (served.offered(), gpus.gpus[1].compute_mode), ({"gpu": 2}, EXCLUSIVE), 1.5)
        served.kubelet.end("client")
        served.expect(gpu=2, ada=4)
        assert gpus.gpus[1].compute_mode == 0
    finally:
        controller.kill()


def test_mps_is_refused_on_a_slice():
    config = {"flags": {"migStrategy": "single"}} | shared("mps", gpu=2)
    assert (
        "MPS cannot share the MIG device" in plan_of(config, cut("8xa100", {"7g.40gb": 1})).errors[0].message
    )


@pytest.mark.parametrize("limit", ["active_thread_percentage", "device_pinned_mem_limit"])
def test_limit_that_is_rejected_with_status_0_keeps_the_replicas_back(controller, root, limit):
    pipe = root / GPU / "pipe"
    pipe.mkdir(parents=True)
    (pipe / "rejects").write_text(limit)
    order(controller, root)
    report = report_in(root)
    assert (report.answering, f"did not take `set_default_{limit}" in report.problems[GPU]) == ((), True)
    (pipe / "rejects").unlink()
    controller.reconcile()
    assert report_in(root).answering == (GPU,)


def test_limit_that_someone_else_changed_is_set_again(controller, root):
    limit = order(controller, root) / "limit-default_active_thread_percentage"
    limit.write_text("100")
    controller.reconcile()
    assert limit.read_text() == "25"


def test_commands_dropped_for_another_user_of_the_program_change_nothing(gpus, controller, root):
    pipe = order(controller, root)
    before = commands(pipe)
    (pipe / "busy").write_text("error silence error")
    controller.reconcile()
    assert (commands(pipe), report_in(root).answering) == (before, (GPU,))
    (pipe / "clients").write_text("4242")
    (pipe / "busy").write_text("error " * 50)
    order(controller, root, 0)
    assert (GPU in report_in(root).running, gpus.gpus[1].compute_mode) == (True, EXCLUSIVE)


def test_logs_are_bounded_and_keep_their_latest_lines(controller, root):
    order(controller, root)
    log = root / GPU / "log/control.log"
    log.write_text("x" * 3 * control_daemon.LOG_LIMIT_BYTES + "the latest line")
    controller.reconcile()
    older = log.with_name("control.log.1").read_text()
    assert (len(older), older.endswith("the latest line")) == (control_daemon.LOG_LIMIT_BYTES, True)
    assert log.stat().st_size < 1000


def test_stop_does_not_wait_for_clients_for_ever(gpus, controller, root):
    pipe = order(controller, root)
    (pipe / "clients").write_text("4242")
    controller.stop()
    assert ((pipe / "alive").exists(), gpus.gpus[1].compute_mode) == (False, 0)


def test_gpu_stays_taken_while_quit_waits_for_a_late_client(gpus, controller, root):
    pipe = order(controller, root)
    (pipe / "clients").write_text("a client that is still connecting")
    order(controller, root, 0)
    assert (commands(pipe)[-1], gpus.gpus[1].compute_mode) == ("quit", EXCLUSIVE)
    assert GPU in report_in(root).running
    (pipe / "clients").unlink()
    controller.reconcile()
    assert (report_in(root).running, gpus.gpus[1].compute_mode) == ({}, 0)


@pytest.mark.parametrize("fault", [1, HANGS, CRASHES], ids=["lost", "hangs", "crashes"])
def test_sick_gpu_costs_the_others_of_its_daemon_nothing(gpus, controller, root, fault):
    both = MpsDaemon((uuid(0), uuid(1)), (15360, 15360), 4)
    mps_files.write_orders(root, {GPU: both})
    controller.reconcile()
    gpus.gpus[0].lost = fault
    pipe = order(controller, root)
    assert (report_in(root).answering, (pipe / "alive").read_text()) == ((GPU,), uuid(1))
    assert gpus.gpus[1].compute_mode == EXCLUSIVE


def test_gpus_that_stay_answer_in_every_report_while_another_leaves_and_returns(
    gpus, controller, root, monkeypatch
):
    both = MpsDaemon((uuid(0), uuid(1)), (15360, 15360), 4)
    pipe = order(controller, root)
    write_report = mps_files.write_report

    def checked(folder, report):
        assert (report.answering, uuid(1) in report.running[GPU].gpus) == ((GPU,), True)
        if uuid(0) in report.running[GPU].gpus:
            assert gpus.gpus[0].compute_mode == EXCLUSIVE
        elif gpus.gpus[0].compute_mode == EXCLUSIVE:
            assert report.moving == {GPU: (uuid(0),)}
        write_report(folder, report)

    monkeypatch.setattr(mps_files, "write_report", checked)
    mps_files.write_orders(root, {GPU: both})
    controller.reconcile()
    assert ((pipe / "alive").read_text(), report_in(root).moving) == (",".join(both.gpus), {})
    (pipe / "clients").write_text("4242")
    order(controller, root)
    assert report_in(root).running[GPU] == both
    (pipe / "clients").unlink()
    controller.reconcile()
    assert ((pipe / "alive").read_text(), gpus.gpus[0].compute_mode) == (uuid(1), 0)


def test_restart_is_called_off_if_a_pod_is_admitted_while_it_is_prepared(gpus, controller, root, monkeypatch):
    pipe = order(controller, root)
    before, orders = commands(pipe), mps_files.read_orders(root)
    mps_files.write_orders(root, {GPU: MpsDaemon((uuid(0), uuid(1)), (15360, 15360), 4)})
    with monkeypatch.context() as patch:
        patch.setattr(mps_files, "write_report", lambda *_: mps_files.write_orders(root, orders))
        controller.reconcile()
    controller.reconcile()
    assert (commands(pipe), gpus.gpus[0].compute_mode, report_in(root).moving) == (before, 0, {})


def test_gpu_stays_taken_while_the_driver_cannot_restore_its_mode(gpus, controller, root):
    order(controller, root)
    gpus.state.init_ms = 60_000
    order(MpsController(root, Flags(), compute_mode.ComputeModes(timeout_seconds=0.5)), root, 0)
    assert "hangs or crashes when it is opened" in report_in(root).problems[GPU]
    gpus.state.init_ms = 0
    eventually(lambda: controller.reconcile() or report_in(root).running, {})
    assert gpus.gpus[1].compute_mode == 0


def test_ended_daemon_is_reaped_where_its_orphans_fall_to_nvdp(gpus, root, folder):
    gpus.plug(T4, T4)
    as_subreaper = (
        "import ctypes, os, sys; ctypes.CDLL(None).prctl(36, 1); os.execv(sys.argv[1], sys.argv[1:])"
    )
    process = Plugin(folder / "process", {"MPS_ROOT": str(root)}, [sys.executable, "-c", as_subreaper, *NVDP])
    mps_files.write_orders(root, {GPU: MpsDaemon((uuid(1),), (15360,), 4)})
    process.start(None, "mps-daemon")
    try:
        eventually(lambda: report_in(root).answering, (GPU,))
        orphan = Path("/proc", (root / GPU / "pipe/pid").read_text())
        assert f"PPid:\t{process.process.pid}\n" in (orphan / "status").read_text()
        mps_files.write_orders(root, {})
        eventually(orphan.exists, False)
    finally:
        process.kill()


def test_shared_memory_that_pods_may_use_is_not_covered_by_a_new_mount(root):
    assert "reboot" in shared_memory.prepare(root, "50%").message
    assert ((root / "shm").is_mount(), (root / "shm").stat().st_mode & 0o7777) == (False, 0o1777)


@pytest.mark.parametrize(
    ("text", "size"),
    [("50%", "50%"), ("8Gi", "8589934592"), ("2G", "2000000000"), ("4096", "4096")]
    + [(text, None) for text in ("0", "0%", "8GB", "1Gi,uid=1", "-1", "")],
)
def test_shared_memory_size_is_a_quantity_or_a_share(text, size):
    assert shared_memory.tmpfs_size(text) == size


def test_plugins_side_loads_no_nvml():
    script = "import sys, nvdp.mps.shared_files; sys.exit('pynvml' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
