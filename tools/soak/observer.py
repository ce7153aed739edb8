"""Watches the running containers and the hardware. It never asks nvdp."""

import json
import threading
import time
from contextlib import suppress
from itertools import combinations
from pathlib import Path
from typing import NamedTuple

from tests.e2e.rig import CHECKPOINT


class Holder(NamedTuple):
    name: str
    uuid: str  # as the container was told
    resource: str
    device_id: str  # as the kubelet booked it
    due: float

    @property
    def gpu(self):
        return int(self.uuid[-2:], 16)


class Observer(threading.Thread):
    def __init__(self, node):
        super().__init__(daemon=True)
        self._node, self._holders = node, {}
        self.deleted, self.findings = set(), set()
        self.seen = self.looks = 0

    def run(self):
        while True:
            self._look()
            self.looks += 1
            time.sleep(0.1)

    def _look(self):
        # A container counts only if it ran both before and after the hardware was read.
        first = _containers()
        layouts = {gpu: self._node.uuids(gpu) for gpu in range(self._node.state.count)}
        running = {key: env for key, env in _containers().items() if key in first}
        for key in self._holders.keys() - running.keys():
            holder = self._holders.pop(key)
            if holder.name not in self.deleted and time.monotonic() < holder.due - 3:
                self.findings.add(f"ended early: {holder}")
        for key in running.keys() - self._holders.keys():
            self._holders[key] = _holder(running[key])
            self.seen += 1
        for holder in self._holders.values():
            if holder.uuid not in layouts[holder.gpu]:
                self.findings.add(f"repartitioned under {holder}")
        for a, b in combinations(self._holders.values(), 2):
            replicas = a.resource == b.resource and a.device_id != b.device_id and "::" in a.device_id
            if a.uuid == b.uuid and not (replicas and "::" in b.device_id):
                self.findings.add(f"booked twice: {a} and {b}")


def _containers():
    found = {}
    for path in Path("/proc").glob("[0-9]*/environ"):
        with suppress(OSError):
            env = dict(each.partition("=")[::2] for each in path.read_text(errors="replace").split("\0"))
            if "SOAK_UID" in env and "NVIDIA_VISIBLE_DEVICES" in env:
                found[env["SOAK_UID"]] = env
    return found


def _holder(env):
    entries = json.loads(CHECKPOINT.read_bytes())["Data"]["PodDeviceEntries"]
    (entry,) = (each for each in entries if each["PodUID"] == env["SOAK_UID"])
    ((device_id,),) = entry["DeviceIDs"].values()
    due = time.monotonic() + int(env["SOAK_SECONDS"])
    return Holder(env["SOAK_POD"], env["NVIDIA_VISIBLE_DEVICES"], entry["ResourceName"], device_id, due)
