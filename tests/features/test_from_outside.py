"""--on, `nvdp drain` and `nvdp cleanup`, against a running daemon and the stand-in API server."""

import json
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from nvdp.cli.commands.node import gpu_drain
from nvdp.features.remote import remote_client
from nvdp.features.switches import REMOTE_COMMANDS
from tests.support.api_node import NODE, container, controlled_by, pod
from tests.support.configs import shared
from tests.support.gpu_node import uuid
from tests.support.plugin import nvdp
from tests.support.waiting import eventually

ON = ("--on", NODE)
DRAIN = ("drain", "0", "--reason", "fan", *ON)
EVICT = "create pods/eviction"


class SleeplessTime:
    """It stands in for the module `time` in a command, whose sleeps then only move its clock on."""

    time = staticmethod(time.time)

    def __init__(self):
        self._slept = 0.0

    def monotonic(self):
        return time.monotonic() + self._slept

    def sleep(self, seconds):
        self._slept += seconds


@pytest.fixture
def daemon(served, node_server):
    served.start(shared(gpu=2), node_name=NODE, switches=frozenset({REMOTE_COMMANDS})).expect(gpu=4)
    eventually(lambda: bool(node_server.watching("nodes")))
    return served


def annotate(node_server, **texts):
    node_server.patch_node(
        {"metadata": {"annotations": {f"nvdp.local/{key}": text for key, text in texts.items()}}}
    )


def publish(node_server, **fields):
    annotate(node_server, status=json.dumps({"version": 1, "nvdp": "0.2.0"} | fields))


def test_each_command_answers_as_on_the_node_and_leaves_nothing(daemon, node_server, gpus, command):
    assert command("status", "--on", f"node/{NODE}") == command("status", "--state-dir", daemon.state)
    assert command("cordon", "1", "--reason", "fan", *ON)[1].endswith(f"uncordon {uuid(1)} --on {NODE}\n")
    daemon.expect(gpu=2)
    assert "no longer cordoned" in command("uncordon", "1", *ON)[1]
    gpus.xid(0, 48)
    eventually(daemon.reason, "XID 48")
    assert "cleared XID 48" in command("health", "clear", "0", *ON)[1]
    assert "waits for no pod" in command("handover", "0", *ON)[1]
    assert "opening the driver" in command("release", "--seconds", "0", *ON)[1]
    status, _, errors = command("cordon", "9", "--reason", "fan", *ON)
    assert (status, 'no GPU "9"' in errors) == (2, True)
    daemon.expect(gpu=4)
    assert node_server.annotations() == {}


def test_two_people_at_once_are_both_answered(daemon):
    with ThreadPoolExecutor() as pool:
        results = pool.map(lambda gpu: nvdp("cordon", gpu, "--reason", "fan", *ON), "01")
    assert [result.stdout[:5] for result in results] == ["GPU 0", "GPU 1"]
    daemon.expect()


FORBIDDEN = {"code": "ApiForbidden", "message": "nvdp may not watch nodes"}
NOT_READY = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}


@pytest.mark.parametrize(
    ("arrange", "words"),
    [
        (lambda api: None, "check that nvdp runs there, set the chart value remoteCommands.enabled=true"),
        (publish, "though nvdp 0.2.0 runs there; set the chart value remoteCommands.enabled=true"),
        (lambda api: publish(api, stopped=True), "nvdp has stopped on this node"),
        (lambda api: publish(api, warnings=[FORBIDDEN]), "nvdp may not watch nodes"),
        (lambda api: api.patch_node(NOT_READY), "node-1 is not ready"),
        (lambda api: api.fail(403, only="patch nodes"), "not allowed to patch nodes"),
    ],
)
def test_request_that_no_daemon_takes_names_the_cause_soon_and_is_withdrawn(
    node_server, command, monkeypatch, arrange, words
):
    monkeypatch.setattr(remote_client, "time", clock := SleeplessTime())
    began = clock.monotonic()
    arrange(node_server)
    status, _, errors = command("cordon", "0", "--reason", "fan", *ON)
    assert (status, words in errors) == (1, True), errors
    assert clock.monotonic() - began < 15
    assert node_server.annotations().keys() <= {"nvdp.local/status"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["status", "--on", "node-9"], "no Node node-9"),
        (["status", "--on", "../pods"], "is not a Node's name"),
        (["cordon", "0", "--reason", "x" * 300_000, *ON], "shorten it to 256"),
        (["drain", "0", *ON], "--reason is required"),
        ([*DRAIN, "--timeout", "soon"], "such as 90s"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_bad_input_writes_nothing(node_server, command, arguments, words):
    status, _, errors = command(*arguments)
    assert (status, words in errors, node_server.writes()) == (2, True, []), errors


@pytest.fixture
def drain(daemon, node_server, command, monkeypatch):
    """GPU 0 has the pods "web" and "bare", and GPU 1 has "other"."""
    monkeypatch.setattr(gpu_drain, "time", SleeplessTime())
    for name, kind in (("web", "ReplicaSet"), ("other", "ReplicaSet"), ("bare", None)):
        assert daemon.admit(name).envs["NVIDIA_VISIBLE_DEVICES"] == uuid(int(name == "other"))
        metadata = {"uid": f"uid-of-{name}"} | (controlled_by(kind) if kind else {})
        node_server.objects["pods"].append(pod(name, container(gpu=1), metadata=metadata, phase="Running"))
    eventually(lambda: sum(len(device["holders"]) for device in daemon.status()["devices"]), 3)
    node_server.patch_node({"status": {"allocatable": {"nvidia.com/gpu": "4"}}})
    return lambda *flags: command("drain", "0", "--reason", "fan", "--state-dir", daemon.state, *flags)


def test_drain_changes_nothing_in_a_dry_run_or_without_the_right_to_see_pods(daemon, node_server, drain):
    status, text, _ = drain("--dry-run", "--force", *ON)
    assert (status, text.splitlines()[1:]) == (
        0,
        [f"default/{name} would be evicted." for name in ("web", "bare")],
    )
    node_server.fail(403, only="list pods")
    assert "not allowed to list pods" in drain()[2]
    assert (daemon.status()["cordons"], node_server.made(EVICT)) == ([], [])


def test_drain_waits_for_the_lower_count_and_then_follows_kubectl_drain(daemon, node_server, drain):
    status, _, errors = drain("--force", "--timeout=20s")
    assert (status, "the Node to have the lower count" in errors, "stays cordoned" in errors) == (
        1,
        True,
        True,
    )
    daemon.expect(gpu=2)
    node_server.patch_node({"status": {"allocatable": {"nvidia.com/gpu": "2"}}})
    status, _, errors = drain()
    assert (status, "default/bare; to evict it anyway, add --force" in errors) == (2, True)
    assert node_server.made(EVICT) == []

    node_server.fail(403, only=EVICT)
    assert "not allowed to create pods/eviction in the namespace default" in drain("--force")[2]
    node_server.recover()
    node_server.budgeted = {"web"}
    status, text, errors = drain("--force", "--timeout=2m")
    assert (status, text.count("budget web needs 1"), "default/web to go" in errors) == (1, 1, True)
    assert node_server.pod_names() == ["other", "web"]
    node_server.budgeted = set()
    status, text, _ = drain(*ON)
    assert (status, text.endswith("is drained.\n"), node_server.pod_names()) == (0, True, ["other"])


@pytest.mark.parametrize("comes_back", [True, False])
def test_drain_outlives_the_daemons_restart_or_says_what_it_has_done(
    node_server, drain, monkeypatch, comes_back
):
    node_server.patch_node({"status": {"allocatable": {"nvidia.com/gpu": "2"}}})
    ask_for, silences = gpu_drain.ask_for, []

    def ask_a_daemon_that_goes(*arguments):
        if node_server.made(EVICT) and (len(silences) < 3 or not comes_back):
            silences.append(arguments)
            raise remote_client.NotTaken("nvdp has stopped on this node")
        return ask_for(*arguments)

    monkeypatch.setattr(gpu_drain, "ask_for", ask_a_daemon_that_goes)
    status, text, errors = drain("--force")
    assert text.count("Waiting for the daemon: nvdp has stopped") == 1
    assert "nothing was done" not in text + errors
    if comes_back:
        assert (status, text.endswith("is drained.\n")) == (0, True)
    else:
        assert (status, "stays cordoned, and the drain has evicted default/bare, default/web" in errors) == (
            1,
            True,
        )


@pytest.fixture
def uninstalled(node_server):
    publish(node_server, stopped=True, resources={"example.com/t4": {"capacity": 2}})
    annotate(node_server, **{"answer-1": "{}"})
    gone = dict.fromkeys(("example.com/t4", "nvidia.com/a100", "nvidia.com/gpu", "amd.com/gpu"), "0")
    served = {"nvidia.com/gpu.shared": "4", "nvidia.com/hostdev": "0"}
    status = {
        "conditions": [{"type": kind, "status": "True"} for kind in ("GPUsHealthy", "GPUConfigInForce")],
        "capacity": gone | served | {"nvidia.com/l4": "1"},
        "allocatable": gone | served | {"nvidia.com/l4": "0"},
    }
    node_server.patch_node({"metadata": {"annotations": {"example.com/kept": "yes"}}, "status": status})
    return node_server


def test_cleanup_removes_what_is_nvdps_and_nothing_else(uninstalled, command):
    assert "node-1: would remove nvdp.local/answer-1" in command("cleanup", "--dry-run")[1]
    assert uninstalled.writes() == []
    status, text, _ = command("cleanup")
    assert (status, "still counts nvidia.com/l4" in text) == (0, True)
    assert uninstalled.annotations() == {"example.com/kept": "yes"}
    state = uninstalled.node["status"]
    assert [condition["type"] for condition in state["conditions"]] == ["Ready"]
    kept = {"cpu", "amd.com/gpu", *(f"nvidia.com/{name}" for name in ("gpu", "gpu.shared", "hostdev", "l4"))}
    assert state["capacity"].keys() == state["allocatable"].keys() == kept
    assert "nothing to remove" in command("cleanup")[1]


@pytest.mark.parametrize("sign", ["a pod between two starts", "a current status"])
def test_cleanup_spares_a_node_where_nvdp_runs(uninstalled, command, sign):
    if sign == "a current status":
        publish(uninstalled)
    else:
        uninstalled.objects["pods"] = [pod("plugin", container("nvdp"))]
    assert "nvdp still runs on 1 node" in command("cleanup")[1]
    assert uninstalled.writes() == []


def test_cleanup_does_not_believe_a_status_once_the_stock_plugin_is_back(uninstalled, command):
    publish(uninstalled)
    uninstalled.objects["pods"] = [pod("stock", container("nvidia-device-plugin-ctr"))]
    assert "node-1: removed" in command("cleanup")[1]
