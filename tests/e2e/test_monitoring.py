"""The rules and the dashboard, against what a real Prometheus scrapes from the real daemon."""

import json
import re

from tests import PROJECT
from tests.e2e.charts import kubeconfig_with
from tests.e2e.prometheus import MONITORING, panel_queries, prometheus, query, rule_queries
from tests.e2e.rig import Pod, allocatable, api_server_stopped, kill_kubelet, kubectl, restart_kubelet, run
from tests.support.configs import named
from tests.support.gpu_node import A100, RTX4090, T4
from tests.support.served import fetch
from tests.support.waiting import eventually


def config(ada):
    resources = named(t4="*T4", **{ada: "*4090"})["resources"]
    resources["aliases"] = [
        {"name": "small", "of": "t4"},
        {"name": "large", "of": "t4", "patterns": ["*A100*"]},
    ]
    return {"resources": resources}


def test_every_rule_and_panel_finds_what_a_real_prometheus_scrapes(node, plugin, tmp_path):
    # What needs processes on the GPUs or a controller is for test_use.py and the rules' own tests.
    elsewhere = re.compile("container_gpu|_cards|throttled|utilization|controller")
    queries = panel_queries() | rule_queries()
    unseen = {name: text for name, text in queries.items() if not elsewhere.search(text)}
    # These two read kube-state-metrics, which the cluster lacks. The rules' own tests cover them.
    del unseen["NvdpCrashLooping"], unseen["NvdpMissing"]
    unregistered = unseen.pop("NvdpResourceUnregistered")
    down = unseen.pop("NvdpDown")

    def never_found():
        for name, expression in list(unseen.items()):
            if query(f"last_over_time(({expression})[5m:1s])"):
                del unseen[name]
        return sorted(unseen)

    node.plug(T4, RTX4090, A100, A100, T4, T4, T4)
    node.gpus[4].lost = node.gpus[2].mig_needs_reset = 1
    without_rights = kubeconfig_with(kubectl("create", "token", "default"), tmp_path)
    flags = ["--metrics-address=127.0.0.1:9835", "--fence", "--node-name=node-1"]
    plugin.start(config("ada"), *flags, KUBECONFIG=str(without_rights))
    eventually(allocatable, {"t4": 3, "small": 3, "ada": 1, "gpu": 2})
    with prometheus(tmp_path):
        Pod("a", {"ada": 1}).running()
        Pod("b", {"t4": 1, "small": 1}).running()
        eventually(lambda: bool(query("nvdp_fences_total")))
        node.xid(0, 79)
        node.gpus[0].remap_failed = 1
        with api_server_stopped():  # so that the fence stays closed for a scrape
            assert plugin.run("cordon", 5, "--reason=noisy").returncode == 0
            eventually(lambda: bool(query("nvdp_fence_closed == 1")))
        trouble = {"flags": {"migStrategy": "mixed"}, "partitioning": {"mig": {"*A100*": 7}}}
        plugin.configure(config("renamed") | trouble)
        eventually(lambda: allocatable().get("mig-1g.5gb"), 7, 40)
        plugin.configure("oops: [")
        eventually(never_found, [], 40)
        run("promtool", "check", "metrics", stdin=fetch("http://127.0.0.1:9835/metrics")[1])

        eventually(lambda: query(unregistered) | query(down), {})
        kill_kubelet()
        try:
            eventually(lambda: bool(query(unregistered)))
        finally:
            restart_kubelet()
        plugin.kill()
        eventually(lambda: bool(query(down)))


def test_query_in_the_docs_is_valid(tmp_path):
    (expression,) = re.findall(r"(?m)^    sum by .*", (PROJECT / "docs/metrics.md").read_text())
    (tmp_path / "rule").write_text(
        json.dumps({"groups": [{"name": "a", "rules": [{"record": "a", "expr": expression}]}]})
    )
    assert "SUCCESS" in run("promtool", "check", "rules", tmp_path / "rule")


def test_rules_pass_their_own_tests():
    assert "SUCCESS" in run("promtool", "test", "rules", MONITORING / "rules_test.yaml")
