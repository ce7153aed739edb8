"""This module counts one node's requests to the API server, and scales them to a large fleet.

The daemon talks through `kubectl proxy`, whose log has each request, so nvdp's own word is not taken.
"""

import json
import re
import subprocess
import time
from collections import Counter
from contextlib import contextmanager

from tests.e2e.rig import Pod, allocatable, at_default_timings, cluster_file, kubectl
from tests.support.configs import named
from tests.support.gpu_node import T4
from tests.support.waiting import eventually
from tools.bench.gauges import EVERY_SWITCH, serving
from tools.bench.rows import row

_NODES = 5000
_REST_SECONDS = 300  # a round; a watch lasts about this long
_SETTLE_SECONDS = 15
_SPREAD_SECONDS = 60  # over which kubelets bring a ConfigMap's edit to their pods
_PORT = 8001
_REQUEST = re.compile(
    r'"Response" verb="(?P<verb>\w+)" url="[^"]*/(?P<kind>nodes|pods|events)\b(?P<rest>[^"]*)"'
)


def _new_requests(log):
    """Those since the last call, by verb and resource."""
    return Counter(
        f"{'WATCH' if 'watch=' in request['rest'] else request['verb']} {request['kind']}"
        for request in _REQUEST.finditer(log.read())
    )


@contextmanager
def _proxy():
    """Gives the proxy's log, and a kubeconfig that leads to it."""
    config = json.loads(kubectl("config", "view", "-o", "json"))
    config["clusters"][0]["cluster"] = {"server": f"http://127.0.0.1:{_PORT}"}
    config["users"][0]["user"] = {}
    kubeconfig, log = cluster_file("proxy.kubeconfig"), cluster_file("proxy.log")
    kubeconfig.write_text(json.dumps(config))
    command = ["kubectl", "proxy", f"--port={_PORT}", "-v=6"]
    with log.open("w") as output, subprocess.Popen(command, stdout=output, stderr=output) as process:
        try:
            eventually(lambda: "Starting to serve" in log.read_text())
            with log.open() as lines:
                yield lines, str(kubeconfig)
        finally:
            process.terminate()


def _described(requests):
    return ", ".join(f"{count} {kind}" for kind, count in sorted(requests.items()))


def api(bench):
    bench.node.plug(*[T4] * 8)
    with (
        at_default_timings(),
        _proxy() as (log, kubeconfig),
        serving(bench.node, EVERY_SWITCH, {}, {"gpu": 8}, KUBECONFIG=kubeconfig, no_proxy="*") as plugin,
    ):
        time.sleep(_SETTLE_SECONDS)
        start = _new_requests(log)
        holder = Pod("holder", {"gpu": 1}).running()
        time.sleep(_REST_SECONDS * bench.rounds)
        rest = _new_requests(log)
        holder.delete()
        changes = []
        for turn in range(bench.rounds):
            plugin.configure(named(**{f"name{turn}": "*"}))
            eventually(allocatable, {f"name{turn}": 8})
            time.sleep(_SETTLE_SECONDS)
            changes.append(_new_requests(log))
    change = max(changes, key=Counter.total)
    watches = sum(count for kind, count in start.items() if kind.startswith("WATCH"))
    assert watches and rest and change, "the proxy's log has changed its form"
    yield row(f"Watches of {_NODES:,} nodes", watches * _NODES)
    yield row(f"Requests of one node's start: {_described(start)}", start.total())
    seconds = _REST_SECONDS * bench.rounds
    yield row(f"Requests of one node at rest, in {seconds} s: {_described(rest)}", rest.total())
    yield row(f"The same for {_NODES:,} nodes, a second", rest.total() * _NODES / seconds)
    yield row(f"Requests of one node's rename, at most: {_described(change)}", change.total())
    yield row(
        f"The same for {_NODES:,} nodes in a minute, a second", change.total() * _NODES / _SPREAD_SECONDS
    )
