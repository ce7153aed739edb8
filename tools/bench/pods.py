"""This module measures what an alias adds to a pod's start, on a node with one model and on one with two."""

import json
import tempfile
import time
from pathlib import Path
from statistics import median

from tests.e2e.rig import (
    CHECKPOINT,
    Pod,
    allocatable,
    at_default_timings,
    container,
    get,
    kubectl,
)
from tests.support.gpu_node import A100, T4
from tests.support.waiting import eventually
from tools.bench.gauges import FENCED, NVDP, serving
from tools.bench.rows import row


def _start_ms(name, limits):
    """From the pod's creation until its command has made a file, since a pod's status lags by a second."""
    with tempfile.TemporaryDirectory() as folder:
        command = ["sh", "-c", "touch /out/started; trap exit TERM; sleep 86400 & wait"]
        main = container("main", limits, command=command, volumeMounts=[{"name": "out", "mountPath": "/out"}])
        pod = Pod(name, {}, containers=[main], volumes=[{"name": "out", "hostPath": {"path": folder}}])
        began = time.time()
        started = Path(folder, "started")
        eventually(started.exists)
        elapsed = started.stat().st_mtime - began
        pod.delete()
    return elapsed * 1e3


def alias(bench):
    bench.node.plug(*[T4] * 8)
    with_alias = []
    without = []
    counts = {"gpu": 8, "gpu-t4": 8}
    with serving(bench.node, NVDP, {"resources": {"aliases": ["gpu-{model}"]}}, counts):
        eventually(allocatable, counts)
        for turn in range(2 * bench.rounds + 1):
            with_alias.append(_start_ms(f"aliased-{turn}", {"gpu": 1, "gpu-t4": 1}))
            without.append(_start_ms(f"plain-{turn}", {"gpu": 1}))
    yield row("A pod's start with an alias, against one without (ms)", median(with_alias), median(without))


def _admission_seconds(name, limits):
    """From the binding, which the benchmark makes itself, until the kubelet's checkpoint has the pod."""
    pod = Pod(name, limits, schedulerName="none")
    uid = get(*pod.ref)["metadata"]["uid"]
    target = {"apiVersion": "v1", "kind": "Node", "name": "node-1"}
    binding = {"apiVersion": "v1", "kind": "Binding", "metadata": {"name": name}, "target": target}
    kubectl("create", "-f", "-", stdin=json.dumps(binding))
    began = time.time()
    eventually(lambda: uid in CHECKPOINT.read_text())
    elapsed = time.time() - began
    pod.running().delete()
    return elapsed


def mixed(bench):
    """At the kubelet's default timings, since each of its updates starts a wait again."""
    bench.node.plug(A100, T4)
    counts = {"gpu": 2, "gpu-a100": 1, "gpu-t4": 1}
    kinds = {"names its model": ({"gpu": 1, "gpu-t4": 1}, 0.3), "names none": ({"gpu": 1}, 1.5)}
    command = [*FENCED, "--mixed-aliases", "--alias=gpu-{model}"]
    with at_default_timings(), serving(bench.node, command, {}, counts):
        for kind, (limits, most) in kinds.items():
            times = []
            for turn in range(3 * bench.rounds):
                eventually(allocatable, counts)
                times.append(_admission_seconds(f"p{turn}", limits))
            yield row(
                f"A pod that {kind} is admitted on two models (s)", median(times), most=most, is_ratio=False
            )
