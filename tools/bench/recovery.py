"""This module measures how soon a workload leaves a faulty GPU, and how soon a remote command is done."""

import random
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from tests.e2e.rig import allocatable, at_default_timings, container, create_workload, kubectl
from tests.support.gpu_node import T4, uuid
from tests.support.plugin import nvdp
from tests.support.waiting import eventually
from tools.bench.gauges import EVERY_SWITCH, controller, serving
from tools.bench.rows import row

_PATIENCE_SECONDS = 60


@contextmanager
def _deployment():
    """Gives a folder in which its pod makes a file with its GPU's name, since a pod's status lags."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["sh", "-c", "trap exit TERM; touch /out/$NVIDIA_VISIBLE_DEVICES; sleep 86400 & wait"]
        mounts = [{"name": "out", "mountPath": "/out"}]
        main = container("main", {"gpu": 1}, command=command, volumeMounts=mounts)
        volumes = [{"name": "out", "hostPath": {"path": folder}}]
        create_workload("Deployment", "train", 1, {}, containers=[main], volumes=volumes)
        yield Path(folder)
        kubectl("delete", "deployment/train", "--cascade=foreground")


def _seconds_until_moved(node, command):
    """None if the pod stays. Its node has one more GPU, which it strands until it has gone."""
    node.plug(T4, T4)
    with serving(node, command, {}, {"gpu": 2}), _deployment() as started:
        eventually(lambda: len(list(started.iterdir())), 1, 30)
        held = int((started / uuid(1)).exists())
        on_spare = started / uuid(1 - held)
        time.sleep(random.uniform(2, 12))  # anywhere in the kubelet's period
        began = time.time()
        node.xid(held, 48)
        while not on_spare.exists():
            if time.time() > began + _PATIENCE_SECONDS:
                return None
            time.sleep(0.1)
        return on_spare.stat().st_mtime - began


def eviction(bench):
    with at_default_timings():
        with controller("--evict-on-fault"):
            times = [_seconds_until_moved(bench.node, EVERY_SWITCH) for _ in range(2 * bench.rounds)]
        peer = bench.peer and _seconds_until_moved(bench.node, bench.peer)
    assert None not in times, "a pod stayed on its faulty GPU"
    yield row("From a fault to the pod on another GPU (s)", median(times), peer, most=10, is_ratio=False)
    yield row(f"The same, worst of {len(times)} (s)", max(times), most=10, is_ratio=False)
    if bench.peer and peer is None:
        yield row(f"The peer's pod was still on the faulty GPU after {_PATIENCE_SECONDS} s", None)


def remote(bench):
    """Each command is timed from its start to its exit. Neither withdraws a device, so none is fenced."""
    node = bench.node.plug(T4, T4)
    times = {"status": [], "health clear all": []}
    with at_default_timings(), serving(node, EVERY_SWITCH, {}, {"gpu": 2}):
        for _ in range(2 * bench.rounds):
            node.xid(0, 48)
            eventually(allocatable, {"gpu": 1})
            for command, seconds in times.items():
                began = time.perf_counter()
                result = nvdp(*command.split(), "--on", "node-1")
                seconds.append(time.perf_counter() - began)
                assert result.returncode == 0, result.stderr
            eventually(allocatable, {"gpu": 2})
    for command, seconds in times.items():
        yield row(
            f"nvdp {command} --on NODE, worst of {len(seconds)} (s)", max(seconds), most=2, is_ratio=False
        )
