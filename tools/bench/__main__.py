"""`make bench`: nvdp on the real kubelet and the stand-in driver, in turn with a peer if one is given."""

import argparse
import compileall
import os
import subprocess
import sys
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

from nvdp.reporting.tables import table

from tests import PROJECT
from tests.e2e.rig import ClusterNode, Pod
from tests.support.configs import shared
from tests.support.gpu_node import T4, uuid
from tests.support.processes import resident_mib
from tests.support.served import fetch
from tools.bench import large_cluster
from tools.bench.gauges import admission_ms, cpu_percent, ms_until_kubelet_has, serving

NVDP = [Path(sys.executable).with_name("nvdp")]
METRICS = {"METRICS_ADDRESS": "127.0.0.1:9835"}
BARE_IMPORT = (
    "import grpc, google.protobuf.descriptor_pool, pynvml, watchdog.observers, yaml, prometheus_client, os;"
    "os._exit(0)"
)
# GPUs, replicas of each, the request, and the ratio to the stock plugin that nvdp aims for.
ADMISSIONS = {
    "4 of 8 whole GPUs": (8, 1, 4, 1.0),
    "4 of 16 whole GPUs": (16, 1, 4, 0.002),
    "8 of 800 replicas": (8, 100, 8, 0.5),
    "100 of 8,000 replicas": (8, 1000, 100, 0.02),
}


def row(name, own, other=None, most=None, *, is_ratio=True):
    ratio = other and own / other
    judged = ratio if is_ratio else own
    verdict = None if None in (most, judged) else "met" if judged <= most else "MISSED"
    figures = (each and f"{each:.{3 if each < 1000 else 5}g}" for each in (own, other, ratio))
    return name, *figures, most and f"{'ratio ' if is_ratio else ''}<= {most}", verdict


def replicated(replicas):
    return shared(gpu=replicas) if replicas > 1 else {}


def against_the_peer(node, commands, rounds):
    for name, (gpus, replicas, size, most) in ADMISSIONS.items():
        ids = [uuid(gpu) + (f"::{n}" if replicas > 1 else "") for n in range(replicas) for gpu in range(gpus)]
        node.plug(*[T4] * gpus)
        times = [[] for _ in commands]
        for _ in range(rounds):
            for command, taken in zip(commands, times, strict=True):
                with serving(node, command, replicated(replicas), {"gpu": len(ids)}):
                    taken.append(admission_ms(ids, size))
        yield row(f"Admission, {name} (ms)", *map(median, times), most=most)


def footprint(node, commands, rounds):
    node.plug(*[T4] * 8)
    figures = defaultdict(list)
    for _ in range(3 * rounds):
        began = time.perf_counter()
        subprocess.run([sys.executable, "-c", BARE_IMPORT], check=True)
        figures["import"].append((time.perf_counter() - began) * 1e3)
        for who, command, env in (*((n, c, {}) for n, c in enumerate(commands)), ("metrics", NVDP, METRICS)):
            with serving(node, command, {}, {"gpu": 8}, **env) as plugin:
                figures["start", who].append(plugin.start_ms)
                if env:
                    fetch(f"http://{env['METRICS_ADDRESS']}/metrics")
                figures["memory", who].append(resident_mib(plugin.process.pid))
    usual = {key: median(values) for key, values in figures.items()}
    for who, how in ((0, ""), ("metrics", " with metrics")):
        yield row(f"Resident memory{how} (MiB)", usual["memory", who], usual.get(("memory", 1)), 3.0)
        yield row(f"Start{how}, against a bare import (ms)", usual["start", who], usual["import"], 1.5)
    yield row("Start (ms)", usual["start", 0], usual.get(("start", 1)))


def reactions(node, *_):
    node.plug(*[T4] * 8)
    with serving(node, NVDP, shared(gpu=2), {"gpu": 16}, **METRICS) as plugin:
        time.sleep(3)
        yield row("Idle CPU (% of a core)", cpu_percent(plugin.process.pid, 30), most=0.5, is_ratio=False)
        edits, faults = [], []
        for n in range(3, 11):
            edits.append(ms_until_kubelet_has({"gpu": 8 * n}, partial(plugin.configure, shared(gpu=n))))
            time.sleep(0.4)
        for gpu in range(8):
            faults.append(ms_until_kubelet_has({"gpu": 10 * (7 - gpu)}, partial(node.xid, gpu, 79)))
            time.sleep(0.7)
    yield row("Edit to kubelet, worst of 8 (ms)", max(edits), most=250, is_ratio=False)
    yield row("Fault to kubelet, worst of 8 (ms)", max(faults), most=250, is_ratio=False)


def _devices(count, more):
    replicas = count // 8 + more
    return shared(gpu=replicas), {"gpu": 8 * replicas}


def _resources(count, more):
    domains = [{"name": f"d{n}", "channel": n, "replicas": 8 + more} for n in range(count - 1)]
    return {"imex": {"domains": domains}}, {each["name"]: 8 + more for each in domains}


def scaling(node, _, rounds):
    node.plug(*[T4] * 8)
    for what, make, few in (("devices", _devices, 800), ("resources", _resources, 3)):
        figures = defaultdict(list)
        for count in (few, 10 * few) * rounds:
            with serving(node, NVDP, *make(count, 0)) as plugin:
                config, counts = make(count, 1)
                figures["Start", count].append(plugin.start_ms)
                figures["Edit", count].append(ms_until_kubelet_has(counts, partial(plugin.configure, config)))
                figures["Memory", count].append(resident_mib(plugin.process.pid))
        for kind, unit in (("Start", "ms"), ("Edit", "ms"), ("Memory", "MiB")):
            name = f"{kind}, {10 * few:,} {what} against {few} ({unit})"
            yield row(name, median(figures[kind, 10 * few]), median(figures[kind, few]), 10)


def usage(*_):
    (_, small_mib), (seconds, mib) = (large_cluster.measure(5000, pods) for pods in (5000, 50_000))
    yield row("nvdp usage, 5,000 nodes and 50,000 pods (s)", seconds)
    yield row("Its peak memory, against 5,000 pods (MiB)", mib, small_mib, 1.1)


PARTS = {part.__name__: part for part in (against_the_peer, footprint, reactions, scaling, usage)}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", help="another plugin's binary, which reads the stock plugin's variables")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=PARTS, action="append")
    given = parser.parse_args()
    compileall.compile_dir(PROJECT / "nvdp", quiet=1)  # as pip and the image do
    node = ClusterNode(Path(os.environ["CLUSTER"], "driver"))
    Pod("bystander", {}).running()  # a real node always has one: the plugin's own
    commands, rows = [NVDP, *([[given.peer]] if given.peer else [])], []
    for name in given.only or PARTS:
        print(f"measuring: {name}", file=sys.stderr)
        rows += PARTS[name](node, commands, given.rounds)
    print(table("WORK NVDP AGAINST RATIO TARGET VERDICT", rows))


if __name__ == "__main__":
    main()
