"""An upgrade from the last release, with that commit's own chart and source, on three nodes that are busy."""

import json
import subprocess
from collections import Counter, defaultdict
from concurrent.futures import ThreadPoolExecutor

import pytest

from nvdp import __version__
from nvdp.kubelet.stubs.podresources_pb2 import ListPodResourcesRequest
from nvdp.model import TOKEN_PREFIX, uuid_of
from tests import PROJECT
from tests.e2e import image
from tests.e2e.charts import CHART, helm
from tests.e2e.rig import Pod, get, kubectl, pod_resources, refused_at_admission, run, stream_of_pods
from tests.e2e.three_nodes import VALUES
from tests.support.configs import named, shared, short, text_of
from tests.support.plugin import NVDP, nvdp
from tests.support.waiting import eventually

RELEASED_COMMIT = "847ad6d"
RELEASED_VERSION = "0.1.0"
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
    ("waiting", "node-3", "1"): "default/rtx-",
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


def versions():
    return answer("status", "--cluster")["summary"]["versions"]


def preview(folder):
    (folder / "next.yaml").write_text(text_of(named(small="*T4") | shared(gpu=2)))
    document = answer("plan", "--cluster", "--config-file", folder / "next.yaml")
    assert "t4" in [entry["pod"] for entry in document["handovers"]]
    return {
        "capacity": short({name: resource["capacity"] for name, resource in document["resources"].items()}),
        "unjudged": [node for entry in document["unjudged"] for node in entry["nodes"]],
    }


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


def check_new_commands_on_old_daemons(fleet, ada_holder, folder):
    with ThreadPoolExecutor(1) as pool:
        remote = pool.submit(nvdp, "status", "--on", "node-1")  # it waits 8 s for an answer

        assert versions() == {RELEASED_VERSION: 3}
        assert "its fan rattles" in fleet.t4.run(*NVDP, "status")
        assert "XID 48" in fleet.a100.run(*NVDP, "status")
        tables = fleet.mixed.run(*NVDP, "status")
        assert f"default/{ada_holder}" in tables
        assert "misspelt" in tables

        usage = answer("usage")
        gpu = usage["resources"]["nvidia.com/gpu"]
        assert (gpu["capacity"], gpu["healthy"]) == (900, 700)
        assert usage["resources"]["nvidia.com/gpu-t4"]["requested"] == 1
        assert [sorted(node["cards"].values()) for node in usage["nodes"].values()] == [[4], [4], [1, 1]]

        reasons = answer("explain", "waits")["reasons"]
        assert any(f"default/{ada_holder}" in reason["message"] for reason in reasons), reasons

        # That release's status does not say which card has which name, so the preview must not guess.
        assert preview(folder) == {"capacity": {"small": 4, "gpu": 8}, "unjudged": ["node-3"]}

    assert remote.result().returncode == 1
    assert f"nvdp {RELEASED_VERSION} runs there" in remote.result().stderr
    assert "upgrade an older nvdp" in remote.result().stderr


def test_upgrade_from_the_last_release_fails_no_pod_and_keeps_each_nodes_state(
    fleet, released_chart, tmp_path
):
    def plugin_on(node):
        return "-n", "kube-system", f"pod/{fleet.plugin_pods()[node.name]['metadata']['name']}"

    old_values = CONFIG_VALUES | {"image": {"tag": "released"}}
    fleet.install(old_values, "-f", released_chart / "values-fleet.yaml", chart=released_chart)
    eventually(fleet.allocatable, OFFER, 60)
    on_mixed = {"kubernetes.io/hostname": fleet.mixed.name}
    holders = {
        "t4": Pod("t4", {"gpu-t4": 1}),
        "a100": Pod("a100", {"gpu-a100": 1}),
        **{name: Pod(name, {"gpu": 1}, nodeSelector=on_mixed) for name in ("rtx-a", "rtx-b")},
    }
    for pod in holders.values():
        pod.running()
    (ada_holder,) = pods_on(fleet.mixed, 1)

    kubectl("exec", *plugin_on(fleet.t4), "--", "nvdp", "cordon", "3", "--reason", "its fan rattles")
    fleet.a100.xid(2, 48)
    kubectl("label", "node", fleet.mixed.name, f"{CONFIG_LABEL}=renamed")
    eventually(fleet.allocatable, OFFER_IN_TROUBLE, 60)
    # From here on only the stored last good config says that this node renames a card.
    kubectl("label", "--overwrite", "node", fleet.mixed.name, f"{CONFIG_LABEL}=misspelt")
    waits = Pod("waits", {"ada": 1})
    eventually(trouble, TROUBLE, 60)
    withheld = [(fleet.t4, 3), (fleet.a100, 2), (fleet.mixed, 1)]
    on_withheld = [pods_on(*gpu) for gpu in withheld]
    check_new_commands_on_old_daemons(fleet, ada_holder, tmp_path)

    limits = ({"gpu-t4": 1}, {"gpu-a100": 1}, {"gpu-rtx3090": 1})  # each has one node to go to
    with stream_of_pods(*limits, most=240, pause=0.75) as stream:
        # One node first. With --reuse-values the new chart gets the old one's defaults too.
        by_hand = {"image": VALUES["image"], "updateStrategy": {"type": "OnDelete"}}
        helm("upgrade", by_hand, "--reuse-values")
        kubectl("delete", *plugin_on(fleet.mixed))
        eventually(versions, {RELEASED_VERSION: 2, __version__: 1}, 60)
        half = answer("status", "--cluster")["exceptions"]
        assert [entry["node"] for entry in half if entry["category"] == "other-version"] == ["node-3"]
        # The rest as the manual says.
        values = run("helm", "get", "values", "gpus", "-n", "kube-system", "-o", "yaml")
        assert "nvidia.com/gpu-t4" in run(*NVDP, "plan", "--cluster", "-", stdin=values)
        fleet.install({"updateStrategy": {"type": "RollingUpdate"}}, "--reset-then-reuse-values")
    assert 15 < len(stream) < 240

    eventually(versions, {__version__: 3})
    eventually(trouble, TROUBLE)
    eventually(fleet.allocatable, OFFER_IN_TROUBLE, 60)
    eventually(lambda: [pod.ref for pod in stream if "startTime" not in pod.status()], [], 60)
    assert preview(tmp_path) == {"capacity": {"small": 4, "gpu": 12}, "unjudged": []}
    assert refused_at_admission() == 0
    assert "Failed" not in [pod["status"]["phase"] for pod in get("pods")["items"]]
    assert [pod.main() for pod in holders.values()] == [("running", 0)] * 4
    plugins = fleet.plugin_pods().values()
    assert [pod["status"]["containerStatuses"][0]["restartCount"] for pod in plugins] == [0] * 3
    assert len({pod for node in fleet.nodes for pod, _, _ in bookings(node)}) == len(stream) + len(holders)
    assert [booked_twice(node) for node in fleet.nodes] == [[]] * 3
    assert [pods_on(*gpu) for gpu in withheld] == on_withheld

    # The new daemon also ends the wait that the old one began.
    assert waits.phase() == "Pending"
    holders[ada_holder].delete()
    assert fleet.gpus_of(waits.running()) == [(fleet.mixed, 1)]
