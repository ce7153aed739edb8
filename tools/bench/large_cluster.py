"""This module measures `nvdp usage` on a stand-in API server, as it must not grow with a cluster's pods."""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from tests.support.api_server import ApiServer, asking, node, pod
from tools.bench.rows import row

# The process's own peak: getrusage would count the benchmark's, from before the exec.
_USAGE = """
import sys
from nvdp.cli.main import run
run(["usage", "-o", "json"])
print(open("/proc/self/status").read(), file=sys.stderr)
"""
_BULK = {"env": [{"name": f"VARIABLE_{n}", "value": "x" * 60} for n in range(40)]}  # pods of about 4 KB


def measure(nodes, pods):
    """Seconds, and peak resident MiB."""
    objects = {
        "nodes": [node(f"node-{n}", a100=4, t4=16) for n in range(nodes)],
        "pods": [pod(f"team-{n % 200}", f"node-{n % nodes}", asking(t4=1) | _BULK) for n in range(pods)],
    }
    with tempfile.TemporaryDirectory() as folder, ApiServer(Path(folder, "kubeconfig"), **objects) as server:
        env = os.environ | {"KUBECONFIG": str(server.kubeconfig), "no_proxy": "127.0.0.1"}
        began = time.perf_counter()
        done = subprocess.run([sys.executable, "-c", _USAGE], env=env, capture_output=True, text=True)
        seconds = time.perf_counter() - began
    assert json.loads(done.stdout)["resources"]["nvidia.com/t4"]["requested"] == pods
    return seconds, int(re.search(r"VmHWM:\s*(\d+)", done.stderr)[1]) / 1024


def usage(_):
    _, few_pods_mib = measure(5000, 5000)
    seconds, mib = measure(5000, 50_000)
    yield row("nvdp usage, 5,000 nodes and 50,000 pods (s)", seconds)
    yield row("Its peak memory, against 5,000 pods (MiB)", mib, few_pods_mib, 1.1)
