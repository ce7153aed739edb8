"""This module measures what pods see: what an alias adds to their start, and what the fence spares them."""

import json
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path
from statistics import median

from nvdp.kubelet.stubs import podresources_pb2 as api
from tests.e2e.rig import (
    CHECKPOINT,
    Pod,
    allocatable,
    cluster_file,
    container,
    get,
    kubectl,
    pod_resources,
    refused_at_admission,
    restart_kubelet_with,
    stream_of_pods,
)
from tests.support.configs import named, shared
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


def _failed_pods(node):
    """Of the pods in two streams, one across a rename and one across a restart; and how many there were."""
    node.plug(T4, T4)
    refused = refused_at_admission()
    with serving(node, FENCED, shared(gpu=100), {"gpu": 200}) as plugin:
        eventually(allocatable, {"gpu": 200})
        with stream_of_pods({"gpu": 1}, after=10) as across_edit:
            plugin.configure(named(t4="*") | shared(t4=100))
        kubectl("delete", "pods", "--all")
        eventually(allocatable, {"t4": 200})
        with stream_of_pods({"t4": 1}, after=10) as across_restart:
            plugin.process.terminate()
            plugin.process.wait()
            plugin.start()
        eventually(lambda: kubectl("get", "pods", "--field-selector=spec.nodeName=", "-o", "name"), "")
        kubectl("delete", "pods", "--all")
    return refused_at_admission() - refused, len(across_edit) + len(across_restart)


def _holds_devices(kubelet):
    pods = kubelet.List(api.ListPodResourcesRequest()).pod_resources
    return any(listed.devices for pod in pods for listed in pod.containers)


def _hand_over_seconds(node, rounds):
    """From when the kubelet stops listing the holder until the Node has the GPU under its new name."""
    node.plug(T4)
    times = []
    with serving(node, FENCED, named(name0="*"), {"name0": 1}) as plugin, pod_resources() as kubelet:
        for turn in range(rounds):
            holder = Pod(f"holder-{turn}", {f"name{turn}": 1}).running()
            new_name = f"name{turn + 1}"
            plugin.configure(named(**{new_name: "*"}))
            eventually(lambda name=new_name: f"nvidia.com/{name}" in plugin.status()["resources"])
            kubectl("delete", *holder.ref, "--wait=false")
            eventually(lambda: _holds_devices(kubelet), False)
            began = time.perf_counter()
            eventually(allocatable, {new_name: 1})
            times.append(time.perf_counter() - began)
    return median(times)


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
    with _default_timings(), serving(bench.node, command, {}, counts):
        for kind, (limits, most) in kinds.items():
            times = []
            for turn in range(3 * bench.rounds):
                eventually(allocatable, counts)
                times.append(_admission_seconds(f"p{turn}", limits))
            yield row(
                f"A pod that {kind} is admitted on two models (s)", median(times), most=most, is_ratio=False
            )


@contextmanager
def _default_timings():
    quick = cluster_file("kubelet.yaml").read_text()
    default = quick.replace("nodeStatusUpdateFrequency: 1s\n", "")
    assert default != quick
    restart_kubelet_with(default)
    yield
    restart_kubelet_with(quick)


def fence(bench):
    """At the kubelet's default timings, under which it updates the Node only every 10 s."""
    with _default_timings():
        seconds = _hand_over_seconds(bench.node, bench.rounds)
        failed, pods = _failed_pods(bench.node)
    yield row(f"Pods failed by a fenced edit and a restart, of {pods}", failed, most=0, is_ratio=False)
    yield row("A freed GPU reaches the scheduler, fenced (s)", seconds, most=1.5, is_ratio=False)
