"""`make soak` runs rounds of churn on the real cluster, and then looks at what is left.

Rounds alternate. One has planned changes only, so that no failed pod has an excuse. The next has crashes,
faults and outages too. After each the node is left in peace until its published status must be true.
"""

import sys
import time
from collections import Counter
from typing import NamedTuple

import click

from tests.e2e.rig import (
    SOCKETS,
    ClusterNode,
    Pod,
    allocatable,
    cluster_file,
    get,
    namespace,
    restart_kubelet_with,
)
from tests.support import processes
from tests.support.gpu_node import A100, RTX3090, RTX4090, T4
from tests.support.plugin import Plugin
from tests.support.waiting import eventually
from tools.soak.churn import PLANNED, UNPLANNED, Churn
from tools.soak.observer import Observer
from tools.soak.published import mismatches_once_quiet
from tools.soak.timeline import Timeline, failed_pods
from tools.soak.workload import Workload

CARDS = (RTX3090, RTX4090, T4, T4, A100, A100)
ALL_OFFERED = {"gpu": len(CARDS), "gpu-any": len(CARDS)}
ROUND_SECONDS = 45
REST_SECONDS = 15


class Footprint(NamedTuple):
    mib: float
    threads: int
    descriptors: int
    sockets: int


# gRPC starts threads on demand, Python's allocator returns memory late, and idle connections stay open.
ALLOWED_GROWTH = Footprint(mib=3, threads=3, descriptors=4, sockets=0)


class Soak:
    def __init__(self, seed, flags):
        config = cluster_file("kubelet.yaml").read_text()
        restart_kubelet_with(config.replace("nodeStatusUpdateFrequency: 1s\n", ""))
        node = ClusterNode(cluster_file("driver")).plug(*CARDS)
        Pod("bystander", {}, namespace("system")).running()  # a real node always has one: the plugin's own
        self.plugin = Plugin(cluster_file("plugin"), node.env)
        self.timeline = Timeline()
        self.observer = Observer(node)
        self.workload = Workload(self.observer, seed)
        self.churn = Churn(node, self.plugin, flags, self.workload, self.observer, self.timeline, seed)
        self.findings = []
        self.churn.start_nvdp()
        eventually(allocatable, ALL_OFFERED, 60)
        self.observer.start()

    def run_rounds(self, seconds, *, restarts_nvdp):
        pairs = max(round(seconds / (2 * ROUND_SECONDS)), 1)
        for weights in (PLANNED, PLANNED | UNPLANNED) * pairs:
            if not restarts_nvdp:
                weights = weights | {Churn.restart_nvdp: 0, Churn.kill_nvdp: 0}
            with self.workload.arriving():
                self.churn.run(weights, seconds / (2 * pairs))
            self.findings += mismatches_once_quiet(self.churn.truth())
            self.timeline.outlast_excuses()

    def footprint_at_rest(self):
        self.workload.delete_all()
        self.churn.calm()
        eventually(lambda: get("pods")["items"], [], 120)
        try:
            eventually(allocatable, ALL_OFFERED, 200)
        except AssertionError as error:
            self.findings.append(f"not every GPU came back: {error}; {self.plugin.run('status').stdout}")
        time.sleep(REST_SECONDS)
        self.findings += mismatches_once_quiet(self.churn.truth()._replace(recovering=frozenset()))
        pid = self.plugin.process.pid
        return Footprint(
            mib=round(processes.resident_mib(pid), 1),
            threads=processes.count(pid, "task"),
            descriptors=processes.count(pid, "fd"),
            sockets=len(list(SOCKETS.glob("nvdp-*"))),
        )

    def report(self, before, after):
        """Prints what happened, and returns the findings."""
        findings = self.findings + self.churn.findings + sorted(self.observer.findings)
        excused = Counter()
        for pod in failed_pods():
            if cause := self.timeline.excuse_at(pod.at):
                excused[cause] += 1
            elif not self.workload.was_deleted(pod.name, by=pod.at):
                findings.append(
                    f"a planned change failed {pod}, after {self.timeline.actions_before(pod.at)}"
                )
        for field, first, last, allowed in zip(Footprint._fields, before, after, ALLOWED_GROWTH, strict=True):
            if last > first + allowed:
                findings.append(f"{field} grew from {first} to {last}")
        checks = {
            "the observer died": self.observer.is_alive(),
            "no container held a GPU": self.observer.containers_seen,
            "sockets were left behind": after.sockets == len(ALL_OFFERED),
            "nvdp logged a traceback": "Traceback" not in self.plugin.log(),
        }
        findings += [problem for problem, holds in checks.items() if not holds]

        print(f"actions: {dict(sorted(self.timeline.action_counts().items()))}")
        print(f"pods made: {self.workload.pods_made}, {self.workload.pods_with_alias} of them with an alias")
        print(f"pods scheduled: {len(self.workload.pods_scheduled)}")
        print(f"containers that ran on a GPU: {self.observer.containers_seen}")
        print(f"pods failed by trouble, by cause: {dict(excused) or 'none'}")
        print(f"devices that the kubelet booked again under one name: {len(self.observer.rebooked)}")
        print(f"at rest: {before}; at the end: {after}")
        return findings


@click.command(help=__doc__)
@click.option("--seed", default=1, help="Fixes the order of actions, but not their timing.")
@click.option(
    "--minutes", default=10.0, type=click.FloatRange(0, min_open=True), help="Of churn, without rests."
)
@click.option("--fence/--no-fence", default=True, help="Without it, the soak should find failed pods.")
def main(seed, minutes, fence):
    flags = ["--node-name=node-1", "--publish-status", *(["--fence"] if fence else [])]
    soak = Soak(seed, flags)
    # Growth shows only within one process, so the last one is warmed up, measured, and then kept.
    soak.run_rounds(minutes * 60 * 0.55, restarts_nvdp=True)
    soak.run_rounds(minutes * 60 * 0.15, restarts_nvdp=False)
    before = soak.footprint_at_rest()
    soak.run_rounds(minutes * 60 * 0.3, restarts_nvdp=False)
    findings = soak.report(before, soak.footprint_at_rest())
    print("\n".join(findings) or f"seed {seed}: no findings")
    sys.exit(bool(findings))


if __name__ == "__main__":
    main()
