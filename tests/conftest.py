import gc
import logging
import os
import tempfile
from pathlib import Path

import pynvml
import pytest
from hypothesis import HealthCheck, is_hypothesis_test, settings

from nvdp.cli import main
from nvdp.hardware import host
from nvdp.hardware.cdi import specs
from tests.support.api_server import ApiServer
from tests.support.gpu_node import RTX3090, RTX4090, GpuNode
from tests.support.plugin import Plugin
from tests.support.served import Served

settings.register_profile(
    "seeded", derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
os.environ["GRPC_VERBOSITY"] = "NONE"


def pytest_collection_modifyitems(items):
    """Property tests take most of the CPU, so they go first."""

    def is_state_machine(item):
        return hasattr(item.module, "run_state_machine_as_test")

    items.sort(key=lambda item: (not is_state_machine(item), not is_hypothesis_test(item.obj)))


def pytest_collection_finish():
    gc.freeze()  # or each full collection would walk every test and module again


@pytest.fixture(scope="session")
def stand_in(tmp_path_factory):
    return GpuNode(tmp_path_factory.mktemp("driver"))


@pytest.fixture
def gpus(stand_in, monkeypatch):
    """The stand-in driver as this process's own, so that no test reads the real machine."""
    for name, value in stand_in.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.setattr(host, "ROOT", stand_in.root)
    monkeypatch.setattr(specs, "STATIC_DIR", stand_in.root / "etc/cdi")
    monkeypatch.setattr(pynvml, "nvmlLib", pynvml.CDLL(str(stand_in.library)))
    yield stand_in.plug()
    stand_in.state.hung = 0


@pytest.fixture
def folder():
    """Short enough for socket paths, which pytest's own folders are not."""
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as path:
        yield Path(path)


@pytest.fixture
def command(capsys):
    """Runs a command line in this process. Gives its exit status, output and errors."""

    def run(*arguments):
        return main.run(list(map(str, arguments))), *capsys.readouterr()

    return run


@pytest.fixture
def served(gpus, folder, caplog):
    caplog.set_level(logging.INFO, "nvdp")
    gpus.plug(RTX3090, RTX4090)
    served = Served(folder)
    yield served
    gpus.state.hung = 0
    served.stop()
    served.kubelet.stop()


@pytest.fixture
def api(tmp_path, monkeypatch):
    with ApiServer(tmp_path / "kubeconfig") as server:
        monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


@pytest.fixture
def process(served):
    """The daemon as a process of its own, on the same driver and kubelet as `served`."""
    plugin = Plugin(served.folder / "process", {"KUBELET_SOCKET": str(served.kubelet.paths.socket)})
    yield plugin
    plugin.kill()
    print(plugin.log())
    assert "Traceback" not in plugin.log()
