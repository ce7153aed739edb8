"""The parts of the benchmark share these ways to run a plugin on the real kubelet, and to time it."""

import json
import os
import shutil
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from math import inf
from pathlib import Path
from typing import NamedTuple

from nvdp.kubelet import transport
from nvdp.kubelet.stubs import podresources_pb2 as api
from nvdp.kubelet.stubs.podresources_pb2_grpc import PodResourcesListerStub
from nvdp.support.files import identity
from tests.e2e.rig import CHECKPOINT, SOCKETS, ClusterNode
from tests.support.configs import shared
from tests.support.plugin import Plugin
from tests.support.processes import children

NVDP = [Path(sys.executable).with_name("nvdp")]
FENCED = [*NVDP, "--fence", "--publish-status", "--node-name=node-1"]


class Bench(NamedTuple):
    node: ClusterNode
    peer: list[str] | None  # another plugin's command
    rounds: int


def replicated(replicas):
    return shared(gpu=replicas) if replicas > 1 else {}


@contextmanager
def pod_resources():
    with transport.dial(SOCKETS.parent / "pod-resources/kubelet.sock") as channel:
        yield PodResourcesListerStub(channel)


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
            healthy = json.loads(CHECKPOINT.read_bytes())["Data"]["RegisteredDevices"]
        elif elapsed > written + 1:  # of several writes at once, an older one can land last
            healthy = _allocatable()
        if healthy and all(len(healthy.get(f"nvidia.com/{name}") or ()) == n for name, n in counts.items()):
            return written * 1e3
        time.sleep(0.002)
    raise TimeoutError(f"the kubelet never had {counts}")


def _allocatable():
    time.sleep(0.1)
    device_ids = defaultdict(set)
    with pod_resources() as kubelet:
        for devices in kubelet.GetAllocatableResources(api.AllocatableResourcesRequest()).devices:
            device_ids[devices.resource_name].update(devices.device_ids)
    return device_ids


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


def cpu_percent(pid, seconds):
    before = _cpu_seconds(pid)
    time.sleep(seconds)
    return 100 * (_cpu_seconds(pid) - before) / seconds


def _cpu_seconds(pid):
    """Of the process and its children, whether those run or have ended."""
    _, _, after_name = Path(f"/proc/{pid}/stat").read_text().rpartition(")")
    ended_user, ended_system = map(int, after_name.split()[13:15])
    ended = (ended_user + ended_system) / os.sysconf("SC_CLK_TCK")
    # The ticks of that file are too coarse for an idle daemon. This is Linux's ID of a process's CPU clock.
    own = time.clock_gettime(~int(pid) << 3 | 2)
    return own + ended + sum(map(_cpu_seconds, children(pid)))
