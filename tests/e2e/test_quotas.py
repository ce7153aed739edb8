"""Quotas and usage, against a real API server and a real Prometheus."""

import json

import pytest

from tests.e2e.charts import installed, kubeconfig_with, stored_pod, with_controller
from tests.e2e.prometheus import prometheus, query
from tests.e2e.rig import (
    Pod,
    Refused,
    allocatable,
    get,
    kubectl,
    namespace,
)
from tests.support.configs import named
from tests.support.gpu_node import A100, RTX4090, T4, uuid
from tests.support.plugin import nvdp
from tests.support.waiting import eventually

MODELS = named(a100="*A100*", t4="*T4")


@pytest.fixture
def default_models():
    with installed(with_controller("defaultModel", "denyDeviceVariables")):
        eventually(lambda: "nvidia.com/gpu" in str(stored_pod({"gpu": 1})["spec"]["tolerations"]))
        yield


def test_generated_quota_holds_and_every_source_gives_the_same_numbers(
    node, plugin, default_models, tmp_path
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


def test_usage_explains_missing_rights_and_works_within_one_namespace(tmp_path):
    team = namespace("team-c")
    kubectl("-n", team, "create", "role", "reader", "--verb=list", "--resource=pods,resourcequotas")
    kubectl(
        "-n", team, "create", "rolebinding", "reader", "--role=reader", f"--serviceaccount={team}:default"
    )
    kubectl("-n", team, "create", "quota", "gpus", "--hard=requests.nvidia.com/t4=1000")
    kubeconfig_with(kubectl("-n", team, "create", "token", "default"), tmp_path)

    refused = nvdp("usage", "--kubeconfig", tmp_path / "kubeconfig")
    assert refused.returncode == 1
    assert "not allowed to list nodes" in refused.stderr
    own = nvdp("usage", "-n", team, KUBECONFIG=f"{tmp_path}/absent:{tmp_path}/kubeconfig")
    assert own.stdout.splitlines()[1].split() == [team, "nvidia.com/t4", "1000", "0", "1000"]
