"""This module makes 10,000 changes to a running daemon and controller, to see if their memory levels off.

The daemon has the embedded kubelet and the stand-in API server, whose Node's label picks each config, so a
change takes milliseconds. Its fence gives up at once.
"""

import random
import tempfile
from pathlib import Path

from tests.support.api_node import NodeApiServer
from tests.support.configs import named, shared, swap_config_map
from tests.support.gpu_node import T4, GpuNode
from tests.support.plugin import Plugin
from tests.support.processes import resident_mib
from tests.support.served import Served, fetch, free_address
from tests.support.waiting import eventually
from tools.bench.gauges import EVERY_SWITCH
from tools.bench.large_fleet import drawn_pod, large_fleet
from tools.bench.rows import row

_MARKS = (100, 600, 2000, 5000, 10_000)
_LABEL = "nvidia.com/device-plugin.config"
_NAMES = ("gpu", "card", "t4", "other")
_CONFIGS = {
    f"{name}-{replicas}": named(**{name: "*"}) | shared(**{name: replicas})
    for name in _NAMES
    for replicas in (2, 3, 4)
}


def _sizes(pid, change):
    sizes = {}
    for number in range(1, _MARKS[-1] + 1):
        change(number)
        if number in _MARKS:
            sizes[number] = resident_mib(pid)
    return sizes


def _daemon(folder):
    served, node = Served(folder), GpuNode(folder / "driver", every_function=True).plug(*[T4] * 4)
    address = free_address()
    with NodeApiServer(folder / "kubeconfig") as server:
        env = {
            "KUBECONFIG": str(server.kubeconfig),
            "no_proxy": "127.0.0.1",
            "NVIDIA_DRIVER_ROOT": str(node.root),
        }
        plugin = Plugin(folder, node.env | env, EVERY_SWITCH)
        swap_config_map(plugin.config_file.parent, _CONFIGS)
        flags = (f"--kubelet-socket={served.kubelet.paths.socket}", f"--metrics-address={address}")

        def change(number):
            key = random.choice(
                [key for key in _CONFIGS if key != server.node["metadata"].get("labels", {}).get(_LABEL)]
            )
            server.patch_node({"metadata": {"labels": {_LABEL: key}}})
            name, _, replicas = key.partition("-")
            eventually(served.offered, {name: 4 * int(replicas)}, 60)
            if number % 10 == 0:
                fetch(f"http://{address}/metrics")
            if number % 1000 == 1:  # seldom, since the next change waits up to 10 s for such a short pod
                served.admit(f"team/pod-{number}", name)
                served.kubelet.end(f"team/pod-{number}")
            server.requests.clear()

        plugin.start(None, *flags, "--fence-timeout=0.001", CONFIG_FILE=str(plugin.config_file.parent))
        try:
            return _sizes(plugin.process.pid, change)
        finally:
            plugin.kill()
            served.kubelet.stop()


def _controller():
    def change(number):
        """A pod comes and goes, and a node is replaced by one of another name."""
        fleet.create(drawn_pod(random))
        new = node | {"metadata": node["metadata"] | {"name": f"spot-{number}"}}
        for kind in ("ADDED", "DELETED"):
            fleet.server.send_to_watches({"type": kind, "object": new}, "nodes")

    with large_fleet(100) as fleet:
        node = fleet.server.objects["nodes"][0]
        return _sizes(fleet.process.pid, change)


def growth(_):
    with tempfile.TemporaryDirectory() as folder:
        programs = {"controller": _controller(), "daemon": _daemon(Path(folder))}
    for program, sizes in programs.items():
        marks = ", ".join(f"{size:.1f} at {number:,}" for number, size in sizes.items())
        added = sizes[_MARKS[-1]] - sizes[_MARKS[-2]]
        yield row(f"The {program}'s growth in the last half (MiB; {marks})", added, most=1, is_ratio=False)
