"""Pastes the commands of docs/migration.md into Bash, under a running GPU pod."""

import json
import re
import shutil
import subprocess
from typing import NamedTuple

import pytest

from tests import PROJECT
from tests.e2e.charts import values_for
from tests.e2e.rig import Pod, Refused, allocatable, get, kubectl, namespace, refused_at_admission, run
from tests.support.gpu_node import T4, uuid
from tests.support.waiting import eventually

NAMESPACE = "nvidia-device-plugin"
STOCK_CONTAINER = "nvidia-device-plugin-ctr"
DONE = "the block is done"
DISCOVERY_LABELS = {"product": "Tesla-T4", "count": 2, "memory": 15360, "replicas": 1}


class Block(NamedTuple):
    heading: str
    commands: str
    output: str  # lines that the commands print, among others


def blocks():
    _, *parts = re.split(r"(?m)^##+ (.*)", (PROJECT / "docs/migration.md").read_text())
    for heading, text in zip(parts[::2], parts[1::2], strict=True):
        for commands, output in re.findall(r"(?s)```sh\n(.*?)```\s*(?:```text\n(.*?)```)?", text):
            yield Block(heading, commands, output)


class Terminal:
    """One shell for all blocks, which ends at the first command that fails."""

    def __init__(self, shell):
        self.shell = shell
        self.unused = set(blocks())
        self.paste("set -eo pipefail")

    def paste(self, commands):
        print(f"{{ {commands}\n}} </dev/null 2>&1\necho; echo {DONE}", file=self.shell.stdin, flush=True)
        print(commands)
        lines = []
        for line in self.shell.stdout:
            if line.strip() == DONE:
                return "".join(lines)
            print(line, end="")
            lines.append(line)
        raise AssertionError("a command failed")

    def follow(self, heading, block_count=None):
        section = [block for block in blocks() if block.heading == heading]
        assert section
        for block in section[:block_count]:
            printed = " ".join(self.paste(block.commands).split())
            for line in block.output.splitlines():
                assert " ".join(line.split()) in printed
            self.unused.discard(block)


@pytest.fixture
def terminal(tmp_path):
    (tmp_path / "deployments").symlink_to(PROJECT / "deployments")
    with subprocess.Popen(
        ["timeout", "400", "bash"], cwd=tmp_path, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as shell:
        yield Terminal(shell)


@pytest.fixture
def stock_release(node, default_timings):
    """Its values are ones that nvdp's chart takes too, since the runbook reuses them."""
    node.plug(T4, T4)
    stand_in = {
        "program": str(PROJECT / "tests/support/plain_plugin.py"),
        "deviceIDs": f"{uuid(0)},{uuid(1)}",
    }
    values = json.dumps(values_for(node) | {"podAnnotations": stand_in})
    kubectl("label", "node/node-1", *(f"nvidia.com/gpu.{k}={v}" for k, v in DISCOVERY_LABELS.items()))
    chart = PROJECT / "tests/e2e/stock_chart"
    run("helm", "install", "nvdp", chart, "-n", namespace(NAMESPACE), "-f", "-", stdin=values)
    eventually(allocatable, {"gpu": 2}, 60)
    yield
    print(kubectl("-n", NAMESPACE, "logs", "-l", "app.kubernetes.io/instance=nvdp", "--tail=40"))
    run("helm", "uninstall", "nvdp", "-n", NAMESPACE)
    kubectl("label", "node/node-1", *(f"nvidia.com/gpu.{key}-" for key in DISCOVERY_LABELS))
    kubectl("uncordon", "node-1")
    shutil.rmtree("/run/nvdp", ignore_errors=True)


def plugin_container():
    (pod,) = get("-n", NAMESPACE, "pods", "-l", "app.kubernetes.io/name=nvidia-device-plugin")["items"]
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
