"""Quotas, usage and the monitoring files, against a real API server and a real Prometheus."""

import json
import re
import subprocess
import urllib.parse
from contextlib import contextmanager, suppress

import pytest
import yaml

from tests import PROJECT
from tests.e2e.charts import installed, only_policies, stored_pod
from tests.e2e.rig import (
    Pod,
    Refused,
    allocatable,
    get,
    kill_kubelet,
    kubectl,
    namespace,
    restart_kubelet,
    run,
)
from tests.support.configs import named
from tests.support.gpu_node import A100, RTX4090, T4, uuid
from tests.support.plugin import nvdp
from tests.support.served import fetch
from tests.support.waiting import eventually

MONITORING = PROJECT / "deployments/monitoring"
MODELS = named(a100="*A100*", t4="*T4")


@pytest.fixture
def default_model_policy():
    with installed(only_policies("defaultModel", "denyDeviceVariables")):
        eventually(lambda: "nvidia.com/gpu" in str(stored_pod({"gpu": 1})["spec"]["tolerations"]))
        yield


@contextmanager
def prometheus(folder):
    job = {
        "job_name": "nvdp",
        "static_configs": [{"targets": ["127.0.0.1:9835"], "labels": {"node": "node-1"}}],
    }
    config = {"global": {"scrape_interval": "1s", "evaluation_interval": "1s"}, "scrape_configs": [job]}
    (folder / "prometheus.yaml").write_text(
        json.dumps(config | {"rule_files": [str(MONITORING / "rules.yaml")]})
    )
    flags = [f"--config.file={folder}/prometheus.yaml", f"--storage.tsdb.path={folder}/tsdb"]
    with subprocess.Popen(
        ["prometheus", *flags, "--web.listen-address=127.0.0.1:9090", "--log.level=error"]
    ) as server:
        try:
            yield
        finally:
            server.kill()


def query(expression):
    with suppress(OSError):
        status, text = fetch(f"http://127.0.0.1:9090/api/v1/query?query={urllib.parse.quote(expression)}")
        result = json.loads(text)["data"]["result"] if status == 200 else []
        return {series["metric"].get("resource"): float(series["value"][1]) for series in result}
    return {}


def test_generated_quota_holds_and_every_source_gives_the_same_numbers(
    node, plugin, default_model_policy, tmp_path
):
    node.plug(A100, A100, *[T4] * 6, RTX4090)
    plugin.start(MODELS, "--metrics-address=127.0.0.1:9835")
    eventually(allocatable, {"a100": 2, "t4": 6, "gpu": 1})
    team = namespace("team-a")
    kubectl("label", "namespace", team, "nvidia.com/default-gpu=t4")
    kubectl("apply", "-f", "-", stdin=nvdp("quota", "--namespace", team, "a100=1", "t4=5").stdout)
    eventually(lambda: "used" in get("-n", team, "quota/gpus")["status"])

    assert Pod("big", {"a100": 1}, team).running().visible() in (uuid(0), uuid(1))
    assert set(Pod("unchanged", {"gpu": 2}, team).running().visible().split(",")) < set(
        map(uuid, range(2, 8))
    )
    for limits in ({"a100": 1}, {"gpu": 4}):
        with pytest.raises(Refused, match="exceeded quota"):
            Pod("more", limits, team)
    kubectl("label", "namespace", team, "nvidia.com/default-gpu-")
    with pytest.raises(Refused, match=r"exceeded quota.*nvidia\.com/gpu=0"):
        Pod("other-name", {"gpu": 1}, team)

    expected = {"nvidia.com/a100": 1, "nvidia.com/t4": 2}
    usage = json.loads(nvdp("usage", "-o", "json").stdout)
    assert {name: row["used"] for name, row in usage["namespaces"][team].items() if row["used"]} == expected
    assert usage["resources"]["nvidia.com/t4"] == {
        "nodes": 1,
        "capacity": 6,
        "healthy": 6,
        "requested": 2,
        "free": 4,
        "pending": 0,
    }
    used = get("-n", team, "quota/gpus")["status"]["used"]
    assert {name.removeprefix("requests."): int(n) for name, n in used.items() if n != "0"} == expected
    with prometheus(tmp_path):
        eventually(
            lambda: query(f'resource_namespace:nvdp_allocated:sum{{namespace="{team}"}}'), expected, 40
        )
        eventually(lambda: query("resource:nvdp_free:sum").get("nvidia.com/t4"), 4)


def test_every_rule_and_panel_finds_what_a_real_prometheus_scrapes(node, plugin, tmp_path):
    node.plug(T4, RTX4090, A100, A100, T4)
    node.gpus[4].lost = node.gpus[2].mig_needs_reset = 1
    plugin.start(named(t4="*T4", ada="*4090"), "--metrics-address=127.0.0.1:9835")
    eventually(allocatable, {"t4": 1, "ada": 1, "gpu": 2})
    Pod("a", {"ada": 1}).running()
    node.xid(0, 79)
    trouble = {"flags": {"migStrategy": "mixed"}, "partitioning": {"mig": {"*A100*": 7}}}
    plugin.configure(named(t4="*T4", renamed="*4090") | trouble)
    eventually(allocatable, {"mig-1g.5gb": 7})
    plugin.configure("oops: [")

    panels = json.loads((MONITORING / "dashboard.json").read_text())["panels"]
    expressions = [target["expr"] for panel in panels for target in panel["targets"]]
    groups = yaml.safe_load((MONITORING / "rules.yaml").read_text())["groups"]
    (unregistered,) = (r["expr"] for g in groups for r in g["rules"] if "Unregistered" in r.get("alert", ""))
    expressions += [
        rule["expr"] for group in groups for rule in group["rules"] if rule["expr"] != unregistered
    ]
    expressions = [
        expression.replace("$resource", ".*").replace("$namespace", ".*") for expression in expressions
    ]
    with prometheus(tmp_path):
        eventually(lambda: [expression for expression in expressions if not query(expression)], [], 40)
        run("promtool", "check", "metrics", stdin=fetch("http://127.0.0.1:9835/metrics")[1])
        assert not query(unregistered)
        kill_kubelet()
        try:
            eventually(lambda: bool(query(unregistered)))
        finally:
            restart_kubelet()


def test_query_in_the_docs_is_valid(tmp_path):
    (expression,) = re.findall(r"(?m)^    max by .*\n.*", (PROJECT / "docs/metrics.md").read_text())
    (tmp_path / "rule").write_text(
        json.dumps({"groups": [{"name": "a", "rules": [{"record": "a", "expr": expression}]}]})
    )
    assert "SUCCESS" in run("promtool", "check", "rules", tmp_path / "rule")


def test_rules_pass_their_own_tests():
    assert "SUCCESS" in run("promtool", "test", "rules", MONITORING / "rules_test.yaml")


def test_usage_explains_missing_rights_and_works_within_one_namespace(tmp_path):
    team = namespace("team-c")
    kubectl("-n", team, "create", "role", "reader", "--verb=list", "--resource=pods,resourcequotas")
    kubectl(
        "-n", team, "create", "rolebinding", "reader", "--role=reader", f"--serviceaccount={team}:default"
    )
    kubectl("-n", team, "create", "quota", "gpus", "--hard=requests.nvidia.com/t4=1000")
    config = json.loads(kubectl("config", "view", "--flatten", "-o", "json"))
    config["users"][0]["user"] = {"token": kubectl("-n", team, "create", "token", "default").strip()}
    (tmp_path / "kubeconfig").write_text(json.dumps(config))

    refused = nvdp("usage", "--kubeconfig", tmp_path / "kubeconfig")
    assert refused.returncode == 1
    assert "not allowed to list nodes" in refused.stderr
    own = nvdp("usage", "-n", team, KUBECONFIG=f"{tmp_path}/absent:{tmp_path}/kubeconfig")
    assert own.stdout.splitlines()[1].split() == [team, "nvidia.com/t4", "1000", "0", "1000"]
