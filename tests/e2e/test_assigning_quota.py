"""A quota by model on three nodes, through the real chart, for workloads that say only nvidia.com/gpu."""

import json
from collections import Counter

import pytest

from tests.e2e.rig import Pod, Refused, create_workload, get, kubectl, namespace
from tests.support.gpu_node import A100, T4
from tests.support.plugin import nvdp
from tests.support.waiting import eventually

TEAM = "ml"
T4_NAME, A100_NAME = "nvidia.com/gpu-t4", "nvidia.com/gpu-a100"
DESKTOP_NAMES = ("nvidia.com/gpu-rtx3090", "nvidia.com/gpu-rtx4090")


def create(kind, name, count, **pod_spec):
    create_workload(kind, name, count, {"gpu": 1}, TEAM, **pod_spec)


def apply_quota(*counts):
    """Gives the command's warnings."""
    written = nvdp("quota", "-n", TEAM, *counts)
    kubectl("apply", "-f", "-", stdin=written.stdout)
    hard = get("-n", TEAM, "quota/gpus")["spec"]["hard"]
    eventually(lambda: get("-n", TEAM, "quota/gpus")["status"].get("hard"), hard)
    return written.stderr


def json_of(*arguments):
    return json.loads(nvdp(*arguments, "-o", "json").stdout)


def test_unedited_deployment_and_job_get_the_models_of_the_quota_and_no_more(fleet):
    owners = {
        uuid: card for node in fleet.nodes for uuid, card in zip(node.card_uuids(), node.cards, strict=True)
    }

    def phases(app):
        return [pod["status"]["phase"] for pod in get("-n", TEAM, "pods", "-l", f"app={app}")["items"]]

    def cards(app, count):
        """Those that its containers were really given."""
        eventually(lambda: phases(app), ["Running"] * count, 90)
        pods = kubectl("get", "-n", TEAM, "pods", "-l", f"app={app}", "-o", "name").split()
        shown = ("--", "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES")
        return Counter(owners[kubectl("exec", "-n", TEAM, pod, *shown).strip()] for pod in pods)

    def held():
        shares = json_of("usage")["namespaces"][TEAM]
        return [(shares[name]["held"], shares[name].get("overLimit")) for name in (T4_NAME, A100_NAME)]

    fleet.install({})
    eventually(lambda: [len(offer) for offer in fleet.allocatable().values()], [2, 2, 3], 60)
    namespace(TEAM)
    kubectl("label", "node", fleet.a100.name, "size=large")

    # A count for the base lets the Job past its model's limit, and every report says so.
    assert "use --assign" in apply_quota("gpu-t4=2", "gpu-a100=1", "gpu=3")
    create("Job", "train", 3, nodeSelector={"size": "large"})
    assert cards("train", 3) == {A100: 3}
    assert held() == [(0, None), (3, True)]
    assert json_of("quota", "--check")["open"][0]["names"] == [A100_NAME, *DESKTOP_NAMES, T4_NAME]

    warnings = apply_quota("--assign", "gpu-t4=2", "gpu-a100=2")
    assert "Job train in ml would get 2 of its 3 pods" in warnings
    kubectl("delete", "-n", TEAM, "job/train", "--cascade=foreground")
    eventually(lambda: set(get("-n", TEAM, "quota/gpus")["status"]["used"].values()), {"0"}, 30)
    create("Job", "train", 1, nodeSelector={"size": "large"})
    assert cards("train", 1) == {A100: 1}
    create("Deployment", "web", 6)
    assert cards("web", 3) == {T4: 2, A100: 1}
    create("Job", "late", 1)
    eventually(lambda: "exceeded quota" in kubectl("describe", "-n", TEAM, "job/late"))
    with pytest.raises(Refused, match="nodeName"):
        Pod("pinned", {"gpu-t4": 1}, TEAM, nodeName=fleet.a100.name)
    assert held() == [(2, None), (2, None)]
    assert nvdp("quota", "--check").returncode == 0
    reasons = json_of("explain", "-n", TEAM, "deployment/web")["reasons"]
    assert {reason["code"] for reason in reasons} == {"QuotaExceeded"}

    # No node has a label for its model, and one has two models.
    unchanged = json_of("plan", "--cluster")
    assert (unchanged["resources"]["nvidia.com/gpu"]["capacity"], unchanged["stranded"]) == (10, [])
    without_aliases = json_of("plan", "--cluster", "--default-alias=")
    stranded = {(entry["kind"], entry["name"]) for entry in without_aliases["stranded"]}
    assert stranded >= {("ResourceQuota", "gpus"), ("Deployment", "web"), ("Job", "late")}

    # A Job's pods get one model, though the other has room too.
    kubectl("delete", "-n", TEAM, "deployment/web", "job/late", "--cascade=foreground")
    eventually(lambda: get("-n", TEAM, "quota/gpus")["status"]["used"]["requests.nvidia.com/gpu"], "1", 30)
    create("Job", "sweep", 5)
    assert cards("sweep", 2) == {T4: 2}
    kubectl("delete", "-n", TEAM, "job/sweep", "job/train", "--cascade=foreground")

    # A service outlives the drain of its model's node.
    create("Deployment", "service", 2)
    assert cards("service", 2) == {T4: 2}
    kubectl("drain", fleet.t4.name, "--pod-selector=app=service")
    assert cards("service", 2) == {A100: 2}

    # With both models away it waits for the first, and then takes the one that comes back.
    kubectl("drain", fleet.a100.name, "--pod-selector=app=service")
    eventually(lambda: phases("service"), ["Pending"] * 2, 30)
    waiting = kubectl("get", "-n", TEAM, "pods", "-o", "name").split()[0]
    assert "WaitsForModel" in {
        reason["code"] for reason in json_of("explain", "-n", TEAM, waiting)["reasons"]
    }
    kubectl("uncordon", fleet.a100.name)
    assert cards("service", 2) == {A100: 2}
    assert "GpuModelRetried" in kubectl("get", "-n", TEAM, "events")
