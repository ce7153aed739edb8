"""Ways to measure one plugin process on the real kubelet."""

import json
import os
import tempfile
import time
from collections import defaultdict
from contextlib import contextmanager
from math import inf
from pathlib import Path
from statistics import median

from nvdp.kubelet import rpc
from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from nvdp.support.files import identity
from nvdp.support.sockets import is_listening
from tests.e2e.rig import CHECKPOINT, SOCKETS
from tests.support.plugin import Plugin


def ms_until_kubelet_has(counts, act):
    """The kubelet rewrites its checkpoint on each list, and looking at that has no rate limit."""
    seen, began, written = identity(CHECKPOINT), time.perf_counter(), inf
    act()
    while (elapsed := time.perf_counter() - began) < 60:
        healthy = None
        if seen != (seen := identity(CHECKPOINT)):
            written, healthy = elapsed, json.loads(CHECKPOINT.read_bytes())["Data"]["RegisteredDevices"]
        elif elapsed > written + 1:  # of several writes at once, an older one can land last
            healthy = _allocatable()
        if healthy and all(len(healthy.get(f"nvidia.com/{name}") or ()) == n for name, n in counts.items()):
            return written * 1e3
        time.sleep(0.002)
    raise TimeoutError(f"the kubelet never had {counts}")


def _allocatable():
    time.sleep(0.1)
    found = defaultdict(set)
    with rpc.dial(SOCKETS.parent / "pod-resources/kubelet.sock") as channel:
        for devices in rpc.call(channel, rpc.POD_RESOURCES, "GetAllocatableResources").devices:
            found[devices.resource_name].update(devices.device_ids)
    return found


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
            time.sleep(0.2)


def admission_ms(device_ids, size, seconds=1.5):
    """GetPreferredAllocation, then Allocate. The messages are made once, so the client costs little."""
    (socket,) = (
        path for path in SOCKETS.glob("*.sock") if path.name != "kubelet.sock" and is_listening(path)
    )
    offer = {"available_deviceIDs": device_ids, "allocation_size": size}
    choose = api.PreferredAllocationRequest(container_requests=[offer]).SerializeToString()
    times, deadline = [], time.monotonic() + seconds
    with rpc.dial(socket) as channel:
        prefer, allocate = (
            channel.unary_unary(f"/{rpc.DEVICE_PLUGIN.full_name}/{name}")
            for name in ("GetPreferredAllocation", "Allocate")
        )
        while time.monotonic() < deadline:
            began = time.perf_counter()
            allocate(chosen := prefer(choose))  # the answer has the wire form of an AllocateRequest
            times.append(time.perf_counter() - began)
    assert len(api.AllocateRequest.FromString(chosen).container_requests[0].devices_ids) == size
    return median(times) * 1e3


def cpu_percent(pid, seconds):
    def used():
        fields = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()
        return sum(map(int, fields[11:15])) / os.sysconf("SC_CLK_TCK")

    before = used()
    time.sleep(seconds)
    return 100 * (used() - before) / seconds
