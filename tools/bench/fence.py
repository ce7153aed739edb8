"""This module measures how long the fence takes, and what it spares pods."""

import random
import sys
import time
from datetime import datetime
from functools import partial
from statistics import median

from nvdp.kubelet.stubs import podresources_pb2 as api
from tests.e2e.rig import (
    Pod,
    allocatable,
    at_default_timings,
    get,
    kubectl,
    pod_resources,
    refused_at_admission,
    stream_of_pods,
)
from tests.support.configs import named, shared
from tests.support.gpu_node import T4
from tests.support.waiting import eventually
from tools.bench.gauges import EVERY_SWITCH, FENCED, ms_until_kubelet_has, serving
from tools.bench.rows import row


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


def fence(bench):
    """At the kubelet's default timings, under which it updates the Node only every 10 s."""
    with at_default_timings():
        seconds = _hand_over_seconds(bench.node, bench.rounds)
        failed, pods = _failed_pods(bench.node)
    yield row(f"Pods failed by a fenced edit and a restart, of {pods}", failed, most=0, is_ratio=False)
    yield row("A freed GPU reaches the scheduler, fenced (s)", seconds, most=1.5, is_ratio=False)


def _heartbeat_age():
    (ready,) = (entry for entry in get("node/node-1")["status"]["conditions"] if entry["type"] == "Ready")
    return time.time() - datetime.fromisoformat(ready["lastHeartbeatTime"]).timestamp()


def quiet(bench):
    """The older the kubelet's last write, the less exactly the fence knows when its next update is due."""
    bench.node.plug(T4)
    times = []
    with at_default_timings(), serving(bench.node, EVERY_SWITCH, named(name0="*"), {"name0": 1}) as plugin:
        for turn in range(1, 6 * bench.rounds + 1):
            while (age := _heartbeat_age()) < 60:
                time.sleep(60 - age)
            time.sleep(random.uniform(0, 10))
            age = _heartbeat_age()
            rename = partial(plugin.configure, named(**{f"name{turn}": "*"}))
            times.append(ms_until_kubelet_has({f"name{turn}": 1}, rename) / 1e3)
            print(f"{times[-1]:.1f} s with a heartbeat of {age:.0f} s ago", file=sys.stderr)
        assert plugin.status()["fence"]["outcomes"] == {"drained": len(times)}
    yield row("A fenced change on a quiet node (s)", median(times), most=2, is_ratio=False)
    yield row(f"The same, worst of {len(times)} (s)", max(times), most=4, is_ratio=False)
