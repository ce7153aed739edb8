"""These fixtures run the daemon on NVIDIA's real library, over kernel.c. Start them with the script `run`."""

import ctypes
import mmap
import os
import subprocess
from pathlib import Path

import pytest

from nvdp.kubelet.paths import KubeletPaths
from nvdp.simulation.kubelet import EmbeddedKubelet
from tests.support.gpu_node import OWN_LIBRARY_PATH
from tests.support.plugin import Plugin


class KernelState(ctypes.Structure):
    _fields_ = (("gpus", ctypes.c_int * 3), ("xid_count", ctypes.c_int), ("xids", ctypes.c_int * 2 * 256))

    def xid(self, gpu, code):
        self.xids[self.xid_count][:] = gpu, code
        self.xid_count += 1


@pytest.fixture(scope="session")
def kernel_library(tmp_path_factory):
    if "REAL_NVML" not in os.environ:
        pytest.fail("start these tests with tests/real_nvml/run, which keeps them from any real GPU")
    library = tmp_path_factory.mktemp("kernel") / "kernel.so"
    source = Path(__file__).with_name("kernel.c")
    subprocess.run(["gcc", "-std=gnu17", "-shared", "-fPIC", "-o", library, source], check=True)
    return library


@pytest.fixture
def kernel(folder):
    with (folder / "kernel.state").open("w+b") as file:
        file.truncate(ctypes.sizeof(KernelState))
        return KernelState.from_buffer(mmap.mmap(file.fileno(), 0))


@pytest.fixture
def kubelet(folder):
    kubelet = EmbeddedKubelet(KubeletPaths.of(str(folder / "device-plugins/kubelet.sock")))
    kubelet.start()
    yield kubelet
    kubelet.stop()


@pytest.fixture
def plugin(folder, kernel, kernel_library, kubelet):
    env = {
        "KUBELET_SOCKET": str(kubelet.paths.socket),
        "LD_PRELOAD": str(kernel_library),
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, (os.environ["REAL_NVML"], OWN_LIBRARY_PATH))),
        "FAKE_KERNEL_STATE": str(folder / "kernel.state"),
    }
    plugin = Plugin(folder / "plugin", env)
    yield plugin
    plugin.kill()
    print(plugin.log())
    assert "Traceback" not in plugin.log()
