"""Pastes the commands of docs/migration.md into Bash, under a running GPU pod."""

import re

import pytest

from tests.e2e.charts import STOCK_NAMESPACE
from tests.e2e.rig import Pod, Refused, allocatable, get, kubectl, namespace, refused_at_admission
from tests.support.gpu_node import uuid
from tests.support.manual import terminal_for
from tests.support.waiting import eventually

STOCK_CONTAINER = "nvidia-device-plugin-ctr"


@pytest.fixture
def terminal(tmp_path):
    with terminal_for("docs/migration.md", tmp_path) as terminal:
        yield terminal


def plugin_container():
    (pod,) = get("-n", STOCK_NAMESPACE, "pods", "-l", "app.kubernetes.io/name=nvidia-device-plugin")["items"]
    return pod["spec"]["containers"][0]["name"]


def test_every_step_and_every_way_back_leaves_a_running_pod_alone(stock_release, terminal):
    pod = Pod("old", {"gpu": 1}, namespace("team-a")).running()
    gpu = pod.visible()
    refused = refused_at_admission()
    terminal.follow("Set up")
    terminal.paste("IMAGE=localhost/nvdp TAG=test")
    terminal.follow("1. Preflight")

    terminal.follow("2. One node")
    assert plugin_container() == "nvdp"
    terminal.follow("Back from one node")
    terminal.follow("2. One node", block_count=1)  # as for a node that is not the first
    assert plugin_container() == STOCK_CONTAINER
    terminal.follow("3. The fleet")
    assert plugin_container() == "nvdp"

    terminal.follow("4. Aliases")
    terminal.follow("5. Quotas")
    with pytest.raises(Refused, match="exceeded quota"):
        Pod("second", {"gpu-t4": 1}, "team-a")  # the old pod has the quota's one GPU
    new = Pod("new", {"gpu-t4": 1}).running()
    assert {gpu, new.visible()} == {uuid(0), uuid(1)}

    terminal.follow("Back from quotas")
    terminal.follow("Back from aliases")
    eventually(lambda: allocatable().get("gpu-t4", 0) < 2)  # at most the token that the new pod holds
    terminal.follow("Back from the fleet")
    assert plugin_container() == STOCK_CONTAINER
    eventually(allocatable, {"gpu": 2}, 30)
    assert not re.search("nvdp.local|GPUsHealthy|GPUConfigInForce", kubectl("describe", "node/node-1"))
    assert (pod.main(), pod.visible(), new.main()) == (("running", 0), gpu, ("running", 0))
    assert refused_at_admission() == refused
    assert not terminal.unused
