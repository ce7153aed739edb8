"""This module runs a plugin on the real kubelet and times it, for every part of the benchmark."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from math import inf
from pathlib import Path
from typing import NamedTuple

from nvdp.support.files import identity
from tests.e2e.rig import CHECKPOINT, SOCKETS, ClusterNode, healthy_in_kubelet
from tests.support.configs import shared, short
from tests.support.plugin import Plugin
from tests.support.processes import children
from tests.support.served import fetch
from tests.support.waiting import eventually

NVDP = [Path(sys.executable).with_name("nvdp")]
FENCED = [*NVDP, "--fence", "--publish-status", "--node-name=node-1"]
METRICS_ADDRESS = "127.0.0.1:9835"
EVERY_SWITCH = [*FENCED, "--mixed-aliases", "--remote-commands", f"--metrics-address={METRICS_ADDRESS}"]
CONTROLLER_ADDRESS = "127.0.0.1:9836"


class Bench(NamedTuple):
    node: ClusterNode
    peer: list[str] | None  # another plugin's command
    rounds: int


def replicated(replicas):
    return shared(gpu=replicas) if replicas > 1 else {}


def ms_until_kubelet_has(counts, act):
    """The kubelet rewrites its checkpoint on each list, and looking at that has no rate limit."""
    version = identity(CHECKPOINT)
    began = time.perf_counter()
    written = inf
    act()
    while (elapsed := time.perf_counter() - began) < 60:
        healthy = None
        if (latest := identity(CHECKPOINT)) != version:
            version = latest
            written = elapsed
            registered = json.loads(CHECKPOINT.read_bytes())["Data"]["RegisteredDevices"]
            healthy = short({name: len(device_ids or ()) for name, device_ids in registered.items()})
        elif elapsed > written + 1:  # of several writes at once, an older one can land last
            time.sleep(0.1)
            healthy = healthy_in_kubelet()
            time.sleep(0.01)
            if identity(CHECKPOINT) != version:  # the list has only just come, so `written` is not its time
                continue
        if healthy is not None and all(healthy.get(name, 0) == n for name, n in counts.items()):
            return written * 1e3
        time.sleep(0.002)
    raise TimeoutError(f"the kubelet never had {counts}")


@contextmanager
def serving(node, command, config, counts, **env):
    """The plugin once the kubelet has its devices. `start_ms` is how long that took."""
    with tempfile.TemporaryDirectory() as folder:
        plugin = Plugin(Path(folder), node.env | env, command)
        plugin.configure(config)
        try:
            plugin.start_ms = ms_until_kubelet_has(counts, plugin.start)
            time.sleep(0.5)
            yield plugin
        except Exception:
            print(plugin.log())
            raise
        finally:
            plugin.process.terminate()
            plugin.process.wait()
            shutil.rmtree(SOCKETS / "nvdp", ignore_errors=True)  # what nvdp keeps across reboots
            time.sleep(0.2)


@contextmanager
def controller(*flags, **env):
    """Its process, once it is ready. `ready_seconds` is how long that took."""

    def is_ready():
        assert process.poll() is None, "the controller has ended"
        with suppress(OSError):
            return fetch(f"http://{CONTROLLER_ADDRESS}/readyz")[0] == 200
        return False

    command = [*NVDP, "controller", f"--metrics-address={CONTROLLER_ADDRESS}", "--log-level=error", *flags]
    began = time.perf_counter()
    with subprocess.Popen(command, env=os.environ | env) as process:
        try:
            eventually(is_ready, True, 120)
            process.ready_seconds = time.perf_counter() - began
            yield process
        finally:
            process.terminate()


def cpu_percent(pid, seconds):
    before = cpu_seconds(pid)
    time.sleep(seconds)
    return 100 * (cpu_seconds(pid) - before) / seconds


def cpu_seconds(pid):
    """Of the process and its children, whether those run or have ended."""
    _, _, after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
    ended_user, ended_system = map(int, after_name.split()[13:15])
    ended = (ended_user + ended_system) / os.sysconf("SC_CLK_TCK")
    # The ticks of that file are too coarse for an idle daemon. This is Linux's ID of a process's CPU clock.
    own = time.clock_gettime(~int(pid) << 3 | 2)
    return own + ended + sum(map(cpu_seconds, children(pid)))
