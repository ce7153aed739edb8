"""The observer judges who is on which GPU from the running containers and the hardware, never from nvdp.

It also plays the containers' CUDA programs, by listing their processes in the stand-in driver.
"""

import json
import threading
import time
from contextlib import suppress
from itertools import combinations
from math import inf
from pathlib import Path
from typing import NamedTuple

from tests.e2e.rig import CHECKPOINT
from tests.support.gpu_node import uuid


class Holder(NamedTuple):
    pod: str
    pid: int
    uuid: str  # as the container was told
    resource: str
    device_id: str | None  # as the kubelet booked it; None if its checkpoint does not say
    uses_cuda: bool
    seen_at: float
    ends_at: float

    @property
    def gpu(self):
        return int(self.uuid[-2:], 16)


class Container(NamedTuple):
    pid: int
    env: dict[str, str]


class Observer(threading.Thread):
    def __init__(self, node):
        super().__init__(daemon=True)
        self._node = node
        self._holders = {}  # by pod UID
        self.deleted = set()
        self.forgotten = set()  # pods whose booking the kubelet has dropped, by force or with its checkpoint
        self.kubelet_killed_at = -inf
        self.rebooked = set()
        self.findings = set()
        self.containers_seen = 0

    def holders(self):
        return list(self._holders.values())

    def run(self):
        while True:
            self._observe()
            time.sleep(0.1)

    def _observe(self):
        # A container counts only if it ran both before and after the hardware was read.
        earlier = _containers()
        layouts = {gpu: self._node.uuids(gpu) for gpu in range(self._node.state.count)}
        running = {uid: container for uid, container in _containers().items() if uid in earlier}
        for uid in self._holders.keys() - running.keys():
            holder = self._holders.pop(uid)
            # The runtime gives up a container if the kubelet is killed while it starts.
            was_cut_off = abs(holder.seen_at - self.kubelet_killed_at) < 1
            is_excused = was_cut_off or holder.pod in self.deleted | self.forgotten
            if not is_excused and time.monotonic() < holder.ends_at - 3:
                self.findings.add(f"ended early: {holder}")
        for uid in running.keys() - self._holders.keys():
            self._holders[uid] = _holder(running[uid])
            self.containers_seen += 1
        self._show_processes()
        for holder in self._holders.values():
            if holder.uuid not in layouts[holder.gpu]:
                self.findings.add(f"repartitioned under {holder}")
        for first, second in combinations(self._holders.values(), 2):
            if first.uuid == second.uuid and not _are_replicas(first, second):
                self._judge_overlap(first, second)

    def _judge_overlap(self, first, second):
        # A kubelet that has forgotten a booking gives out the same device again, with any plugin.
        if first.resource == second.resource and self.forgotten & {first.pod, second.pod}:
            self.rebooked.add((first.pod, second.pod))
        else:
            self.findings.add(f"booked twice: {first} and {second}")

    def _show_processes(self):
        pids = {holder.uuid: holder.pid for holder in reversed(self._holders.values()) if holder.uses_cuda}
        for index in range(self._node.state.count):
            gpu = self._node.gpus[index]
            own = {name: pid for name, pid in pids.items() if name[12:] == uuid(index)[12:]}
            gpu.pid = min(own.values(), default=gpu.pid)
            gpu.busy = uuid(index) in own
            for slot, instance in enumerate(gpu.instances):
                instance.busy = any(name.startswith(f"MIG-{gpu.generation:04x}{slot:04x}") for name in own)


def _are_replicas(first, second):
    ids = [holder.device_id for holder in (first, second) if holder.device_id]
    are_distinct_replicas = len(set(ids)) == len(ids) and all("::" in device_id for device_id in ids)
    return first.resource == second.resource and are_distinct_replicas


def _containers():
    containers = {}
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            variables = (entry.partition("=") for entry in path.read_text(errors="replace").split("\0"))
            env = {name: value for name, _, value in variables}
            if "SOAK_UID" in env and "NVIDIA_VISIBLE_DEVICES" in env:
                containers[env["SOAK_UID"]] = Container(int(path.parent.name), env)
    return containers


def _holder(container):
    env = container.env
    resource = f"nvidia.com/{env['SOAK_RESOURCE']}"
    return Holder(
        pod=env["SOAK_POD"],
        pid=container.pid,
        uuid=env["NVIDIA_VISIBLE_DEVICES"],
        resource=resource,
        device_id=_booked_device(env["SOAK_UID"], resource),
        uses_cuda=env["SOAK_USES_CUDA"] == "1",
        seen_at=time.monotonic(),
        ends_at=time.monotonic() + int(env["SOAK_SECONDS"]),
    )


def _booked_device(pod_uid, resource):
    with suppress(OSError, ValueError):
        for entry in json.loads(CHECKPOINT.read_bytes())["Data"]["PodDeviceEntries"] or ():
            if entry["PodUID"] == pod_uid and entry["ResourceName"] == resource:
                ((device_id,),) = entry["DeviceIDs"].values()
                return device_id
    return None
