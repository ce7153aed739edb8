"""`make bench` measures nvdp on the real kubelet and the stand-in driver, and a peer too if one is given."""

import compileall
import random
import time

import click

from nvdp.cli.render.tables import table
from tests import PROJECT
from tests.e2e.rig import ClusterNode, Pod, cluster_file, namespace
from tools.bench import (
    admission,
    api_load,
    controller,
    fence,
    fleet_commands,
    footprint,
    growth,
    pods,
    recovery,
    use,
    week,
)
from tools.bench.gauges import Bench

PARTS = {
    "admission": admission.admission,
    "waits": admission.waits,
    "footprint": footprint.footprint,
    "reactions": footprint.reactions,
    "tokens": footprint.tokens,
    "scaling": footprint.scaling,
    "planning": footprint.planning,
    "alias": pods.alias,
    "mixed": pods.mixed,
    "fence": fence.fence,
    "quiet": fence.quiet,
    "eviction": recovery.eviction,
    "remote": recovery.remote,
    "api": api_load.api,
    "sampling": use.sampling,
    "top": use.top,
    "usage": fleet_commands.usage,
    "fleet": fleet_commands.fleet,
    "webhook": controller.webhook,
    "deployment": controller.deployment,
    "growth": growth.growth,
    "week": week.week,
}


@click.command(help=__doc__)
@click.option("--peer", help="another plugin's binary, which reads the stock plugin's variables")
@click.option("--rounds", type=click.IntRange(1), default=3, show_default=True)
@click.option("--only", type=click.Choice(list(PARTS)), multiple=True, help="run this part alone; repeatable")
def main(peer, rounds, only):
    random.seed(1)
    compileall.compile_dir(PROJECT / "nvdp", quiet=1)  # as pip and the image do
    bench = Bench(ClusterNode(cluster_file("driver")), [peer] if peer else None, rounds)
    Pod("bystander", {}, namespace("system")).running()  # a real node always has one: the plugin's own
    rows = []
    try:
        for name in only or PARTS:
            began = time.monotonic()
            rows += PARTS[name](bench)
            click.echo(f"{name} took {time.monotonic() - began:.0f} s", err=True)
    finally:
        click.echo(table("WORK NVDP AGAINST RATIO TARGET VERDICT", rows))


if __name__ == "__main__":
    main()
