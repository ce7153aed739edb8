"""`config-manager` as the GPU Operator runs it: by that name, with no flags, and with these variables."""

import os
import subprocess
import sys
import sysconfig
from contextlib import contextmanager

import pytest

from tests import PROJECT
from tests.support.api_server import node
from tests.support.configs import named, swap_config_map, text_of
from tests.support.waiting import eventually

PROGRAM = PROJECT / "deployments/container/config-manager"
CONFIGS = {"default": named(old="*"), "new": named(new="*")}


class OperatorPod:
    def __init__(self, folder, api):
        self.api = api
        self.configs = folder / "available-configs"
        self.link = folder / "config/config.yaml"
        self.log = folder / "config-manager.log"
        self.link.parent.mkdir()
        swap_config_map(self.configs, CONFIGS)
        self.label(None)
        self.env = os.environ | {
            "PATH": sysconfig.get_path("scripts"),
            "NODE_NAME": "n",
            "NODE_LABEL": "nvidia.com/device-plugin.config",
            "CONFIG_FILE_SRCDIR": str(self.configs),
            "CONFIG_FILE_DST": str(self.link),
            "DEFAULT_CONFIG": "",
            "FALLBACK_STRATEGIES": "empty",
        }

    def label(self, key):
        self.api.objects["nodes"] = [node("n", {"nvidia.com/device-plugin.config": key} if key else {})]

    def init(self, **variables):
        env = self.env | {"ONESHOT": "true", "SEND_SIGNAL": "false", "SIGNAL": "", "PROCESS_TO_SIGNAL": ""}
        return subprocess.run(PROGRAM, env=env | variables, capture_output=True, text=True, timeout=120)

    @contextmanager
    def sidecar(self, program):
        env = self.env | {
            "ONESHOT": "false",
            "SEND_SIGNAL": "true",
            "SIGNAL": "1",
            "PROCESS_TO_SIGNAL": program,
        }
        with self.log.open("w") as log, subprocess.Popen(PROGRAM, env=env, stderr=log) as process:
            try:
                eventually(lambda: "the node's label" in self.log.read_text(), seconds=60)
                yield
            finally:
                process.terminate()
        assert process.returncode == 0


@pytest.fixture
def pod(tmp_path, api):
    return OperatorPod(tmp_path, api)


@pytest.mark.parametrize(
    ("label", "default", "config"),
    [
        ("new", "default", text_of(CONFIGS["new"])),
        (None, "default", text_of(CONFIGS["default"])),
        (None, "", "version: v1\n"),  # to the Operator, a key called "default" is like any other
    ],
)
def test_init_container_links_the_key_of_the_label_or_the_default_or_none(pod, label, default, config):
    pod.label(label)
    assert pod.init(DEFAULT_CONFIG=default).returncode == 0
    assert pod.link.read_text() == config


@pytest.mark.parametrize(
    ("variables", "status", "problem"),
    [
        ({"DEFAULT_CONFIG": "nwe"}, 2, 'names "nwe", which is no key; the keys are "default", "new"'),
        ({"NODE_NAME": ""}, 2, "give --node-name"),
        ({"CONFIG_FILE_SRCDIR": __file__}, 2, "give --config-file-srcdir the ConfigMap's folder"),
        ({"CONFIG_FILE_DST": f"{__file__}/config.yaml"}, 1, "mount its folder writable"),
    ],
)
def test_init_container_that_cannot_link_says_why(pod, variables, status, problem):
    result = pod.init(**variables)
    assert (result.returncode, problem in result.stderr, "Traceback" in result.stderr) == (
        status,
        True,
        False,
    )
    assert not pod.link.exists()


def test_daemon_follows_the_label_and_edits_and_a_wrong_label_changes_nothing(pod, served, process, tmp_path):
    def offered():
        return {name.removeprefix("nvidia.com/") for name in process.status()["resources"]}

    pod.label("default")
    pod.init()
    process.start(CONFIG_FILE=str(pod.link))
    eventually(lambda: process.run("status").returncode, 0, 60)
    eventually(offered, {"old"})
    with pod.sidecar(str(tmp_path / "no such program")):
        pod.label("later")
        eventually(lambda: 'names "later", which is no key' in pod.log.read_text())
        assert offered() == {"old"}
        swap_config_map(pod.configs, CONFIGS | {"later": named(later="*")})
        eventually(offered, {"later"})
        swap_config_map(pod.configs, CONFIGS | {"later": named(edited="*")})
        eventually(offered, {"edited"}, 30)
        pod.label(None)
        eventually(offered, {"gpu"})


def test_sidecar_signals_the_named_program_only_once_the_link_has_changed(pod, tmp_path):
    program = str(tmp_path / "gpu-feature-discovery")
    reader = (
        "import signal, sys; signal.pthread_sigmask(signal.SIG_BLOCK, [1]); print(flush=True); "
        "signal.sigtimedwait([1], 90) and print(open(sys.argv[1]).read(), end='')"
    )
    pod.init()
    arguments = [program, "-c", reader, pod.link]
    with subprocess.Popen(arguments, executable=sys.executable, stdout=subprocess.PIPE, text=True) as gfd:
        gfd.stdout.readline()
        with pod.sidecar(program):
            pod.label("new")
            assert gfd.stdout.read() == text_of(CONFIGS["new"])
    assert pod.log.read_text().count("sent signal") == 1
