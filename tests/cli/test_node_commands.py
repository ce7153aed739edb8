"""The commands that change what a running daemon does."""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pytest

from nvdp.cli.commands.programs import serve
from tests.support.configs import shared
from tests.support.gpu_node import NO_DRIVER, uuid
from tests.support.waiting import eventually


@pytest.fixture
def ask(served, command):
    served.start(shared(gpu=2) | {"resources": {"aliases": ["any"]}}).expect(gpu=4, any=4)
    eventually((served.state / "control.sock").exists)
    return lambda *arguments: command(*arguments, "--state-dir", served.state)


@pytest.mark.parametrize("form", ["index", "uuid", "pci"])
def test_cordon_takes_one_card_out_under_every_name_until_uncordon(served, ask, form):
    target = getattr(served.daemon.view().plan.node.gpus[1], form)
    assert ask("cordon", target, "--reason", "fan")[:2] == (
        0,
        f"GPU 1 (NVIDIA GeForce RTX 4090) is cordoned. To put it back: nvdp uncordon {uuid(1)}\n",
    )
    served.expect(gpu=2, any=2)
    assert ask("uncordon", target)[:2] == (0, "GPU 1 (NVIDIA GeForce RTX 4090) is no longer cordoned.\n")
    served.expect(gpu=4, any=4)
    assert ask("uncordon", target)[:2] == (0, "There was no cordon to lift.\n")


def test_request_that_meets_a_starting_daemon_waits_for_its_gpus(served, gpus, command):
    gpus.state.init_ms = 700
    served.start({})
    eventually((served.state / "control.sock").exists)
    status, _, errors = command("cordon", "1", "--reason", "fan", "--state-dir", served.state)
    assert (status, errors) == (0, "")
    served.expect(gpu=1)


def test_daemon_that_sees_no_gpu_does_not_blame_the_request(served, gpus, command):
    gpus.state.init_error = NO_DRIVER
    served.start({"flags": {"failOnInitError": False}})
    eventually((served.state / "control.sock").exists)
    status, _, errors = command("cordon", "1", "--reason", "fan", "--state-dir", served.state)
    assert (status, "sees no GPU on this node yet" in errors) == (1, True), errors


def test_cordon_reason_stays_text(served, ask, caplog):
    reason = 'fan "2"\n\x1b[2Jerror: {forged} %s'
    ask("cordon", "0", "--reason", reason)
    served.expect(gpu=2, any=2)
    eventually(lambda: len(served.status()["cordons"]), 1)
    assert json.loads(ask("status", "-o", "json")[1])["cordons"][0]["reason"] == reason
    for text in (ask("status")[1], "\n".join(caplog.messages)):
        assert "{forged} %s" in text
        assert "\x1b" not in text
        assert "\nerror" not in text


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["cordon", "0"], "--reason is required"),
        (["cordon", "9", "--reason", "fan"], 'this node has no GPU "9"'),
        (["cordon", "0", "--reason", "x" * 300], "shorten it to 256"),
        (["cordon", "0", "--reason", "x" * 70_000], "--reason has 70000 characters; shorten it to 256"),
        (["cordon", "0", "--reason", "x" * 5_000_000], "shorten it to 256"),
        (["uncordon", "x" * 70_000], "shorten its arguments"),
        (["cordon", "0", "--reason", "\udcff"], "UTF-8"),
        (["uncordon", "the left one"], "the left one"),
        (["release", "--seconds", "-1"], "--seconds"),
    ],
)
def test_bad_request_names_its_cause_and_changes_nothing(served, ask, arguments, words):
    status, _, errors = ask(*arguments)
    assert (status, words in errors) == (2, True), errors
    assert served.status()["cordons"] == []


def test_handover_does_not_override_a_running_pod(served, ask):
    assert "waits for no pod or process" in ask("handover", "0")[1]
    served.admit("job")
    served.configure({})
    eventually(lambda: "held by default/job" in served.reason())
    status, _, errors = ask("handover", "0")
    assert (status, "the kubelet still runs default/job" in errors) == (2, True)
    served.expect(gpu=1)


def test_pods_are_admitted_during_a_release_and_status_says_that_health_is_not_watched(served, ask):
    assert ask("release", "--seconds", "600")[0] == 0
    eventually(lambda: "health is not being watched" in ask("status")[1])
    assert served.admit("job")
    assert ask("release", "--seconds", "0")[0] == 0
    eventually(lambda: served.status()["releasedSeconds"], 0)


def test_bad_config_becomes_the_termination_message(command, folder, monkeypatch):
    (folder / "termination-log").touch()
    (folder / "config.yaml").write_text("sharing: [oops")
    monkeypatch.setattr(serve, "TERMINATION_LOG", folder / "termination-log")
    monkeypatch.setattr(serve.logs, "set_up", lambda *_: None)
    monkeypatch.setattr(serve.signal, "signal", lambda *_: None)
    paths = ["--state-dir", folder, "--kubelet-socket", folder / "kubelet.sock"]
    assert command("serve", "--node", "workstation", "--config-file", folder / "config.yaml", *paths)[0] == 2
    assert "config.yaml:2: syntax error" in (folder / "termination-log").read_text()


# As the first release sends it: with no codes, aliases, cordons or fence.
FIRST_STATUS = {
    "resources": {"nvidia.com/gpu": {"capacity": 0, "healthy": 0, "devices": [], "registered": True}},
    "devices": [{"index": "0", "state": "left-out", "reason": "it does not answer"}],
    "passDeviceSpecs": False,
    "warnings": ["a key is unknown"],
    "version": "0.1.0",
    "config": {"path": None, "key": None, "hash": "abc", "inForce": True, "problems": []},
    "driverProblem": None,
    "waitingFor": None,
    "resetNeeded": [],
}
LATER_STATUS = FIRST_STATUS | {
    "devices": [{"index": "0", "state": "draining", "reason": "it does not answer", "watts": 300}],
    "evictions": [],
}


@pytest.fixture
def status_from(folder, command):
    """Runs `nvdp status` against a daemon of another version, which sends the given reply."""
    with socket.socket(socket.AF_UNIX) as listener, ThreadPoolExecutor(1) as pool:
        listener.bind(str(folder / "control.sock"))
        listener.listen()
        listener.settimeout(30)

        def answer(reply):
            with listener.accept()[0] as connection:
                connection.recv(1000)
                connection.sendall(json.dumps(reply).encode() + b"\n")

        def run(reply, *flags):
            pool.submit(answer, reply)
            return command("status", "--state-dir", folder, *flags)

        yield run


@pytest.mark.parametrize("reply", [FIRST_STATUS, LATER_STATUS], ids=["older", "newer"])
def test_status_reads_a_daemon_of_another_version_and_its_json_is_what_came(status_from, reply):
    status, text, _ = status_from(reply)
    assert status == 0
    assert f"0 - - - - {reply['devices'][0]['state']} - it does not answer" in " ".join(text.split())
    assert "Warning: a key is unknown" in text
    assert json.loads(status_from(reply, "-o", "json")[1]) == reply


@pytest.mark.parametrize(
    ("reply", "exit_status", "words"),
    [
        (FIRST_STATUS | {"devices": 7}, 1, "`$.devices`); use the nvdp of its own version"),
        ({"error": "not now"}, 2, "not now"),
        ({"error": "not now", "exitStatus": 1}, 1, "not now"),
    ],
)
def test_reply_that_is_no_status_is_reported_with_its_cause(status_from, reply, exit_status, words):
    status, _, errors = status_from(reply)
    assert (status, words in errors) == (exit_status, True)
