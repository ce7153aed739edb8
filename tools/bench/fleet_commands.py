"""This module measures the commands that read a whole cluster, which must stay quick on a large fleet.

A stand-in API server gives nodes and pods of a real one's size. Each node has ten pods, one of them a GPU
job that is pinned to it, and every tenth node has a fault. The new config renames half the GPUs, so every
workload is judged.
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

from nvdp.hardware import catalog
from tests.fleet.fleets import ALIASES, controller, owned, served_node, wanting
from tests.support.api_server import ApiServer, asking, node, pod
from tests.support.configs import named, text_of
from tools.bench.rows import row

# The process's own peak: getrusage would count the benchmark's, from before the exec.
_COMMAND = """
import sys
from nvdp.cli.main import run
run(sys.argv[1:])
print(open("/proc/self/status").read(), file=sys.stderr)
"""
_HOST = "kubernetes.io/hostname"
_POOLS = 20
POD_BULK = {"env": [{"name": f"VARIABLE_{n}", "value": "x" * 60} for n in range(40)]}
NODE_IMAGES = [
    {"names": [f"registry.example/image-{n}@sha256:{'0' * 64}"], "sizeBytes": n} for n in range(50)
]
NODE_FEATURES = {f"feature.node.kubernetes.io/cpu-cpuid.FLAG{n}": "true" for n in range(60)}


def _fleet(size):
    fault = {catalog.load("8xh100").gpus[0].uuid: "XID 79"}
    kinds = [served_node("", ALIASES, "8xa100")] * 5 + [served_node("", ALIASES, "8xh100")] * 4
    kinds.append(served_node("", ALIASES, "8xh100", faults=fault))
    nodes = []
    for number in range(size):
        kind = kinds[number % len(kinds)]
        labels = kind["metadata"]["labels"] | NODE_FEATURES | {"pool": str(number % _POOLS)}
        labels[_HOST] = f"node-{number}"
        metadata = kind["metadata"] | {"name": f"node-{number}", "labels": labels}
        nodes.append({"metadata": metadata, "status": kind["status"] | {"images": NODE_IMAGES}})
    pods = [
        pod(
            f"team-{n % 200}",
            f"node-{n % size}",
            wanting({"gpu": 1} if n < size else {}) | POD_BULK,
            name=f"p{n}",
        )
        for n in range(10 * size)
    ]
    for number, job in enumerate(pods[:size]):
        owned(job, "PyTorchJob", f"job-{number}")["spec"]["nodeSelector"] = {_HOST: f"node-{number}"}
    deployments = [
        controller(
            f"team-{n % 200}", f"d{n}", {"gpu": 1 + n % 3}, 1 + n % 7, nodeSelector={"pool": str(n % _POOLS)}
        )
        for n in range(size // 5)
    ]
    return {"nodes": nodes, "pods": pods, "deployments": deployments}


def _measure(server, *arguments):
    """The command's JSON, its seconds, and its peak resident MiB."""
    env = os.environ | {"KUBECONFIG": str(server.kubeconfig), "no_proxy": "127.0.0.1"}
    began = time.perf_counter()
    done = subprocess.run(
        [sys.executable, "-c", _COMMAND, *arguments, "-o", "json"], env=env, capture_output=True, text=True
    )
    seconds = time.perf_counter() - began
    return json.loads(done.stdout), seconds, int(re.search(r"VmHWM:\s*(\d+)", done.stderr)[1]) / 1024


def fleet(bench):
    times = {}
    for size in (500, 5000):
        with (
            tempfile.TemporaryDirectory() as folder,
            ApiServer(Path(folder, "kubeconfig"), **_fleet(size)) as server,
        ):
            config = Path(folder, "config.yaml")
            config.write_text(text_of(named(h100="*H100*")))
            for command, flags, listed, expected in (
                ("status", [], "exceptions", size // 10),
                ("plan", [f"--config-file={config}"], "handovers", size // 2),
            ):
                runs = [_measure(server, command, "--cluster", *flags) for _ in range(bench.rounds)]
                documents, seconds, mib = zip(*runs, strict=True)
                assert all(len(document[listed]) == expected for document in documents)
                times[command, size] = median(seconds)
                yield row(
                    f"nvdp {command} --cluster, {size:,} nodes (s)", median(seconds), most=10, is_ratio=False
                )
                yield row(f"nvdp {command} --cluster, {size:,} nodes, peak memory (MiB)", median(mib))
    yield row("nvdp plan --cluster, 5,000 nodes against 500 (s)", times["plan", 5000], times["plan", 500], 10)


def _usage(pods):
    objects = {
        "nodes": [node(f"node-{n}", a100=4, t4=16) for n in range(5000)],
        "pods": [pod(f"team-{n % 200}", f"node-{n % 5000}", asking(t4=1) | POD_BULK) for n in range(pods)],
    }
    with tempfile.TemporaryDirectory() as folder, ApiServer(Path(folder, "kubeconfig"), **objects) as server:
        document, seconds, mib = _measure(server, "usage")
    assert document["resources"]["nvidia.com/t4"]["requested"] == pods
    return seconds, mib


def usage(_):
    """Its memory must not grow with a cluster's pods."""
    _, few_pods_mib = _usage(5000)
    seconds, mib = _usage(50_000)
    yield row("nvdp usage, 5,000 nodes and 50,000 pods (s)", seconds)
    yield row("Its peak memory, against 5,000 pods (MiB)", mib, few_pods_mib, 1.1)
