"""Aliases on a node with a 3090 and a 4090. On three nodes, it has the real chart and its rights."""

import json

from tests.e2e.charts import with_config
from tests.e2e.rig import Pod, allocatable, container, get, kubectl, parked_pod, refused_at_admission
from tests.e2e.three_nodes import FLEET_VALUES
from tests.support.configs import shared
from tests.support.gpu_node import RTX3090, RTX4090
from tests.support.waiting import eventually

SWITCH = {"mixedAliases": {"enabled": True}}
ALIASES = ("gpu-rtx3090", "gpu-rtx4090")
PAIR = {"gpu": 2, "gpu-rtx3090": 1, "gpu-rtx4090": 1}


def cards_booked(node):
    """The index of each pod's card, by the kubelet's own record."""
    checkpoint = json.loads(node.run("cat", "/var/lib/kubelet/device-plugins/kubelet_internal_checkpoint"))
    names = {pod["metadata"]["uid"]: pod["metadata"]["name"] for pod in get("pods")["items"]}
    return {
        names[entry["PodUID"]]: node.card_uuids().index(entry["DeviceIDs"]["-1"][0].partition("::")[0])
        for entry in checkpoint["Data"]["PodDeviceEntries"] or ()
        if entry["ResourceName"] == "nvidia.com/gpu" and entry["PodUID"] in names
    }


def test_pods_get_the_card_that_they_name_in_a_burst_and_across_restarts(fleet):
    node = fleet.mixed
    kubectl("cordon", fleet.t4.name, fleet.a100.name)
    fleet.install(SWITCH, *FLEET_VALUES)
    eventually(node.allocatable, PAIR, 60)

    # The kubelet reuses an init container's card, so that one must be the 4090 already.
    prepare = container("prepare", {"gpu": 1}, command=["true"])
    named = Pod("named", {"gpu-rtx4090": 1}, initContainers=[prepare])
    old = Pod("old", {"gpu": 1})
    assert [fleet.gpus_of(pod.running())[0].card for pod in (named, old)] == [RTX4090, RTX3090]
    taken = {"gpu": 2, "gpu-rtx4090": 1}
    eventually(node.allocatable, taken)

    waiting = Pod("waits", {"gpu-rtx3090": 1})
    named.delete()
    node.restart_kubelet()
    plugin = fleet.plugin_pods()[node.name]["metadata"]
    kubectl("delete", "pod", "-n", plugin["namespace"], plugin["name"])
    eventually(node.allocatable, taken, 60)
    assert (old.main(), "nodeName" in get(*waiting.ref)["spec"]) == (("running", 0), False)
    old.delete()
    assert fleet.gpus_of(waiting.running())[0].card == RTX3090
    waiting.delete()

    # Sixteen replicas for twenty pods, which the scheduler binds all at once.
    fleet.install(SWITCH | with_config(shared(gpu=8)), *FLEET_VALUES)
    eventually(node.allocatable, {name: 8 * count for name, count in PAIR.items()}, 60)
    kubectl("cordon", node.name)
    for n in range(20):
        alias = (None, None, *ALIASES)[n % 4]
        parked_pod(f"{alias or 'plain'}-{n}", {alias or "gpu": 1})
    kubectl("uncordon", node.name)
    eventually(lambda: len(cards_booked(node)), 16, 60)
    booked = cards_booked(node)
    kubectl("delete", "pods", *list(booked)[:8], "--wait=false")
    eventually(lambda: len((booked | cards_booked(node)).keys()) >= 18, True, 60)
    for name, index in (booked | cards_booked(node)).items():
        assert name.startswith(("plain", ALIASES[index]))
    assert refused_at_admission() == 0
    assert "Failed" not in [pod["status"]["phase"] for pod in get("pods")["items"]]


def test_pod_that_ends_during_anothers_wait_does_not_fail_it_under_the_fence(node, plugin, default_timings):
    """While the Node says 0, the kubelet admits a pod only if the pods that it counted keep their devices."""
    node.plug(RTX3090, RTX4090)
    plugin.start(shared(gpu=8), "--fence", "--mixed-aliases", "--alias=gpu-{model}", "--node-name=node-1")
    eventually(allocatable, {name: 8 * count for name, count in PAIR.items()})
    deaf = [container("main", {"gpu": 1, "gpu-rtx3090": 1}, command=["sleep", "600"])]
    holders = [Pod(f"holder-{n}", {}, containers=deaf) for n in range(6)]
    for holder in holders:
        holder.running()
    refused = refused_at_admission()

    # One ends in each of the next seconds, so one does within the wait.
    for seconds, holder in enumerate(holders, 1):
        kubectl("delete", *holder.ref, f"--grace-period={seconds}", "--wait=false")
    eventually(lambda: len(get("pods")["items"]) < len(holders))
    plugin.configure(shared(gpu=7))
    plain = Pod("plain", {"gpu": 1}, nodeName="node-1")
    eventually(lambda: "startTime" in plain.status(), True, 30)
    assert refused_at_admission() == refused
    plain.delete()  # it may have the replica that goes, and its card would wait for it
    eventually(lambda: allocatable().get("gpu"), 14, 30)
