"""The fence and the published status, on a real scheduler and a kubelet at its default timings."""

import json
import re
from contextlib import contextmanager

from nvdp.kube.published import ANNOTATION
from tests.e2e.rig import (
    Pod,
    allocatable,
    api_server_stopped,
    get,
    healthy_in_kubelet,
    kubectl,
    refused_at_admission,
    stream_of_pods,
)
from tests.support.configs import named, partitioned, shared
from tests.support.gpu_node import A100, RTX4090, T4
from tests.support.waiting import eventually

NODE_NAME = "--node-name=node-1"


def config(ada="ada", replicas=100, aliases=("gpu-small",), layout="none"):
    rules = named(t4="*T4", a100="*A100*", **{ada: "*4090"})["resources"]
    rules["aliases"] = [{"name": name, "of": "t4"} for name in aliases]
    sharing = shared(t4=replicas, a100=100, **{ada: 100})
    return {"resources": rules} | sharing | partitioned(layout, key="*A100*")


def unscheduled():
    return [pod for pod in get("pods")["items"] if "nodeName" not in pod["spec"]]


def conditions():
    entries = get("node/node-1")["status"]["conditions"]
    return {entry["type"]: entry["status"] for entry in entries if entry["type"].startswith("GPU")}


@contextmanager
def fenced_under_a_stream(plugin, limits):
    """The block starts one change. Pods arrive until it has been made, and none of them may fail."""
    refused = refused_at_admission()
    drained = plugin.status()["fence"]["outcomes"].get("drained", 0)
    with stream_of_pods(limits, before=1, after=1.5):
        yield
        eventually(lambda: plugin.status()["fence"]["outcomes"], {"drained": drained + 1})
    assert refused_at_admission() == refused
    assert unscheduled()  # without the fence, these would have been sent
    kubectl("delete", "pods", "--all")


def test_planned_changes_fail_no_pod(node, plugin, default_timings):
    """One change after another, since each test at these timings costs two kubelet restarts."""
    node.plug(T4, T4, RTX4090, A100)
    plugin.start(config(), "--fence", NODE_NAME)
    eventually(allocatable, {"t4": 200, "gpu-small": 200, "ada": 100, "a100": 100})
    t4_counts = set()

    def is_renamed():
        status = get("node/node-1")["status"]
        t4_counts.add(status["allocatable"]["nvidia.com/t4"])
        return "nvidia.com/rtx4090" in status["capacity"]

    edits = {"ada": "rtx4090"}
    with fenced_under_a_stream(plugin, {"ada": 1}):
        plugin.configure(config(**edits))
        eventually(is_renamed)
    assert t4_counts == {"200"}
    eventually(allocatable, {"t4": 200, "gpu-small": 200, "rtx4090": 100, "a100": 100})

    with fenced_under_a_stream(plugin, {"rtx4090": 1}):
        assert plugin.run("cordon", 2, "--reason", "fan rattles").returncode == 0
    for limits, edit in (
        ({"t4": 1, "gpu-small": 1}, {"aliases": ()}),
        ({"a100": 1}, {"layout": 2}),
        ({"t4": 1}, {"replicas": 2}),
    ):
        edits |= edit
        with fenced_under_a_stream(plugin, limits):
            plugin.configure(config(**edits))

    plugin.configure(config(**edits | {"replicas": 100}))
    eventually(lambda: allocatable().get("t4"), 200)
    refused = refused_at_admission()
    with stream_of_pods({"t4": 1}, before=1, after=3):
        plugin.process.terminate()
        assert plugin.process.wait(19) == 0
        plugin.start(None, "--fence", NODE_NAME)
    eventually(unscheduled, [])
    assert refused_at_admission() == refused


def test_fault_shows_in_kubectl_describe_and_can_be_removed_after_an_uninstall(node, plugin):
    node.plug(T4, T4)
    plugin.start({}, "--publish-status", NODE_NAME)
    eventually(conditions, {"GPUsHealthy": "True", "GPUConfigInForce": "True"})
    eventually(allocatable, {"gpu": 2})
    hit = Pod("hit", {"gpu": 1}).running()
    spared = Pod("spared", {"gpu": 1}).running()
    index = int(hit.visible()[-1])

    for times in ("", r"\(x2 over .*\)"):
        node.xid(index, 48)
        event = re.compile(rf"Warning +GpuFault +\S+ *{times} +nvdp +GPU {index}.*XID 48")
        eventually(lambda event=event: bool(event.search(kubectl("describe", "node/node-1"))))
        eventually(lambda event=event: bool(event.search(kubectl("describe", *hit.ref))))
        eventually(lambda: conditions()["GPUsHealthy"], "False")
        assert re.search(rf"GPUsHealthy +False .* GpuFault +GPU {index}", kubectl("describe", "node/node-1"))
        plugin.run("health", "clear", "all")
        eventually(lambda: conditions()["GPUsHealthy"], "True")
    assert "XID" not in kubectl("describe", *spared.ref)

    plugin.process.terminate()
    plugin.process.wait(19)
    assert json.loads(get("node/node-1")["metadata"]["annotations"][ANNOTATION])["stopped"] is True
    removal = [{"type": kind, "$patch": "delete"} for kind in conditions()]
    patch = {"metadata": {"annotations": {ANNOTATION: None}}, "status": {"conditions": removal}}
    kubectl("patch", "node/node-1", "--subresource=status", "-p", json.dumps(patch))
    assert conditions() == {}
    assert ANNOTATION not in get("node/node-1")["metadata"]["annotations"]
    kubectl("wait", "--for=condition=Ready", "node/node-1", "--timeout=0")


def test_stopped_api_server_holds_up_no_fault_edit_or_sigterm(node, plugin):
    node.plug(T4, T4)
    flags = ("--fence", "--fence-timeout=3", "--publish-status", NODE_NAME)
    plugin.start(shared(gpu=3), *flags)
    eventually(conditions, {"GPUsHealthy": "True", "GPUConfigInForce": "True"})
    eventually(allocatable, {"gpu": 6})

    with api_server_stopped():
        node.xid(1, 79)
        eventually(healthy_in_kubelet, {"gpu": 3})
        plugin.configure(shared(gpu=2))
        eventually(healthy_in_kubelet, {"gpu": 2})
        assert plugin.status()["fence"]["outcomes"] == {"timeout": 1}
        plugin.process.terminate()
        assert plugin.process.wait(3 + 4) == 0
        plugin.start(shared(gpu=4), *flags)
        eventually(healthy_in_kubelet, {"gpu": 4})

    eventually(allocatable, {"gpu": 4})
    eventually(lambda: conditions()["GPUsHealthy"], "False")
    eventually(lambda: "XID 79" in kubectl("describe", "node/node-1"))


def test_account_without_rights_is_told_the_values_to_set_and_serves(node, plugin, tmp_path):
    kubeconfig = json.loads(kubectl("config", "view", "--raw", "--flatten", "-o", "json"))
    kubeconfig["users"][0]["user"] = {"token": kubectl("create", "token", "default").strip()}
    path = tmp_path / "kubeconfig"
    path.write_text(json.dumps(kubeconfig))
    node.plug(T4)
    plugin.start(shared(gpu=3), "--fence", "--publish-status", NODE_NAME, KUBECONFIG=str(path))
    eventually(allocatable, {"gpu": 3})
    Pod("admitted", {"gpu": 1}).running().delete()
    plugin.configure(shared(gpu=2))
    eventually(allocatable, {"gpu": 2})

    refusals = re.findall(r"may not (.+); set the chart value (\S+),", plugin.log())
    assert sorted(refusals) == [
        ("get nodes", "fence.enabled=true"),
        ("get nodes", "status.enabled=true"),
        ("list pods", "fence.enabled=true"),
        ("patch nodes/status", "fence.enabled=true"),
    ]
