"""This module measures what sampling costs a node with many holders, and `nvdp top` on a large fleet."""

import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

import msgspec

from nvdp.fleet.top.node_use import VERSION, ContainerUse, DeviceUse, NodeUse
from nvdp.kubelet import checkpoint
from tests.e2e.rig import CHECKPOINT, Pod, container, kubectl
from tests.fleet.fleets import ALIASES, served_node
from tests.support.api_server import ApiServer
from tests.support.configs import shared
from tests.support.gpu_node import T4, uuid
from tests.support.plugin import nvdp
from tests.support.processes import resident_mib
from tests.support.served import fetch
from tests.support.waiting import eventually
from tools.bench.admission import client_of_plugin, device_ids_of, request_for
from tools.bench.gauges import EVERY_SWITCH, METRICS_ADDRESS, cpu_percent, serving
from tools.bench.rows import row

_REPLICAS = 16
_CONTAINERS_PER_POD = 10
_ADMISSION_SECONDS = 13  # two samples fall into it


def _start_holders(node, count):
    """Each is a real container, with a process on its GPU. Every other one works."""
    containers = [container(f"c{number}", {"gpu": 1}) for number in range(_CONTAINERS_PER_POD)]
    pods = [Pod(f"holder-{n}", {}, containers=containers) for n in range(count // _CONTAINERS_PER_POD)]
    for pod in pods:
        eventually(
            lambda pod=pod: sum(s["ready"] for s in pod.status().get("containerStatuses", ())), 10, 300
        )
    tasks = subprocess.check_output(["ctr", "-n", "k8s.io", "tasks", "list"], text=True).splitlines()[1:]
    pids = dict(task.split()[:2] for task in tasks)
    gpus = {(claim.pod_uid, claim.container): int(claim.device_id.split("::")[0][-1]) for claim in _claims()}
    for pod in pods:
        uid = kubectl("get", *pod.ref, "-o", "jsonpath={.metadata.uid}")
        for number, status in enumerate(pod.status()["containerStatuses"]):
            pid = int(pids[status["containerID"].split("//")[1]])
            node.gpus[gpus[uid, status["name"]]].use.run(pid, 500, number % 2 * 5)


def _claims():
    return [claim for claim in checkpoint.read(CHECKPOINT).claims if claim.resource == "nvidia.com/gpu"]


def _measured_holders():
    return fetch(f"http://{METRICS_ADDRESS}/metrics")[1].count("nvdp_container_gpu_memory_used_bytes{")


def _admissions():
    """Their median in empty calls, which takes out the machine's drift, and the longest in ms."""
    free = sorted(set(device_ids_of(8, _REPLICAS)) - {claim.device_id for claim in _claims()})
    admissions, empty_calls = [], []
    with client_of_plugin() as client:
        deadline = time.monotonic() + _ADMISSION_SECONDS
        while time.monotonic() < deadline:
            empty_calls.append(client.empty_call_ms())
            admissions.append(client.admission_ms(request_for(free, 1, 0), 1))
    return median(admissions) / median(empty_calls), max(admissions)


def sampling(bench, holders=100):
    node = bench.node.plug(*[T4] * 8)
    config, counts = shared(gpu=_REPLICAS), {"gpu": 8 * _REPLICAS}
    with serving(node, EVERY_SWITCH, config, counts):
        _start_holders(node, holders)
    figures = defaultdict(list)
    for is_on in (False, True) * bench.rounds:
        with serving(
            node, [*EVERY_SWITCH, *([] if is_on else ["--sample-seconds=0"])], config, counts
        ) as plugin:
            time.sleep(7)
            eventually(_measured_holders, holders if is_on else 0, 30)
            figures["cpu", is_on].append(cpu_percent(plugin.process.pid, 24))
            figures["memory", is_on].append(resident_mib(plugin.process.pid))
            usual, longest = _admissions()
            figures["admission", is_on].append(usual)
            figures["longest", is_on].append(longest)
    kubectl("delete", "pods", "--all")
    on, off = ({kind: median(figures[kind, is_on]) for kind, _ in figures} for is_on in (True, False))
    case = f"8 GPUs and {holders} holders"
    yield row(
        f"Admission with sampling against without, {case} (empty calls)",
        on["admission"],
        off["admission"],
        1.05,
    )
    yield row("The same, the longest (ms)", on["longest"], off["longest"])
    yield row(
        f"Idle CPU with sampling against without, {case} (% of a core)",
        on["cpu"],
        off["cpu"],
        1,
        is_ratio=False,
    )
    yield row(
        f"Memory that sampling adds, {case} (MiB)", on["memory"] - off["memory"], most=10, is_ratio=False
    )


def _page(number):
    figures = {"memory_used_bytes": 30 << 30, "utilization_ratio": 0.9}
    devices = {uuid(n): DeviceUse(uuid(n), str(n), "a100", **figures) for n in range(8)}
    containers = (
        ContainerUse(
            f"team-{number % 200}", f"job-{number}-{n}", "main", uuid(n), 1, idle_seconds=0, **figures
        )
        for n in range(8)
    )
    return msgspec.json.encode(NodeUse(VERSION, devices=devices, containers=tuple(containers)))


def _top_seconds(server, holders):
    began = time.perf_counter()
    done = nvdp("top", "--cluster", KUBECONFIG=str(server.kubeconfig), no_proxy="127.0.0.1")
    assert done.stdout.count(" job-") == holders, done.stderr
    return time.perf_counter() - began


def top(bench, size=1000):
    """A stand-in API server answers for every daemon at once, so no network's delay is in the figure."""
    kind = served_node("", ALIASES, "8xa100")
    nodes = [kind | {"metadata": kind["metadata"] | {"name": f"node-{n}"}} for n in range(size)]
    labels = {"app.kubernetes.io/name": "nvidia-device-plugin"}
    daemon = {"name": "nvdp", "ports": [{"name": "metrics", "containerPort": 9835}]}
    pods = [
        {
            "metadata": {"namespace": "gpu", "name": f"nvdp-{n}", "labels": labels},
            "spec": {"nodeName": f"node-{n}", "containers": [daemon]},
        }
        for n in range(size)
    ]
    with (
        tempfile.TemporaryDirectory() as folder,
        ApiServer(Path(folder, "kubeconfig"), nodes=nodes, pods=pods) as server,
    ):
        server.pages = {f"gpu/nvdp-{n}:9835": _page(n) for n in range(size)}
        seconds = median(_top_seconds(server, 8 * size) for _ in range(bench.rounds))
    yield row(f"nvdp top --cluster, {size:,} nodes of 8 holders (s)", seconds, most=10, is_ratio=False)
