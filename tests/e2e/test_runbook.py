"""Pastes the commands of docs/migration.md into Bash, on three nodes that each have a running GPU pod."""

import re

import pytest

from tests.e2e.charts import stored_pod
from tests.e2e.rig import Pod, Refused, kubectl, namespace, refused_at_admission
from tests.e2e.three_nodes import PLAIN_OFFER
from tests.support.manual import terminal_for
from tests.support.waiting import eventually

STOCK_CONTAINER = "nvidia-device-plugin-ctr"


@pytest.fixture
def terminal(tmp_path):
    with terminal_for("docs/migration.md", tmp_path) as terminal:
        yield terminal


def test_every_step_and_every_way_back_leaves_running_pods_alone(fleet, stock_release, terminal):
    def switched():
        containers = {node: pod["spec"]["containers"][0]["name"] for node, pod in fleet.plugin_pods().items()}
        assert containers.keys() == PLAIN_OFFER.keys()
        return {node for node, container in containers.items() if container != STOCK_CONTAINER}

    def pod_on(node, namespace):
        return Pod(node.name, {"gpu": 1}, namespace, nodeSelector={"kubernetes.io/hostname": node.name})

    def plugin_starts_on(node):
        (status,) = fleet.plugin_pods()[node.name]["status"]["containerStatuses"]
        return status["restartCount"] + status["ready"]

    pods = [pod_on(fleet.t4, namespace("team-a")), pod_on(fleet.mixed, "default")]
    gpus = [fleet.gpus_of(pod.running()) for pod in pods]
    terminal.follow("Set up")
    terminal.paste("IMAGE=localhost/nvdp TAG=test")
    terminal.follow("1. Preflight")

    terminal.follow("2. One node")
    assert switched() == {"node-1"}
    fleet.a100.reboot()  # its stock pod needs an account and a right that the stock chart gave it
    eventually(lambda: plugin_starts_on(fleet.a100), 2, 90)
    pods.append(pod_on(fleet.a100, "default"))
    terminal.follow("Back from one node")
    assert fleet.t4.allocatable() == PLAIN_OFFER["node-1"]
    gpus.append(fleet.gpus_of(pods[-1].running()))
    terminal.follow("2. One node", block_count=1)  # the upgrade alone replaces no pod
    assert switched() == set()
    terminal.follow("3. The fleet")
    assert switched() == PLAIN_OFFER.keys()

    pods.append(Pod("other-model", {"gpu-rtx3090" if gpus[1][0].index else "gpu-rtx4090": 1}))
    gpus.append(fleet.gpus_of(pods[-1].running()))
    assert sorted(gpus[1] + gpus[-1]) == [(fleet.mixed, 0), (fleet.mixed, 1)]
    terminal.follow("4. Quotas")
    assert (
        "nvidia.com/gpu-t4"
        in stored_pod({"gpu": 1}, "team-a")["spec"]["containers"][0]["resources"]["limits"]
    )
    with pytest.raises(Refused, match="exceeded quota"):
        Pod("second", {"gpu-a100": 2}, "team-a")
    pods.append(Pod("new", {"gpu-t4": 3}))
    gpus.append(fleet.gpus_of(pods[-1].running()))
    assert sorted(gpus[0] + gpus[-1]) == [(fleet.t4, index) for index in range(4)]

    terminal.follow("Back from quotas")
    terminal.follow("Back from the fleet")
    assert switched() == set()
    eventually(fleet.allocatable, PLAIN_OFFER, 30)
    assert not re.search("nvdp.local|GPUsHealthy|GPUConfigInForce", kubectl("describe", "nodes"))
    assert [pod.main() for pod in pods] == [("running", 0)] * 5
    assert [fleet.gpus_of(pod) for pod in pods] == gpus
    assert refused_at_admission() == 0
    assert "nvdp-stock" not in kubectl("get", "clusterroles,clusterrolebindings")
    assert not terminal.unused
