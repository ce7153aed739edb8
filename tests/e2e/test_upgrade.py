"""Upgrades from the last release, with that commit's own chart and source, on three nodes that are busy."""

import json
import subprocess
import sys
from collections import Counter, defaultdict

import pytest

from nvdp.kubelet.stubs.podresources_pb2 import ListPodResourcesRequest
from nvdp.model import TOKEN_PREFIX, uuid_of
from tests import PROJECT
from tests.e2e import image
from tests.e2e.charts import CHART, FULL_NAME, helm, refusal, with_config
from tests.e2e.rig import (
    Pod,
    cluster_file,
    get,
    kubectl,
    namespace,
    pod_resources,
    refused_at_admission,
    run,
    stream_of_pods,
)
from tests.e2e.three_nodes import VALUES
from tests.support.configs import named, shared, text_of
from tests.support.manual import terminal_for
from tests.support.plugin import NVDP, nvdp
from tests.support.waiting import eventually

RELEASED_COMMIT = "0a71002"
# That release's chart assigns models by a policy that needs this.
API_SERVER_FLAGS = (
    "--feature-gates MutatingAdmissionPolicy=true --runtime-config admissionregistration.k8s.io/v1beta1=true"
)
CONFIG_LABEL = "nvidia.com/device-plugin.config"
CONFIGS = {"default": shared(gpu=100), "renamed": shared(gpu=100) | named(ada="*4090")}
CONFIG_VALUES = {"config": {"map": {key: text_of(config) for key, config in CONFIGS.items()}}}
OFFER = {
    "node-1": {"gpu": 400, "gpu-t4": 400},
    "node-2": {"gpu": 400, "gpu-a100": 400},
    "node-3": {"gpu": 200},
}
OFFER_IN_TROUBLE = {
    "node-1": {"gpu": 300, "gpu-t4": 300},
    "node-2": {"gpu": 300, "gpu-a100": 300},
    "node-3": {"gpu": 100, "gpu-rtx3090": 100},
}
# By category, node and GPU, with words of the message.
TROUBLE = {
    ("cordoned", "node-1", "3"): "its fan rattles",
    ("fault", "node-2", "2"): "XID 48",
    ("waiting", "node-3", "1"): "default/",
    ("rejected-config", "node-3", None): "misspelt",
}


@pytest.fixture
def released_chart(fleet, tmp_path):
    """Every node also has that release's image, with the tag "released"."""
    command = ["git", "archive", "-o", tmp_path / "source.tar", RELEASED_COMMIT, "nvdp", "deployments/helm"]
    git = subprocess.run(command, cwd=PROJECT, capture_output=True, text=True)
    if git.returncode:
        pytest.fail(
            f"this test needs the last release, commit {RELEASED_COMMIT}, and git says: "
            f"{git.stderr.strip()}. Run it in a clone with the whole history (`git fetch --unshallow`).",
            pytrace=False,
        )
    run("tar", "-xf", tmp_path / "source.tar", "-C", tmp_path)
    image.build(tmp_path, tmp_path / "image.tar", "localhost/nvdp:released")
    for node in fleet.nodes:
        node.run("ctr", "-n", "k8s.io", "images", "import", tmp_path / "image.tar")
    return tmp_path / CHART.relative_to(PROJECT)


def answer(*arguments):
    result = nvdp(*arguments, "-o", "json")
    assert result.stdout, result.stderr
    return json.loads(result.stdout)


def trouble():
    """What `status --cluster` lists, versions aside. It equals TROUBLE if each message has its words."""
    found = {}
    for entry in answer("status", "--cluster")["exceptions"]:
        key = entry["category"], entry["node"], entry["gpu"]
        if entry["category"] != "other-version":
            found[key] = TROUBLE[key] if key in TROUBLE and TROUBLE[key] in entry["message"] else entry
    return found


def bookings(node):
    """The pod, name and device of each booking, from the node's kubelet and not from nvdp."""
    with pod_resources(node.sockets) as kubelet:
        pods = kubelet.List(ListPodResourcesRequest(), timeout=10).pod_resources
    return {
        (pod.name, devices.resource_name, device)
        for pod in pods
        for container in pod.containers
        for devices in container.devices
        for device in devices.device_ids
    }


def booked_twice(node):
    """The devices that two pods have, and the cards that are held under two real names."""
    booked = bookings(node)
    pods = Counter((name, device) for _, name, device in booked)
    names = defaultdict(set)
    for _, name, device in booked:
        if not device.startswith(TOKEN_PREFIX):
            names[uuid_of(device)].add(name)
    return [key for key in pods if pods[key] > 1] + [card for card in names if len(names[card]) > 1]


def pods_on(node, index):
    return {pod for pod, _, device in bookings(node) if uuid_of(device) == node.card_uuids()[index]}


def plugin_on(fleet, node):
    return "-n", "kube-system", f"pod/{fleet.plugin_pods()[node.name]['metadata']['name']}"


def tags(fleet):
    return {pod["spec"]["containers"][0]["image"].rpartition(":")[2] for pod in fleet.plugin_pods().values()}


def hold_a_gpu_on_each_node(fleet):
    pods = [Pod(n.name, {"gpu": 1}, nodeSelector={"kubernetes.io/hostname": n.name}) for n in fleet.nodes]
    return [pod.running() for pod in pods]


def cordon_one_gpu_and_fault_another(fleet):
    kubectl("exec", *plugin_on(fleet, fleet.t4), "--", "nvdp", "cordon", "3", "--reason", "its fan rattles")
    fleet.a100.xid(2, 48)


def await_admission():
    eventually(lambda: [pod for pod in get("pods")["items"] if "startTime" not in pod["status"]], [], 60)


def refusals_with_a_plugin(node):
    """How many pods the kubelet has refused other than between one plugin's end and the next's list."""
    count, has_plugin = 0, True
    for line in cluster_file(f"{node.name}/kubelet.log").read_text().splitlines():
        if 'resourceName="nvidia.com/gpu"' in line or 'resource="nvidia.com/gpu"' in line:
            has_plugin |= "Processed device updates" in line
            has_plugin &= "ListAndWatch ended" not in line
        count += has_plugin and "admission denied" in line
    return count


def test_default_install_upgrades_and_rolls_back_and_fails_only_pods_that_meet_an_unfenced_stop(
    fleet, released_chart
):
    """That release's default daemon has no fence, and a rollback takes the new daemon's rights away first."""
    values = with_config(shared(gpu=100))  # room for the stream, and no other value
    in_trouble = {"node-1": {"gpu": 300}, "node-2": {"gpu": 300}, "node-3": {"gpu": 200}}
    with_aliases = {
        "node-1": {"gpu": 300, "gpu-t4": 300},
        "node-2": {"gpu": 300, "gpu-a100": 300},
        "node-3": {"gpu": 200, "gpu-rtx3090": 100, "gpu-rtx4090": 100},
    }

    def names():
        return {node: set(counts) for node, counts in fleet.allocatable().items()}

    fleet.install(values | {"image": {"tag": "released"}}, chart=released_chart)
    eventually(lambda: [node.allocatable().get("gpu") for node in fleet.nodes], [400, 400, 200], 60)
    holders = hold_a_gpu_on_each_node(fleet)
    cordon_one_gpu_and_fault_another(fleet)
    eventually(fleet.allocatable, in_trouble, 60)
    withheld = [(fleet.t4, 3), (fleet.a100, 2)]
    on_withheld = [pods_on(*gpu) for gpu in withheld]

    with stream_of_pods({"gpu": 1}, most=400, pause=1) as stream:
        fleet.install(values)
        assert tags(fleet) == {"test"}
        eventually(names, {node: set(counts) for node, counts in with_aliases.items()}, 60)
        eventually(trouble, {key: words for key, words in TROUBLE.items() if key[1] != "node-3"})
        refused_by_upgrade = refused_at_admission()

        run("helm", "rollback", "gpus", "-n", "kube-system")
        kubectl("-n", "kube-system", "rollout", "status", f"daemonset/{FULL_NAME}", "--timeout=5m")
        assert tags(fleet) == {"released"}
        eventually(fleet.allocatable, in_trouble, 60)
        refused = refused_at_admission()

        # The changelog's way, which fails no pod. With --reuse-values the old chart's defaults stay.
        helm("upgrade", {"image": VALUES["image"], "updateStrategy": {"type": "OnDelete"}}, "--reuse-values")
        with terminal_for("docs/migration.md", released_chart / "terminal") as runbook:
            runbook.follow("Set up")
            runbook.paste("NAMESPACE=kube-system PODS=app.kubernetes.io/name=nvidia-device-plugin")
            for node in fleet.nodes:
                runbook.paste(f"replace_plugin_on {node.name}")
        assert tags(fleet) == {"test"}
    print(f"Of {len(stream)} pods, {refused_by_upgrade} failed by the upgrade and {refused} in all.")

    await_admission()
    assert 30 < len(stream) < 400
    assert refused_at_admission() == refused
    assert [refusals_with_a_plugin(node) for node in fleet.nodes] == [0] * 3
    eventually(fleet.allocatable, in_trouble, 60)
    assert [pod.main() for pod in holders] == [("running", 0)] * 3
    assert [booked_twice(node) for node in fleet.nodes] == [[]] * 3
    assert [pods_on(*gpu) for gpu in withheld] == on_withheld


def test_fenced_install_upgrades_with_no_pod_failed_and_rolls_back_and_keeps_its_quota_and_state(
    fleet, released_chart, tmp_path
):
    old_values = CONFIG_VALUES | {"image": {"tag": "released"}}
    fleet.install(old_values, "-f", released_chart / "values-fleet.yaml", chart=released_chart)
    eventually(fleet.allocatable, OFFER, 60)
    holders = {pod.ref[-1].removeprefix("pod/"): pod for pod in hold_a_gpu_on_each_node(fleet)}
    holders["rtx"] = Pod("rtx", {"gpu": 1}, nodeSelector={"kubernetes.io/hostname": "node-3"}).running()
    (ada_holder,) = pods_on(fleet.mixed, 1)
    released_command = ("env", f"PYTHONPATH={tmp_path}", sys.executable, "-P", "-m", "nvdp")
    quota = run(*released_command, "quota", "-n", namespace("team-a"), "--assign", "gpu-a100=1")
    kubectl("apply", "-f", "-", stdin=quota)

    cordon_one_gpu_and_fault_another(fleet)
    kubectl("label", "node", fleet.mixed.name, f"{CONFIG_LABEL}=renamed")
    eventually(fleet.allocatable, OFFER_IN_TROUBLE, 60)
    # From here on only the stored last good config says that this node renames a card.
    kubectl("label", "--overwrite", "node", fleet.mixed.name, f"{CONFIG_LABEL}=misspelt")
    waits = Pod("waits", {"ada": 1})
    eventually(trouble, TROUBLE, 60)  # the new command reads the old daemons
    withheld = [(fleet.t4, 3), (fleet.a100, 2), (fleet.mixed, 1)]
    on_withheld = [pods_on(*gpu) for gpu in withheld]

    limits = [{"gpu": 1, alias: 1} for alias in ("gpu-t4", "gpu-a100", "gpu-rtx3090")]  # each has one node
    with stream_of_pods(*limits, most=240, pause=0.75) as stream:
        values = run("helm", "get", "values", "gpus", "-n", "kube-system", "-o", "yaml")
        assert "nvidia.com/gpu-t4" in run(*NVDP, "plan", "--cluster", "-", stdin=values)
        fleet.install({}, "--reset-then-reuse-values")
    assert 15 < len(stream) < 240

    assert tags(fleet) == {"test"}
    eventually(trouble, TROUBLE)
    eventually(fleet.allocatable, OFFER_IN_TROUBLE, 60)
    eventually(lambda: [pod.ref for pod in stream if "startTime" not in pod.status()], [], 60)
    assert refused_at_admission() == 0
    assert [pod.main() for pod in holders.values()] == [("running", 0)] * 4
    plugins = fleet.plugin_pods().values()
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in plugins] == [0] * 3
    assert len({pod for node in fleet.nodes for pod, _, _ in bookings(node)}) == len(stream) + len(holders)
    assert [booked_twice(node) for node in fleet.nodes] == [[]] * 3
    assert [pods_on(*gpu) for gpu in withheld] == on_withheld

    # The controller assigns by the old quota, and the old policy that did so is gone.
    assert get("mutatingadmissionpolicies")["items"] == []
    assert fleet.gpus_of(Pod("assigned", {"gpu": 1}, "team-a").running())[0].node == fleet.a100

    # The old release finds each node's state again, and its policy assigns by the same quota.
    run("helm", "rollback", "gpus", "-n", "kube-system")
    kubectl("-n", "kube-system", "rollout", "status", f"daemonset/{FULL_NAME}", "--timeout=5m")
    assert tags(fleet) == {"released"}
    eventually(trouble, TROUBLE, 60)
    kubectl("delete", "-n", "team-a", "pod/assigned")
    eventually(lambda: refusal({"gpu": 1}, "team-a"), "", 30)
    assert [pod.main() for pod in holders.values()] == [("running", 0)] * 4
    assert [booked_twice(node) for node in fleet.nodes] == [[]] * 3
    assert [pods_on(*gpu) for gpu in withheld] == on_withheld

    # The wait that began before the upgrade ends as ever.
    assert waits.phase() == "Pending"
    holders[ada_holder].delete()
    assert fleet.gpus_of(waits.running()) == [(fleet.mixed, 1)]
