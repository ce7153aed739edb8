"""`make soak` runs rounds of churn on a real cluster of three nodes, and then looks at what is left.

Rounds alternate. One has planned changes only, so that no failed pod has an excuse. The next has crashes,
faults and outages too. After each the nodes are left in peace until their published status must be true.
"""

import json
import signal
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import click

from tests.e2e.three_nodes import GpuFleet
from tests.support import processes
from tests.support.plugin import nvdp
from tests.support.waiting import eventually
from tools.soak.churn import ENDING_THE_DAEMON, PLANNED, UNPLANNED, FleetChurn, NodeChurn
from tools.soak.judge import MOST_SECONDS_ON_DEAD_GPU, Judge, Slot
from tools.soak.observer import Observer, log_of
from tools.soak.pod_watch import PodWatch
from tools.soak.published import mismatches_once_quiet
from tools.soak.release import BASE_OF_ALIAS, PARTIAL_ALIASES, TEAM_LIMITS, Release, offer_at_rest
from tools.soak.timeline import KILLED_NVDP, REBOOT, Timeline, clock, failed_pods
from tools.soak.top import disagreements
from tools.soak.workload import Workload

ROUND_SECONDS = 60
REST_SECONDS = 15


class Footprint(NamedTuple):
    mib: float
    threads: int
    descriptors: int
    sockets: int


def allowed_growth(node):
    """Each name's server starts threads on demand, and connections stay open.

    A daemon's memory rises by about 4 MiB over its first 200 changes, and it may be first measured after
    only a few.
    """
    return Footprint(mib=5, threads=2 * len(offer_at_rest(node)), descriptors=4, sockets=0)


def side_by_side(function, churns):
    with ThreadPoolExecutor(len(churns)) as pool:
        return list(pool.map(function, churns))


class Soak:
    def __init__(self, seed, settings):
        self.seed = seed
        self.findings = []
        self.commands = Counter()  # by whether they succeeded
        self.top_rows = 0
        self.fleet = GpuFleet()
        self.timeline = Timeline()
        self.judge = Judge()
        self.pods = PodWatch()
        self.pods.start()
        self.observer = Observer(self.fleet, self.pods, self.timeline, self.judge)
        self.observer.start()
        self.release = Release(self.fleet, seed, settings)
        self.churns = [NodeChurn(node, self) for node in self.fleet.nodes]
        self._fleet_churn = FleetChurn(self)
        self._expect("not every GPU was offered", self.fleet.allocatable, self._offer_at_rest(), 60)
        self.release.apply_quota(TEAM_LIMITS)
        self.workload = Workload(self.pods, self.judge, seed)

    def _offer_at_rest(self):
        return {node.name: offer_at_rest(node) for node in self.fleet.nodes}

    def _expect(self, problem, read, expected, seconds):
        try:
            eventually(read, expected, seconds)
        except AssertionError as error:
            self.findings.append(f"{problem} at {clock(time.time())}: {error}")

    def run_rounds(self, seconds, *, restarts_nvdp):
        pairs = max(round(seconds / (2 * ROUND_SECONDS)), 1)
        for weights in (PLANNED, PLANNED | UNPLANNED) * pairs:
            spared = {} if restarts_nvdp else dict.fromkeys(ENDING_THE_DAEMON, 0)
            self._run_round(weights | spared, seconds / (2 * pairs))

    def _run_round(self, weights, seconds):
        with self.workload.arriving():
            side_by_side(lambda churn: churn.run(weights, seconds), [*self.churns, self._fleet_churn])
        self.timeline.outlast_excuses()
        self._check_status(lambda churn: churn.truth())
        # No GPU is mended until the judge has seen its pods go, or stay too long.
        deadline = time.monotonic() + MOST_SECONDS_ON_DEAD_GPU + 1
        while self.judge.stranded_since and time.monotonic() < deadline:
            time.sleep(1)
        self._expect("rejected pods stayed", self._rejected_pods, [], 60)
        self._expect("nvdp top disagreed with the driver", self._top_disagreements, [], 40)
        print(
            clock(time.time()),
            "a round has ended. Findings so far:",
            *self._findings(),
            sep="\n  ",
            flush=True,
        )

    def _check_status(self, truth_of):
        for found in side_by_side(
            lambda churn: mismatches_once_quiet(churn.node, truth_of(churn)), self.churns
        ):
            self.findings += found

    def _rejected_pods(self):
        pods = (self.pods.seen[name] for name in self.pods.present.copy())
        return [pod.name for pod in pods if pod.is_rejected and pod.owner]

    def _top_disagreements(self):
        top = json.loads(nvdp("top", "--cluster", "-o", "json").stdout)
        sick = {Slot(churn.node.name, index) for churn in self.churns for index in churn.truth().sick}
        holders = [holder for node in self.fleet.nodes for holder in self.observer.holders(node)]
        if not (found := disagreements(top, holders, sick)):
            self.top_rows += len(top["containers"])
        return found

    def footprints_at_rest(self):
        self.workload.delete_all()
        side_by_side(NodeChurn.calm, self.churns)
        self._expect("pods did not end", lambda: list(self.pods.present), [], 120)
        self._expect("not every GPU came back", self.fleet.allocatable, self._offer_at_rest(), 200)
        time.sleep(REST_SECONDS)
        self._check_status(lambda churn: churn.truth()._replace(recovering=frozenset()))
        return [_footprint(churn.node, churn.daemon_pid()) for churn in self.churns]

    def _failed_pods(self):
        """Each with its excuse, or with None."""
        for node in self.fleet.nodes:
            for pod in failed_pods(node.name):
                excuses = self.timeline.excuses_at(node.name, pod.at)
                if "fits this pod" in pod.why:  # see the limits in docs/two-models.md
                    excuses.append("NoCardFits")
                if excuses or not self.workload.was_deleted(pod.name, by=pod.at):
                    yield pod, next(iter(excuses), None)

    def _findings(self):
        yield from self.findings
        yield from self.judge.findings.copy().values()
        for pod, excuse in self._failed_pods():
            if not excuse:
                yield f"a planned change failed {pod}, after {self.timeline.actions_before(pod.node, pod.at)}"
        for began, ended, why in self.workload.refused_unchanged:
            if not any(map(self.timeline.may_lack_controller, (began, ended))):
                yield f"a pod was refused at {clock(began)}, though the controller was up: {why}"
        for end in self.pods.plugin_ends.copy().values():
            # The time is rounded down to a second.
            was_killed = {KILLED_NVDP, REBOOT} & set(self.timeline.excuses_at(end.node, end.at + 1))
            # A pod that is deleted while Python still starts has served nothing, and ends by the signal.
            is_clean = end.was_asked and end.status in (0, 128 + signal.SIGTERM)
            if not (is_clean or was_killed):
                yield f"nvdp ended on {end.node} at {clock(end.at)} with status {end.status}"
        for node in self.fleet.nodes:
            if b"Traceback" in log_of(node).read_bytes():
                yield f"nvdp logged a traceback on {node.name}"
        if not (self.observer.is_alive() and self.pods.is_alive()):
            yield "the observer died"

    def report(self, before, after):
        """Prints what happened, and returns the findings."""
        findings = list(self._findings())
        for node, first, last in zip(self.fleet.nodes, before, after, strict=True):
            print(f"{node.name} at rest: {first}; at the end: {last}")
            for field, start, end, allowed in zip(
                Footprint._fields, first, last, allowed_growth(node), strict=True
            ):
                if end > start + allowed:
                    findings.append(f"{field} grew from {start} to {end} on {node.name}")
            if last.sockets != len(offer_at_rest(node)):
                findings.append(f"sockets were left behind on {node.name}")
        steered = sum(bool(self.pods.seen[name].names & PARTIAL_ALIASES) for name in self.judge.pods_that_ran)
        if not steered:
            findings.append("no container ran under a partial alias")
        if not self.top_rows:
            findings.append("nvdp top was never compared")

        with_alias = sum(bool(pod.names & BASE_OF_ALIAS.keys()) for pod in self.pods.seen.values())
        excused = Counter(excuse for _, excuse in self._failed_pods() if excuse)
        print(f"actions: {dict(sorted(self.timeline.action_counts().items()))}")
        print(f"remote commands: {self.commands[True]} succeeded, {self.commands[False]} failed")
        print(f"pods made: {len(self.pods.seen)}, {with_alias} of them with an alias")
        print(f"pods that the quota refused: {self.workload.refused_by_quota}")
        print(f"pods refused while the controller was away: {len(self.workload.refused_unchanged)}")
        print(f"pods that the controller deleted: {dict(self.judge.deleted) or 'none'}")
        print(f"rows of nvdp top that were compared: {self.top_rows}")
        print(f"pods scheduled: {len(self.pods.scheduled)}")
        print(f"containers that ran on a GPU: {self.judge.containers_seen}, {steered} under a partial alias")
        print(f"pods evicted, by nvdp or by a drain: {len(self.judge.evicted)}")
        print(f"pods failed by trouble or a known limit: {dict(excused) or 'none'}")
        print(f"devices that a kubelet booked again under one name: {len(self.judge.rebooked)}")
        return findings


def _footprint(node, pid):
    return Footprint(
        mib=round(processes.resident_mib(pid), 1),
        threads=processes.count(pid, "task"),
        descriptors=processes.count(pid, "fd"),
        sockets=len(list(node.sockets.glob("nvdp-*"))),
    )


@click.command(help=__doc__)
@click.option(
    "--seed", default=1, help="Fixes the configs and each node's order of actions, not their timing."
)
@click.option(
    "--minutes", default=10.0, type=click.FloatRange(0, min_open=True), help="Of churn, without rests."
)
@click.option("--set", "settings", multiple=True, help="A chart value, such as recovery.evict=false.")
def main(seed, minutes, settings):
    soak = Soak(seed, settings)
    soak.workload.deploy()
    # Growth shows only within one process, so the last ones are warmed up, measured, and then kept.
    soak.run_rounds(minutes * 60 * 0.55, restarts_nvdp=True)
    soak.run_rounds(minutes * 60 * 0.15, restarts_nvdp=False)
    before = soak.footprints_at_rest()
    soak.workload.deploy()
    soak.run_rounds(minutes * 60 * 0.3, restarts_nvdp=False)
    findings = soak.report(before, soak.footprints_at_rest())
    print("\n".join(findings) or f"seed {seed}: no findings")
    sys.exit(bool(findings))


if __name__ == "__main__":
    main()
