"""The observer sees who is on which GPU from the running containers and the hardware, never from nvdp.

It also plays the containers' CUDA programs, by listing their processes in the stand-in driver and as
clients of MPS, and copies nvdp's logs, which a kubelet removes with their pod.
"""

import json
import re
import threading
import time
from contextlib import suppress
from pathlib import Path

from tests.e2e.rig import CHECKPOINT, cluster_file
from tests.support.configs import short
from tools.soak.judge import Holder, Observation, SeenGpu, Slot
from tools.soak.pod_watch import connect
from tools.soak.release import BASE_OF_ALIAS
from tools.soak.timeline import OUTAGES


class Observer(threading.Thread):
    def __init__(self, fleet, pods, timeline, judge):
        super().__init__(daemon=True)
        self._nodes = fleet.nodes
        self._pods = pods
        self._timeline = timeline
        self._judge = judge
        self._holders = {}  # by PID
        self._logs = {}
        self._allocatable = {}

    def holders(self, node):
        return [holder for holder in self._holders.values() if holder.slot.node == node.name]

    def run(self):
        threading.Thread(target=self._follow_nodes, daemon=True).start()
        while True:
            self._judge.see(self._observe())
            for node in self._nodes:
                self._show_processes(node)
                self._show_mps_clients(node)
                self._copy_logs(node)
            time.sleep(0.2)

    def _follow_nodes(self):
        with connect().stream("GET", "/api/v1/nodes?watch=1&timeoutSeconds=86400") as events:
            for node in (json.loads(line)["object"] for line in events.iter_lines()):
                counts = {name: int(n) for name, n in node["status"]["allocatable"].items() if "/" in name}
                takes_pods = not node["spec"].keys() & {"unschedulable", "taints"}
                self._allocatable[node["metadata"]["name"]] = short(counts) if takes_pods else {}

    def _observe(self):
        # A container counts only if it ran both before and after the hardware was read.
        earlier = environments("sleep")
        gpus = {
            Slot(node.name, index): SeenGpu(card, node.uuids(index), gpu.lost > 0 or gpu.recovery_action > 0)
            for node in self._nodes
            for index, (card, gpu) in enumerate(zip(node.cards, node.gpus, strict=False))
        }
        running = environments("sleep")
        now = time.time()
        pods = self._pods.seen.copy()
        booked = {key: device for node in self._nodes for key, device in self._booked_devices(node)}
        self._holders = {
            pid: self._holders.get(pid) or _holder(pid, env, booked, now)
            for pid, env in running.items()
            if pid in earlier and env.get("SOAK_POD") in pods and "NVIDIA_VISIBLE_DEVICES" in env
        }
        bookings = {pod: _slot(node, device) for (node, pod, _), device in booked.items()}
        names = (node.name for node in self._nodes)
        outages = frozenset(name for name in names if set(self._timeline.excuses_at(name, now)) & {*OUTAGES})
        has_controller = not self._timeline.may_lack_controller(now)
        holders, allocatable = list(self._holders.values()), self._allocatable.copy()
        return Observation(now, gpus, holders, pods, bookings, outages, has_controller, allocatable)

    def _booked_devices(self, node):
        with suppress(OSError, ValueError):
            checkpoint = json.loads((node.sockets / CHECKPOINT.name).read_bytes())
            for entry in checkpoint["Data"]["PodDeviceEntries"] or ():
                ((device,),) = entry["DeviceIDs"].values()
                resource = entry["ResourceName"].removeprefix("nvidia.com/")
                pod = self._pods.names.get(entry["PodUID"])
                if pod and resource not in BASE_OF_ALIAS:
                    yield (node.name, pod, resource), device

    def _show_processes(self, node):
        for index in range(len(node.cards)):
            use = node.gpus[index].use
            own = (each for each in self.holders(node) if each.slot.index == index and each.uses_cuda)
            holders = {holder.node_pid: holder for holder in own if holder.node_pid}
            for pid in {user.pid for user in use.users} - {0, *holders}:
                use.end(pid)
            for pid, holder in holders.items():
                use.run(pid, holder.mib, slot=int(holder.uuid[8:12], 16) if "MIG" in holder.uuid else -1)

    def _show_mps_clients(self, node):
        clients = (holder.node_pid for holder in self.holders(node) if holder.uses_cuda and holder.has_mps)
        draft = node.root / "mps-clients.new"
        draft.write_text("".join(f"{pid}\n" for pid in clients))
        draft.replace(node.root / "mps-clients")

    def _copy_logs(self, node):
        with suppress(OSError):
            for path in cluster_file(f"{node.name}/disk/var/log/pods").glob("kube-system_*/*/*.log"):
                if path not in self._logs.setdefault(node.name, {}):
                    self._logs[node.name][path] = path.open("rb")
        with log_of(node).open("ab") as copy:
            copy.writelines(log.read() for log in self._logs.get(node.name, {}).values())


def log_of(node):
    return cluster_file(f"{node.name}/nvdp.log")


def environments(program):
    """Of each process of that name, by its PID. Every node's are in the cluster's /proc."""
    found = {}
    for folder in Path("/proc").glob("[0-9]*"):
        with suppress(OSError):
            if (folder / "comm").read_text() == f"{program}\n":
                entries = (folder / "environ").read_text(errors="replace").split("\0")
                found[int(folder.name)] = dict(entry.partition("=")[::2] for entry in entries)
    return found


def _slot(node, device):
    return Slot(node, int(device.partition("::")[0][-2:], 16))


def _holder(pid, env, booked, now):
    node, pod, resource = env["SOAK_NODE"], env["SOAK_POD"], env["SOAK_RESOURCE"]
    return Holder(
        pod=pod,
        slot=_slot(node, env["NVIDIA_VISIBLE_DEVICES"]),
        uuid=env["NVIDIA_VISIBLE_DEVICES"],
        resource=resource,
        device_id=booked.get((node, pod, resource)),
        pid=pid,
        uses_cuda=env["SOAK_USES_CUDA"] == "1",
        has_mps="CUDA_MPS_PIPE_DIRECTORY" in env,
        seen_at=now,
        ends_at=now + int(env["SOAK_SECONDS"]),
        node_pid=_node_pid(pid),
    )


def _node_pid(pid):
    with suppress(OSError):
        return int(re.search(r"NSpid:\s+\d+\s+(\d+)", Path(f"/proc/{pid}/status").read_text())[1])
    return 0
