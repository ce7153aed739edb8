"""The commands that change what a running daemon does."""

import json

import pytest

from nvdp.cli import serve
from tests.support.configs import shared
from tests.support.gpu_node import uuid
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
