"""`make soak`: churn on the real cluster, then a look at what is left."""

import argparse
import os
import sys
import time
from pathlib import Path

from tests.e2e.rig import SOCKETS, ClusterNode, Pod, allocatable, get, namespace
from tests.support import processes
from tests.support.gpu_node import A100, RTX3090, RTX4090, T4
from tests.support.plugin import Plugin
from tests.support.waiting import eventually
from tools.soak.churn import WHOLE, Churn
from tools.soak.observer import Observer

CARDS = (RTX3090, RTX4090, T4, T4, A100, A100)
# gRPC starts threads on demand, and Python's allocator returns memory late.
SLACK = {"MiB": 3, "threads": 3, "descriptors": 2, "sockets": 0}


def at_rest(churn, plugin):
    churn.calm()
    eventually(lambda: get("pods")["items"], [], 120)
    eventually(allocatable, {"gpu": len(CARDS)}, 200)
    time.sleep(30)
    pid = plugin.process.pid
    return {
        "MiB": round(processes.resident_mib(pid), 1),
        "threads": processes.count(pid, "task"),
        "descriptors": processes.count(pid, "fd"),
        "sockets": len(list(SOCKETS.glob("nvdp-*"))),
    }


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seed", type=int, default=1)
    parser.add_argument("--minutes", type=float, default=10)
    given = parser.parse_args()
    folder = Path(os.environ["CLUSTER"])
    node = ClusterNode(folder / "driver").plug(*CARDS)
    Pod("bystander", {}, namespace("system")).running()  # a real node always has one: the plugin's own
    plugin, observer = Plugin(folder / "plugin", node.env).start(WHOLE), Observer(node)
    churn = Churn(node, plugin, observer, given.seed)
    eventually(allocatable, {"gpu": len(CARDS)})
    observer.start()

    # Growth shows only within one process, so the last one is warmed up, measured, and then kept.
    churn.run(given.minutes * 60 * 0.5, kills_nvdp=True)
    churn.run(given.minutes * 60 * 0.1, kills_nvdp=False)
    before = at_rest(churn, plugin)
    churn.run(given.minutes * 60 * 0.4, kills_nvdp=False)
    after = at_rest(churn, plugin)

    findings = sorted(observer.findings)
    findings += [f"{what} grew" for what, slack in SLACK.items() if after[what] > before[what] + slack]
    checks = {
        "the observer died": observer.is_alive(),
        "no container held a GPU": observer.seen,
        "sockets were left behind": after["sockets"] == 1,
        "nvdp logged a traceback": "Traceback" not in plugin.log(),
    }
    findings += [problem for problem, holds in checks.items() if not holds]
    print(f"seed {given.seed}: {dict(churn.done)}")
    print(f"{observer.seen} containers with a GPU, seen in {observer.looks} looks")
    print(f"{plugin.log().count('refused an allocation')} allocations refused")
    print(f"at rest: {before}, and at the end: {after}")
    print("\n".join(findings) or "no findings")
    sys.exit(bool(findings))


if __name__ == "__main__":
    main()
