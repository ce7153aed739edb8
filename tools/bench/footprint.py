"""This module measures what the daemon takes up and how fast it reacts, since it runs on every GPU node."""

import json
import time
from collections import defaultdict
from functools import partial
from statistics import median

from nvdp.config.reader import read_text
from nvdp.hardware import catalog
from nvdp.planning.facts import Facts
from nvdp.planning.plan import plan
from tests.e2e.rig import allocatable, get
from tests.support.configs import shared
from tests.support.gpu_node import T4
from tests.support.processes import resident_mib
from tests.support.served import fetch
from tests.support.waiting import eventually
from tools.bench.gauges import (
    EVERY_SWITCH,
    METRICS_ADDRESS,
    NVDP,
    cpu_percent,
    cpu_seconds,
    ms_until_kubelet_has,
    serving,
)
from tools.bench.rows import row

_WITH_METRICS = [*NVDP, f"--metrics-address={METRICS_ADDRESS}"]


def _is_published():
    conditions = get("node/node-1")["status"]["conditions"]
    return any(entry["type"] == "GPUsHealthy" and entry["status"] == "True" for entry in conditions)


def footprint(bench):
    bench.node.plug(*[T4] * 8)
    commands = {"plain": NVDP, "metrics": _WITH_METRICS, "every": EVERY_SWITCH}
    if bench.peer:
        commands["peer"] = bench.peer
    starts = defaultdict(list)
    memories = defaultdict(list)
    for _ in range(2 * bench.rounds + 1):
        for kind, command in commands.items():
            with serving(bench.node, command, {}, {"gpu": 8}) as plugin:
                if kind == "every":
                    time.sleep(1.5)  # the Node may still have the last round's condition
                    eventually(_is_published)
                if kind in ("metrics", "every"):
                    fetch(f"http://{METRICS_ADDRESS}/metrics")
                starts[kind].append(plugin.start_ms)
                memories[kind].append(resident_mib(plugin.process.pid))
    start = {kind: median(times) for kind, times in starts.items()}
    memory = {kind: median(sizes) for kind, sizes in memories.items()}
    yield row("Resident memory (MiB)", memory["plain"], most=80, is_ratio=False)
    yield row("The same, with metrics on and scraped (MiB)", memory["metrics"], most=80, is_ratio=False)
    yield row("The same, with every switch on (MiB)", memory["every"], most=110, is_ratio=False)
    yield row("Start (ms)", start["plain"])
    if bench.peer:
        yield row("Resident memory, against the peer (MiB)", memory["plain"], memory["peer"])
        yield row("The same, with nvdp's metrics on (MiB)", memory["metrics"], memory["peer"])
        yield row("Start, against the peer (ms)", start["plain"], start["peer"])


def reactions(bench):
    node = bench.node.plug(*[T4] * 8)
    edits = []
    faults = []
    with serving(node, _WITH_METRICS, shared(gpu=2), {"gpu": 16}) as plugin:
        time.sleep(3)
        idle = median(cpu_percent(plugin.process.pid, 24) for _ in range(bench.rounds))
        for replicas in range(3, 11):
            edit = partial(plugin.configure, shared(gpu=replicas))
            edits.append(ms_until_kubelet_has({"gpu": 8 * replicas}, edit))
            time.sleep(0.4)
        for gpu in range(8):
            faults.append(ms_until_kubelet_has({"gpu": 10 * (7 - gpu)}, partial(node.xid, gpu, 79)))
            time.sleep(0.7)
    yield row("Idle CPU with 8 GPUs (% of a core)", idle, most=0.3, is_ratio=False)
    yield row("An edit reaches the kubelet, worst of 8 (ms)", max(edits), most=250, is_ratio=False)
    yield row("A fault reaches the kubelet, worst of 8 (ms)", max(faults), most=250, is_ratio=False)


def tokens(bench):
    """The Node is read seldom, since the kubelet needs the cores for its lists and its checkpoint."""
    node = bench.node.plug(*[T4] * 8)
    aliases = [f"alias-{number}" for number in range(64)]

    def await_healthy(count):
        eventually(lambda: time.sleep(0.25) or allocatable(), dict.fromkeys(["gpu", *aliases], count), 120)

    used = []
    with serving(node, NVDP, {"resources": {"aliases": aliases}} | shared(gpu=750), {"gpu": 6000}) as plugin:
        await_healthy(6000)
        for gpu in range(min(bench.rounds, 7)):
            time.sleep(10)
            before = cpu_seconds(plugin.process.pid)
            node.xid(gpu, 48)
            await_healthy(750 * (7 - gpu))
            used.append(cpu_seconds(plugin.process.pid) - before)
    yield row("A fault with 64 aliases of 6,000 replicas (s of CPU)", median(used), most=2, is_ratio=False)


def _many_devices(count, more):
    """A config, and the counts that it gives."""
    replicas = count // 8 + more
    return shared(gpu=replicas), {"gpu": 8 * replicas}


def _many_resources(count, more):
    domains = [{"name": f"d{number}", "channel": number, "replicas": 8 + more} for number in range(count - 1)]
    return {"imex": {"domains": domains}}, {domain["name"]: 8 + more for domain in domains}


def scaling(bench):
    bench.node.plug(*[T4] * 8)
    for what, make, few in (("devices", _many_devices, 800), ("resources", _many_resources, 3)):
        many = 10 * few
        figures = defaultdict(list)
        for count in (few, many) * bench.rounds:
            with serving(bench.node, NVDP, *make(count, 0)) as plugin:
                config, counts = make(count, 1)
                figures["Start", count].append(plugin.start_ms)
                figures["Edit", count].append(ms_until_kubelet_has(counts, partial(plugin.configure, config)))
                figures["Memory", count].append(resident_mib(plugin.process.pid))
        for kind, unit in (("Start", "ms"), ("Edit", "ms"), ("Memory", "MiB")):
            work = f"{kind}, {many:,} {what} against {few} ({unit})"
            yield row(work, median(figures[kind, many]), median(figures[kind, few]), 10)


def _planning_ms(rules, turn):
    """CPU time to read and plan a config. Each turn has other words, so that no cache helps."""
    words = [f"x{rules}t{turn}n{number}" for number in range(rules)]
    config = {
        "version": "v1",
        "flags": {"migStrategy": "mixed"},
        "resources": {
            "gpus": [{"pattern": f"*{word}*", "name": word} for word in words],
            "aliases": [{"name": f"any-{word}", "patterns": [f"*{word}*"]} for word in words[::10]],
        },
        "sharing": {"timeSlicing": {"resources": [{"name": word, "replicas": 2} for word in words]}},
        "partitioning": {"mig": {f"*{word}*": 2 for word in words}},
    }
    text = json.dumps(config)
    node = catalog.load("a100-t4")
    began = time.process_time()
    plan(Facts(read_text(text), node))
    return (time.process_time() - began) * 1e3


def planning(bench):
    few, many = (
        median(_planning_ms(rules, turn) for turn in range(2 * bench.rounds + 1)) for rules in (100, 1000)
    )
    yield row(
        "Reading and planning, for each rule, 1,000 of each kind against 100 (ms)",
        many / 1000,
        few / 100,
        1.5,
    )
