"""The cluster commands on what a real daemon, scheduler and kubelet leave, with the chart's viewer role."""

import json

import pytest

from tests.e2e.charts import FULL_NAME, installed, with_config, with_controller
from tests.e2e.rig import Pod, allocatable, container, get, kubectl
from tests.fleet.fleets import ALIASES, BY_MODEL
from tests.support.configs import text_of
from tests.support.gpu_node import T4
from tests.support.plugin import nvdp
from tests.support.waiting import eventually

LABELS = {"product": "Tesla-T4", "count": 2, "memory": 15360, "replicas": 1}


@pytest.fixture
def as_user(tmp_path):
    """Runs a command as the viewer, or as a tenant who may read the default namespace alone."""

    def run(user, *arguments):
        config = json.loads(kubectl("config", "view", "--flatten", "-o", "json"))
        config["users"][0]["user"]["as"] = user
        (tmp_path / user).write_text(json.dumps(config))
        return nvdp(*arguments, "--kubeconfig", tmp_path / user)

    kubectl("create", "clusterrolebinding", "fleet", f"--clusterrole={FULL_NAME}-viewer", "--user=viewer")
    kubectl("create", "rolebinding", "fleet", f"--clusterrole={FULL_NAME}-viewer", "--user=tenant")
    kubectl("label", "node/node-1", *(f"nvidia.com/gpu.{key}={value}" for key, value in LABELS.items()))
    values = (
        with_controller("aliases", "closedQuotas") | with_config(ALIASES) | {"viewerRole": {"enabled": True}}
    )
    with installed(values):
        yield run
    kubectl("delete", "clusterrolebinding/fleet", "rolebinding/fleet", "deployment/web", "--ignore-not-found")
    kubectl("label", "node/node-1", *(f"nvidia.com/gpu.{key}-" for key in LABELS))
    kubectl("annotate", "node/node-1", "nvdp.local/status-")


def test_viewer_and_tenant_learn_why_pods_wait_and_what_a_config_would_do(node, plugin, as_user, tmp_path):
    def viewed(*arguments):
        result = as_user("viewer", *arguments, "-o", "json")
        assert result.stdout, result.stderr
        return json.loads(result.stdout)

    def reasons(target):
        return [reason["code"] for reason in viewed("explain", target)["reasons"]]

    node.plug(T4, T4)
    plugin.start(ALIASES, "--publish-status", "--node-name=node-1")
    eventually(allocatable, {"gpu": 2, "gpu-t4": 2})
    both = {"gpu": 1, "gpu-t4": 1}
    holder = Pod("holder", both).running()
    node.xid(1 - int(holder.visible()[-1]), 79)
    eventually(allocatable, {"gpu": 1, "gpu-t4": 1})
    Pod("waits", both)
    Pod("forced", both, nodeName="node-1")
    eventually(lambda: reasons("waits"), ["BlockedByFault", "ClusterFull"])
    eventually(lambda: reasons("forced"), ["AdmissionFailed", "BlockedByFault"])
    assert [entry["category"] for entry in viewed("status", "--cluster")["exceptions"]] == ["fault"]
    assert viewed("status", "--cluster", "-l", "nvidia.com/gpu.count notin (2, 3)")["summary"]["nodes"] == 0
    assert as_user("viewer", "usage", "-l", "a in b").returncode == 2
    tenants = as_user("tenant", "explain", "waits").stdout
    assert "Insufficient nvidia.com/gpu" in tenants
    assert "not allowed to list nodes" in tenants

    assert viewed("quota", "--check", "-n", "default")["open"]
    kubectl("apply", "-f", "-", stdin=as_user("viewer", "quota", "-n", "default", "gpu-t4=2").stdout)
    assert as_user("viewer", "quota", "--check").returncode == 0
    template = {
        "metadata": {"labels": {"app": "web"}},
        "spec": {"containers": [container("main", {"gpu-t4": 1})]},
    }
    spec = {"selector": {"matchLabels": {"app": "web"}}, "template": template}
    web = {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": {"name": "web"}, "spec": spec}
    eventually(lambda: "used" in get("quota/gpus")["status"])
    kubectl("create", "-f", "-", stdin=json.dumps(web))
    eventually(lambda: "exceeded quota" in str(get("deployment/web")["status"]))
    assert "QuotaExceeded" in reasons("deployment/web")

    (tmp_path / "new.yaml").write_text(text_of(BY_MODEL))
    preflight = viewed("plan", "--cluster", "--config-file", tmp_path / "new.yaml")
    assert preflight["notSeen"] == []
    assert [entry["pod"] for entry in preflight["handovers"]] == ["holder"]
    assert [entry["name"] for entry in preflight["stranded"]] == ["waits"]

    assert reasons("holder") == ["GpusGranted"]
    node.xid(int(holder.visible()[-1]), 48)
    eventually(lambda: "held by default/holder" in as_user("viewer", "status", "--cluster").stdout, True, 30)
    assert reasons("holder") == ["PodOnFaultyGpu"]
