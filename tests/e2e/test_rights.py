"""What the token of nvdp's pod can and cannot change, on the real API server."""

import json
from functools import partial

import pytest

from tests.e2e.charts import FULL_NAME, helm, installed, kubeconfig_with, rendered, with_config
from tests.e2e.rig import Pod, Refused, get, kubectl, namespace
from tests.support.configs import named
from tests.support.plugin import nvdp
from tests.support.waiting import eventually

# No node has this label, so the DaemonSet starts no pod, and a plain pod holds the token.
NO_PODS = {
    "nodeSelector": {"example.com/none": "true"},
    "controller": {"enabled": False},
    "preflight": {"enabled": False},
}
OFF = {"enabled": False}
OWN_DOMAIN = with_config(named(**{"example.com/{model}": "*"}))


def counts(name):
    return {"status": {"allocatable": {name: "0"}, "capacity": {name: "8"}}}


def condition(kind, **fields):
    return {"status": {"conditions": [{"type": kind, "status": "False", "reason": "Test", **fields}]}}


def annotation(key, value="{}"):
    return {"metadata": {"annotations": {key: value}}}


@pytest.fixture
def plugin():
    """These tests start no plugin."""


@pytest.fixture(scope="module")
def as_nvdp(tmp_path_factory):
    """kubectl, with a token that is bound to a pod on node-1, as the kubelet's tokens are."""
    other = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": "node-2"}}
    kubectl("create", "-f", "-", stdin=json.dumps(other))
    kubectl("annotate", "node/node-1", "example.com/kept=yes")
    with installed(NO_PODS | OWN_DOMAIN):
        pod = Pod("holder", {}, "kube-system", serviceAccountName=FULL_NAME, nodeName="node-1")
        bound = ["--bound-object-kind=Pod", "--bound-object-name=holder"]
        token = kubectl("-n", "kube-system", "create", "token", FULL_NAME, *bound)
        kubeconfig = kubeconfig_with(token, tmp_path_factory.mktemp("rights"))

        def refusal(*arguments, stdin=None):
            try:
                kubectl("--kubeconfig", kubeconfig, *arguments, "--dry-run=server", stdin=stdin)
            except Refused as error:
                return str(error)
            return ""

        eventually(lambda: "only the Node that" in patch_refusal(refusal, counts("nvidia.com/gpu"), "node-2"))
        yield refusal
        pod.delete()
    kubectl("delete", "node/node-2")
    kubectl("annotate", "node/node-1", "example.com/kept-")


def patch_refusal(as_nvdp, patch, node="node-1"):
    """The Node is named in a file, because kubectl would first read one that is named by an argument."""
    named_node = json.dumps({"apiVersion": "v1", "kind": "Node", "metadata": {"name": node}})
    return as_nvdp("patch", "-f", "-", "--subresource=status", "-p", json.dumps(patch), stdin=named_node)


def event_refusal(as_nvdp, kind, name, uid=None, **fields):
    event = {"apiVersion": "v1", "kind": "Event", "metadata": {"name": "nvdp.1"}, "reason": "Test"}
    event["involvedObject"] = {"kind": kind, "name": name, "uid": uid or name}
    if kind == "Pod":
        event["involvedObject"]["namespace"] = "default"
        event["metadata"]["labels"] = {"nvdp.local/about": "pod"}
    event["source"] = {"component": "nvdp", "host": "node-1"}
    return as_nvdp("create", "--validate=false", "-f", "-", stdin=json.dumps(event | fields))


def can(*action, user=f"system:serviceaccount:kube-system:{FULL_NAME}"):
    try:
        return kubectl("auth", "can-i", *action, f"--as={user}").strip() == "yes"
    except Refused:
        return False


@pytest.mark.parametrize(
    "patch",
    [
        counts("nvidia.com/gpu"),
        counts("nvidia.com/rtx4090"),
        counts("example.com/a100"),
        counts("example.com/a100.shared"),
        {"status": {"allocatable": {"nvidia.com/gone": "0"}}},
        condition("GPUsHealthy"),
        condition("GPUConfigInForce") | annotation("nvdp.local/status"),
    ],
    ids=str,
)
def test_token_can_write_its_own_fields_on_its_own_node_alone(as_nvdp, patch):
    assert patch_refusal(as_nvdp, patch) == ""
    assert "only the Node that its pod runs on" in patch_refusal(as_nvdp, patch, "node-2")


@pytest.mark.parametrize(
    ("patch", "words"),
    [
        ({"metadata": {"labels": {"tier": "gold"}}}, "no label"),
        ({"metadata": {"labels": {"kubernetes.io/os": None}}}, "no label"),
        ({"metadata": {"finalizers": ["example.com/hold"]}}, "no label"),
        (annotation("example.com/new"), "no annotation but"),
        (annotation("example.com/kept", None), "no annotation but"),
        (condition("Ready"), "its own conditions"),
        (condition("Other"), "its own conditions"),
        (condition("Ready", **{"$patch": "delete"}), "its own conditions"),
        ({"status": {"nodeInfo": {"bootID": "other"}}}, "only a Node's GPU counts"),
        ({"status": {"allocatable": {"cpu": "1000"}}}, "its own resource names"),
        ({"status": {"capacity": {"cpu": "1000"}}}, "its own resource names"),
        ({"status": {"allocatable": {"memory": None}}}, "its own resource names"),
        (counts("amd.com/gpu"), "resourceNames"),
        (counts("nvidia.com/hostdev"), "its own resource names"),
    ],
    ids=str,
)
def test_token_can_change_nothing_else_on_its_node(as_nvdp, patch, words):
    assert words in patch_refusal(as_nvdp, patch)


def test_token_can_write_events_only_about_its_own_node_and_that_nodes_pods(as_nvdp):
    said = partial(event_refusal, as_nvdp)
    Pod("here", {}, nodeName="node-1")
    Pod("there", {}, nodeName="node-2")
    eventually(lambda: "only about the pods of the node" in said("Pod", "there"))
    assert "only about the pods of the node" in said("Pod", "a", get("pod/there")["metadata"]["uid"])
    assert (said("Node", "node-1"), said("Pod", "here")) == ("", "")
    for refused in (
        said("Node", "node-2"),
        said("Node", "node-1", "node-2"),
        said("Node", "node-1", related={"kind": "Node", "name": "node-2"}),
        said("Node", "node-1", reportingInstance="node-2"),
        said("Pod", "there", metadata={"name": "no-label"}),
        said("Pod", "here", source={"component": "nvdp", "host": "node-2"}),
        said("Pod", "here", source={"component": "kubelet", "host": "node-1"}),
    ):
        assert "only Events of its own" in refused
    kubectl("delete", "pod/here", "pod/there", "--force")


def test_token_has_no_other_rights(as_nvdp):
    assert "cannot patch" in as_nvdp("label", "node/node-1", "tier=gold")
    assert can("list", "pods", "-A")
    assert not any(can(*action.split()) for action in ("list nodes", "get secrets", "delete pods"))
    assert not can("create", "pods", "--subresource=eviction")


def test_viewer_runs_every_cluster_command_as_an_administrator_does_and_writes_nothing(as_nvdp, tmp_path):
    team = namespace("viewers")
    user = f"system:serviceaccount:{team}:default"
    kubectl("create", "clusterrolebinding", "viewer", f"--clusterrole={FULL_NAME}-viewer", f"--user={user}")
    eventually(lambda: can("list", "nodes", user=user))
    kubeconfig = kubeconfig_with(kubectl("-n", team, "create", "token", "default"), tmp_path)
    pod = Pod("pending", {"gpu": 1}, team)
    for command in (
        "status --cluster",
        "plan --cluster",
        f"explain pending -n {team}",
        "usage",
        "quota --check",
    ):
        viewers = nvdp(*command.split(), "-o", "json", KUBECONFIG=str(kubeconfig))
        administrators = nvdp(*command.split(), "-o", "json")
        assert viewers.returncode == 0, viewers.stderr
        assert (viewers.stdout, viewers.stderr) == (administrators.stdout, administrators.stderr)
    assert not any(can(*action.split(), user=user) for action in ("patch nodes", "get secrets"))
    pod.delete()
    kubectl("delete", "clusterrolebinding", "viewer")


def test_each_switch_brings_only_its_own_fields_and_a_retired_name_can_still_be_fenced(as_nvdp):
    try:
        helm("upgrade", NO_PODS | {"fence": OFF})
        eventually(lambda: "needs fence.enabled=true" in patch_refusal(as_nvdp, counts("nvidia.com/gpu")))
        helm("upgrade", NO_PODS | {"status": OFF})
        eventually(lambda: patch_refusal(as_nvdp, counts("example.com/a100")), "")
        assert "needs status.enabled=true" in patch_refusal(as_nvdp, condition("GPUsHealthy"))
        assert "needs status.enabled=true" in patch_refusal(as_nvdp, annotation("nvdp.local/status"))
        assert "cannot create" in event_refusal(as_nvdp, "Node", "node-1")
    finally:
        helm("upgrade", NO_PODS | OWN_DOMAIN)


def test_under_helm_template_a_retired_name_can_be_fenced_only_if_it_is_listed(as_nvdp):
    def replace_policy(values):
        manifests = rendered(NO_PODS | values)
        policy = next(each for each in manifests if each["metadata"]["name"] == f"{FULL_NAME}-own-node")
        kubectl("replace", "-f", "-", stdin=json.dumps(policy))

    retired = counts("example.com/a100")
    try:
        replace_policy({})
        eventually(lambda: "resourceNames" in patch_refusal(as_nvdp, retired))
        replace_policy({"resourceNames": ["example.com/{model}"]})
        eventually(lambda: patch_refusal(as_nvdp, retired), "")
    finally:
        replace_policy(OWN_DOMAIN)
