"""`nvdp mps-daemon` with NVIDIA's real control program. No MPS server runs, because that needs a GPU."""

import os
import signal
import subprocess
from contextlib import suppress
from pathlib import Path

import pytest

from nvdp.mps.control_daemon import LOG_LIMIT_BYTES, PROGRAM
from tests.e2e.rig import MPS_PROGRAMS, allocatable
from tests.support.configs import by_memory, shared
from tests.support.gpu_node import A100, T4
from tests.support.plugin import Plugin
from tests.support.waiting import eventually

EXCLUSIVE = 3


@pytest.fixture
def env():
    return {"MPS_ROOT": "/run/nvidia/mps", "PATH": f"{MPS_PROGRAMS}:{os.environ['PATH']}"}


@pytest.fixture
def mps_daemon(node, env, tmp_path):
    process = Plugin(tmp_path / "mps-daemon", node.env | env)
    yield process
    process.kill()
    print(process.log())
    assert "Traceback" not in process.log()


def running_control_daemons():
    """Every process of the cluster's PID namespace is in its /proc."""
    pids = []
    for path in Path("/proc").glob("[0-9]*/cmdline"):
        with suppress(OSError):
            if path.read_text() == f"{PROGRAM}\0-d\0":
                pids.append(int(path.parent.name))
    return pids


def test_limits_follow_the_config_through_a_crash_and_the_log_stays_bounded(node, plugin, env, mps_daemon):
    folder = Path(env["MPS_ROOT"], "nvidia.com/gpu")

    def limits(cards=(1,)):
        queries = "get_default_active_thread_percentage\n"
        queries += "".join(f"get_default_device_pinned_mem_limit {card}\n" for card in cards)
        pipe = {"CUDA_MPS_PIPE_DIRECTORY": str(folder / "pipe")}
        reply = subprocess.run(
            MPS_PROGRAMS / PROGRAM, input=queries, env=pipe, capture_output=True, text=True
        )
        return reply.stdout.split()

    node.plug(A100, T4)
    plugin.start(shared("mps", gpu=4), **env)
    mps_daemon.start(None, "mps-daemon")
    eventually(allocatable, {"gpu": 8})
    assert Path(env["MPS_ROOT"], "shm").is_mount()
    # The program drops a query that meets one of nvdp's, so it may take a second one.
    eventually(limits, ["25.0", "3G"], 3)
    assert node.gpus[1].compute_mode == EXCLUSIVE

    plugin.configure(shared("mps", gpu=48))
    eventually(allocatable, {"gpu": 96})
    eventually(limits, ["2.0", "311M"], 3)

    (crashed,) = running_control_daemons()
    os.kill(crashed, signal.SIGKILL)
    eventually(lambda: running_control_daemons() not in ([], [crashed]))
    eventually(limits, ["2.0", "311M"])

    # The daemon holds its log open. Were it not appending, its next line would bring the old size back.
    log = folder / "log/control.log"
    os.truncate(log, 2 * LOG_LIMIT_BYTES)
    eventually(lambda: 0 < log.stat().st_size < LOG_LIMIT_BYTES)

    # The program shows a limit of 1 GiB or more in whole G, so only a smaller one can be read exactly.
    plugin.configure(by_memory("1GB", rename=None))
    eventually(allocatable, {"gpu": 42 + 15})
    eventually(lambda: limits((0, 1)), ["6.0", "953M", "953M"], 3)
    plugin.configure(by_memory("8GB", rename=None, threads=40))
    eventually(allocatable, {"gpu": 5 + 1})
    eventually(lambda: limits((0, 1)), ["40.0", "7G", "7G"], 3)

    mps_daemon.process.terminate()
    assert mps_daemon.process.wait(20) == 0
    assert (running_control_daemons(), node.gpus[1].compute_mode) == ([], 0)
