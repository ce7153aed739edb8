"""Pastes the tutorial into Bash on three nodes, and then the pages for tenants and operators."""

import json

import pytest

from tests.e2e.charts import STOCK_NAMESPACE, stored_pod
from tests.e2e.rig import IMAGE, Pod, get, kubectl
from tests.support.manual import terminal_for
from tests.support.waiting import eventually

_POLICY_API = "admissionregistration.k8s.io/v1beta1"
# For `ordinary_pods` alone.
API_SERVER_FLAGS = f"--feature-gates MutatingAdmissionPolicy=true --runtime-config {_POLICY_API}=true"


@pytest.fixture
def ordinary_pods(fleet):
    """This cluster has no pod network and no registry, and the manual's pods should not have to know."""
    for node in fleet.nodes:
        node.run("ctr", "-n", "k8s.io", "images", "tag", "--force", IMAGE, "docker.io/library/busybox:1")
    rule = {"apiGroups": [""], "apiVersions": ["v1"], "operations": ["CREATE"], "resources": ["pods"]}
    patch = {"expression": '[JSONPatch{op: "add", path: "/spec/hostNetwork", value: true}]'}
    specs = {
        "MutatingAdmissionPolicy": {
            "matchConstraints": {"resourceRules": [rule]},
            "reinvocationPolicy": "Never",
            "mutations": [{"patchType": "JSONPatch", "jsonPatch": patch}],
        },
        "MutatingAdmissionPolicyBinding": {"policyName": "host-network"},
    }
    items = [
        {"apiVersion": _POLICY_API, "kind": kind, "metadata": {"name": "host-network"}, "spec": spec}
        for kind, spec in specs.items()
    ]
    manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": items})
    kubectl("create", "-f", "-", stdin=manifest)
    eventually(lambda: stored_pod({})["spec"].get("hostNetwork"), True)


def status_on(fleet, node):
    pod = fleet.plugin_pods()[node.name]["metadata"]["name"]
    return kubectl("-n", STOCK_NAMESPACE, "exec", pod, "--", "nvdp", "status")


def reasons_of(kind, name):
    selector = f"--field-selector=involvedObject.kind={kind},involvedObject.name={name}"
    return {event["reason"] for event in get("events", "-A", selector)["items"]}


def test_tutorial_and_the_pages_for_tenants_and_operators(fleet, ordinary_pods, stock_release, tmp_path):
    node = fleet.t4
    with (
        terminal_for("docs/tutorial.md", tmp_path / "tutorial") as tutorial,
        terminal_for("docs/tenants.md", tmp_path / "tenant") as tenant,
        terminal_for("docs/operations.md", tmp_path / "operator") as operator,
    ):
        tutorial.follow("Before you start")
        tutorial.paste("IMAGE=localhost/nvdp TAG=test")
        tutorial.follow("1. Install")
        tutorial.follow("2. Hold a team to its models")
        tutorial.follow("3. Ask for a model")
        tutorial.follow("4. See who has what")

        tenant.follow("Which GPUs can I ask for?")
        Pod("rest", {"gpu-t4": 2}).running()
        tenant.follow("Asking for a GPU")
        eventually(lambda: "FailedScheduling" in reasons_of("Pod", "train"))
        tenant.follow("When a pod is Pending")
        kubectl("delete", "pod/train", "pod/rest")
        tutorial.follow("5. Clean up")

        # The operators' page shows who has which card.
        eventually(lambda: get("-n", "team-a", "pods")["items"], [], 60)
        Pod("web", {"gpu-t4": 1}).running()
        Pod("train", {"gpu": 1, "gpu-t4": 1}).running()
        eventually(lambda: "default/train" in status_on(fleet, node))
        operator.follow("Looking at the fleet and at a node")
        operator.follow("Taking a GPU out of service")
        node.xid(1, 48)
        eventually(lambda: "GpuFault" in reasons_of("Node", "node-1"), True, 30)
        eventually(lambda: "GpuFault" in reasons_of("Pod", "train"))
        eventually(lambda: "XID 48" in str(get("node/node-1")["metadata"]["annotations"]), True, 30)
        eventually(node.allocatable, {"gpu": 3, "gpu-t4": 3}, 30)
        operator.follow("Health")
        operator.follow("Resetting a GPU")
        eventually(node.allocatable, {"gpu": 4, "gpu-t4": 4}, 30)
        operator.follow("After an uninstall")
    assert not tutorial.unused | tenant.unused | operator.unused
