"""Eviction, commands from outside, reboots and an uninstall, through the chart and the real image.

It is one test, because a cluster of three nodes takes longer to start than most of its steps.
"""

import json
import os
import shlex
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

from tests.e2e.charts import FULL_NAME, kubeconfig_with
from tests.e2e.rig import Pod, Refused, cluster_file, create_workload, get, kubectl, run
from tests.e2e.three_nodes import PLAIN_OFFER
from tests.support.plugin import NVDP, nvdp
from tests.support.waiting import eventually

# The controller is on the one node that is not rebooted.
VALUES = {
    "defaultAlias": "",
    "recovery": {"evict": True, "deleteRejected": True},
    "controller": {"nodeSelector": {"kubernetes.io/hostname": "node-2"}},
}


def workload(name, *nodes, kind="Deployment"):
    """Its pods take one GPU each, and go to the first of the nodes if they can."""

    def among(*choice):
        return {"matchExpressions": [{"key": "kubernetes.io/hostname", "operator": "In", "values": choice}]}

    names = [node.name for node in nodes]
    affinity = {
        "requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [among(*names)]},
        "preferredDuringSchedulingIgnoredDuringExecution": [{"weight": 100, "preference": among(names[0])}],
    }
    create_workload(kind, name, 1, {"gpu": 1}, affinity={"nodeAffinity": affinity})


def pods_of(app, phase="Running"):
    """The node of each, by the pod's name."""
    pods = get("pods", "-l", f"app={app}", f"--field-selector=status.phase={phase}")["items"]
    live = [pod for pod in pods if "deletionTimestamp" not in pod["metadata"]]
    return {pod["metadata"]["name"]: pod["spec"]["nodeName"] for pod in live}


def nodes_of(app):
    return sorted(pods_of(app).values())


def card_of(name):
    return kubectl("exec", name, "--", "sh", "-c", "echo $NVIDIA_VISIBLE_DEVICES").strip()


def told(name):
    events = get("events", f"--field-selector=involvedObject.name={name}")["items"]
    return {event["reason"] for event in events if event["reason"].startswith("GpuEvict")}


def rejected_on(node):
    return cluster_file(f"{node.name}/kubelet.log").read_text().count("admission denied")


def succeeds(*arguments):
    result = nvdp(*arguments)
    assert result.returncode == 0, result.stderr
    return result.stdout


def traces(node):
    found = get(f"node/{node.name}")
    keys = (*found["metadata"]["annotations"], *(entry["type"] for entry in found["status"]["conditions"]))
    return sorted(key for key in keys if key.startswith(("nvdp", "GPU")))


def pinned(name, limits, node):
    return Pod(name, limits, nodeSelector={"kubernetes.io/hostname": node.name})


def test_workloads_recover_with_no_exec(fleet, tmp_path):
    with ThreadPoolExecutor() as pool:
        # Each part has nodes of its own, so they run side by side.
        kubectl("label", "node", fleet.mixed.name, "nvidia.com/gpu.present-")
        as_a_service = pool.submit(service_saves_the_pods_of_a_reboot, fleet.mixed)
        with_the_switch_off = pool.submit(request_that_nobody_takes_is_withdrawn, fleet.mixed, as_a_service)
        fleet.install(VALUES)
        eventually(lambda: fleet.t4.allocatable() == fleet.a100.allocatable() == {"gpu": 4}, True, 60)
        pods_leave_dead_gpus(fleet.t4, fleet.a100)
        succeeds("health", "clear", "all", "--on", fleet.t4.name)
        workload("batch", fleet.t4, kind="Job")
        eventually(lambda: nodes_of("batch"), [fleet.t4.name], 60)
        after_a_reboot = pool.submit(reboot_leaves_no_dead_pod, fleet.t4)
        one_gpu_is_drained_from_outside(fleet.a100)
        after_a_reboot.result()
        with_the_switch_off.result()
    token_answers_on_its_own_node_and_makes_no_request(fleet, tmp_path)
    cleanup_follows_an_uninstall(fleet)


def pods_leave_dead_gpus(node, spare):
    bare = pinned("bare", {"gpu": 1}, node)
    workload("neighbour", node)
    workload("guarded", node, spare)
    workload("train", node, spare, kind="StatefulSet")
    kubectl("create", "pdb", "guarded", "--selector=app=guarded", "--min-available=1")
    eventually(lambda: nodes_of("neighbour") + nodes_of("guarded") + nodes_of("train"), [node.name] * 3, 60)
    bare.running()
    (neighbour,), (guarded,) = pods_of("neighbour"), pods_of("guarded")
    cards = {name: node.card_uuids().index(card_of(name)) for name in (neighbour, guarded, "train-0", "bare")}
    for name, card in cards.items():
        node.xid(card, 31 if name == neighbour else 48)

    eventually(lambda: nodes_of("train"), [spare.name], 60)
    expected = [{"GpuEvicted"}, {"GpuEvictionBlocked"}, {"GpuEvictionSkipped"}, set()]
    eventually(lambda: list(map(told, ("train-0", guarded, "bare", neighbour))), expected)
    assert list(pods_of("guarded")) == [guarded]
    kubectl("delete", "pdb", "guarded")
    eventually(lambda: nodes_of("guarded"), [spare.name], 60)
    assert (list(pods_of("neighbour")), bare.phase(), rejected_on(node)) == ([neighbour], "Running", 0)


def one_gpu_is_drained_from_outside(node):
    on = ("--on", node.name)
    (guarded,) = pods_of("guarded")
    card = card_of("train-0")
    with ThreadPoolExecutor() as pool:
        assert all("default/train-0" in text for text in pool.map(lambda _: succeeds("status", *on), (1, 2)))
    kubectl("create", "pdb", "train", "--selector=app=train", "--min-available=1")
    kubectl("cordon", "node-1")
    held = nvdp("drain", card, *on, "--reason", "fan rattles", "--timeout=1s")
    assert (held.returncode, "stays cordoned" in held.stderr) == (1, True), held.stderr
    eventually(node.allocatable, {"gpu": 3}, 30)
    assert "budget train" in nvdp("drain", card, *on, "--reason", "fan rattles", "--timeout=1s").stdout
    kubectl("delete", "pdb", "train")
    assert "default/train-0 is evicted" in succeeds("drain", card, *on, "--reason", "fan rattles")
    eventually(lambda: nodes_of("train"), [node.name], 60)
    kubectl("uncordon", "node-1")
    assert (card_of("train-0") != card, list(pods_of("guarded")), rejected_on(node)) == (True, [guarded], 0)
    succeeds("uncordon", card, *on)
    eventually(node.allocatable, {"gpu": 4})
    assert traces(node) == ["GPUConfigInForce", "GPUsHealthy", "nvdp.local/status"]


def reboot_leaves_no_dead_pod(node):
    def old_pods():
        return before & {pod["metadata"]["name"] for pod in get("pods")["items"]}

    before = {"bare", *pods_of("neighbour"), *pods_of("batch")}
    node.reboot()
    eventually(old_pods, {"bare"}, 90)
    assert get("pod/bare")["status"]["reason"] == "UnexpectedAdmissionError"
    eventually(lambda: get("job/batch")["status"].get("failed", 0) > 0)
    eventually(lambda: (nodes_of("neighbour"), pods_of("neighbour", "Failed")), ([node.name], {}), 60)


def service_saves_the_pods_of_a_reboot(node):
    """The node's boot waits for the unit's readiness before it starts the kubelet, as systemd would."""
    folder = cluster_file(node.name)
    (folder / "config.yaml").write_text("version: v1\n")
    settings = node.env | {"NVIDIA_DRIVER_ROOT": str(node.root), "CONFIG_FILE": str(folder / "config.yaml")}
    start = ["env", *map("=".join, settings.items()), sys.executable, "-m", "tests.support.start_unit"]
    with (folder / "rc.local").open("a") as at_boot:
        print(shlex.join(start), ">>", folder / "nvdp.log", "2>&1", file=at_boot)
    node.run("bash", "-c", f"{shlex.join(start)} >>{folder / 'nvdp.log'} 2>&1")
    eventually(node.allocatable, PLAIN_OFFER[node.name], 60)
    pods = [pinned(f"kept-{number}", {"gpu": 1}, node) for number in (0, 1)]
    cards = [pod.running().visible() for pod in pods]
    for boots in (1, 2):
        node.reboot()
        eventually(lambda: [pod.main() for pod in pods], [("running", boots)] * 2, 90)
    assert ([pod.visible() for pod in pods], rejected_on(node)) == (cards, 0)


def request_that_nobody_takes_is_withdrawn(node, service_is_up):
    service_is_up.result()
    cordon = ("cordon", "0", "--reason", "fan", "--on", node.name)
    assert "remoteCommands.enabled=true" in nvdp(*cordon).stderr
    assert traces(node) == []
    with subprocess.Popen([*NVDP, *cordon], process_group=0) as command:
        eventually(lambda: len(traces(node)), 1)
        os.killpg(command.pid, signal.SIGINT)  # as Ctrl-C does
    assert traces(node) == []


def token_answers_on_its_own_node_and_makes_no_request(fleet, folder):
    pod = fleet.plugin_pods()[fleet.t4.name]["metadata"]["name"]
    bound = ("--bound-object-kind=Pod", f"--bound-object-name={pod}")
    token = kubeconfig_with(kubectl("-n", "kube-system", "create", "token", FULL_NAME, *bound), folder)

    def refusal(node, key):
        patch = json.dumps({"metadata": {"annotations": {f"nvdp.local/{key}": "{}"}}})
        flags = ("-f", "-", "--subresource=status", "--dry-run=server", "-p", patch)
        body = {"apiVersion": "v1", "kind": "Node", "metadata": {"name": node.name}}
        try:
            kubectl("--kubeconfig", token, "patch", *flags, stdin=json.dumps(body))
        except Refused as error:
            return str(error)
        return ""

    assert refusal(fleet.t4, "answer-1") == ""
    assert "only the Node that its pod runs on" in refusal(fleet.a100, "answer-1")
    assert "no annotation but" in refusal(fleet.t4, "request-1")


def cleanup_follows_an_uninstall(fleet):
    retired = {field: {"nvidia.com/retired": "0"} for field in ("capacity", "allocatable")}
    kubectl("patch", "node/node-1", "--subresource=status", "-p", json.dumps({"status": retired}))
    assert "nvdp still runs on 2 nodes" in succeeds("cleanup")
    assert len(traces(fleet.t4)) == 3
    run("helm", "uninstall", "gpus", "-n", "kube-system")
    eventually(
        lambda: (fleet.plugin_pods(), fleet.t4.allocatable(), fleet.a100.allocatable()), ({}, {}, {}), 60
    )
    assert "nvidia.com/retired" in succeeds("cleanup")
    assert [traces(node) for node in fleet.nodes] == [[], [], []]
    assert "nvidia.com/retired" not in get("node/node-1")["status"]["capacity"]
