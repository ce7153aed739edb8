"""A cluster of three GPU nodes with different stand-in cards, which a test gets as the `fleet` fixture.

Which node a pod goes to, and what a rollout or a reboot costs the others, cannot be seen on one node. The
kubelets have their default timings, so a Node's counts lag by up to 10 s and a ConfigMap's edit by 90 s.
"""

import os
import shlex
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

from tests.e2e import image
from tests.e2e.charts import (
    CHART,
    FULL_NAME,
    ONE_CONTROLLER,
    await_controller,
    controller_logs,
    helm,
    values_with_driver_at,
)
from tests.e2e.rig import SOCKETS, allocatable, cluster_file, get, kubectl, run
from tests.support.gpu_node import A100, RTX3090, RTX4090, T4, GpuNode, uuid

# One DaemonSet serves all nodes, so each has its own driver at the same path.
DRIVER_ROOT = "/run/gpu-driver"
VALUES = values_with_driver_at(DRIVER_ROOT)
FLEET_VALUES = ("-f", CHART / "values-fleet.yaml")
PLAIN_OFFER = {"node-1": {"gpu": 4}, "node-2": {"gpu": 4}, "node-3": {"gpu": 2}}


class FleetNode(GpuNode):
    """One of the nodes. As a GpuNode, it has `xid`, `remove` and the state of its `gpus`."""

    def __init__(self, number, *cards):
        self.number = number
        self.name = f"node-{number}"
        self.address = f"192.0.2.{10 + number}"
        self.sockets = cluster_file(f"{self.name}/disk{SOCKETS}")  # as seen from outside the node
        super().__init__(cluster_file(f"{self.name}/driver"), every_function=True)
        self.plug(*cards)
        at_boot = cluster_file(f"{self.name}/rc.local")
        at_boot.write_text(f"mount --mkdir --bind {shlex.quote(str(self.root))} {DRIVER_ROOT}\n")
        self.run("bash", at_boot)
        self.run("ctr", "-n", "k8s.io", "images", "import", image.ARCHIVE)

    def plug(self, *cards):
        super().plug(*cards)
        self.cards = cards
        for index, own in enumerate(self.card_uuids()):
            self.gpus[index].uuid = own.encode()
        return self

    def card_uuids(self):
        return [self._made_unique(uuid(index)) for index in range(len(self.cards))]

    def uuids(self, gpu):
        return [self._made_unique(device) for device in super().uuids(gpu)]

    def _made_unique(self, device):
        return device.replace("-0000-4000-", f"-{self.number - 1:04x}-4000-")

    def run(self, *command):
        return run("on-node", self.number, *command)

    def allocatable(self):
        return allocatable(self.name)

    def restart_kubelet(self):
        run("restart-kubelet", self.number)

    def kill_kubelet(self):
        self.run("bash", "-c", 'kill -KILL "$(<"$0")"', cluster_file(f"{self.name}/kubelet.pid"))

    def power_off(self):
        """The cards return to how they were plugged in, so their faults are gone."""
        run("power-off", self.number)
        self.plug(*self.cards)

    def power_on(self):
        """Returns when the Node is ready, which is before its pods run again."""
        run("power-on", self.number)

    def reboot(self):
        self.power_off()
        self.power_on()


class PluggedGpu(NamedTuple):
    node: FleetNode
    index: int

    @property
    def card(self):
        return self.node.cards[self.index]


class GpuFleet:
    def __init__(self):
        assert os.environ.get("NODES") == "3", "run this inside `NODES=3 scripts/cluster`"
        cards = ([T4] * 4, [A100] * 4, [RTX3090, RTX4090])
        with ThreadPoolExecutor() as pool:
            self.nodes = list(pool.map(lambda number: FleetNode(number, *cards[number - 1]), (1, 2, 3)))
        self.t4, self.a100, self.mixed = self.nodes
        kubectl("label", "nodes", "--all", "nvidia.com/gpu.present=true")

    def install(self, values, *flags, chart=CHART):
        """Installs or upgrades the chart, and returns when the daemons and the controller have rolled out."""
        if chart == CHART:  # a released chart may refuse the key
            values = values | {"controller": ONE_CONTROLLER["controller"] | values.get("controller", {})}
        helm("upgrade", VALUES | values, "--install", *flags, chart=chart)
        kubectl("-n", "kube-system", "rollout", "status", f"daemonset/{FULL_NAME}", "--timeout=5m")
        if get("-n", "kube-system", "deployments")["items"]:
            await_controller()

    def allocatable(self):
        return {node.name: node.allocatable() for node in self.nodes}

    def gpus_of(self, pod):
        """The cards that a running pod was really given, whole or in part."""
        owners = {
            device: PluggedGpu(node, index)
            for node in self.nodes
            for index in range(len(node.cards))
            for device in node.uuids(index)
        }
        return [owners[device] for device in pod.visible().split(",")]

    def plugin_pods(self):
        """Each node's device plugin pod, whichever release it is of."""
        pods = get("pods", "-A", "-l", "app.kubernetes.io/name=nvidia-device-plugin")["items"]
        return {pod["spec"].get("nodeName"): pod for pod in pods}

    def plugin_logs(self):
        """From the nodes' disks, so a node that is off has its log too."""
        logs = cluster_file("").glob("node-*/disk/var/log/pods/*/nvdp/*.log")
        return "".join(f"{log}:\n{log.read_text()}" for log in sorted(logs)) + controller_logs()
