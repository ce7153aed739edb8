import json

import pytest
import yaml

from nvdp.hardware import ctk
from tests.support.configs import partitioned
from tests.support.gpu_node import A100, uuid
from tests.support.programs import install
from tests.support.waiting import eventually


def config(gpus, **flags):
    plugin = {"deviceListStrategy": "cdi-cri", "containerDriverRoot": str(gpus.root)}
    return {"flags": {"plugin": plugin, "nvidiaDriverRoot": "/run/nvidia/driver", **flags}}


@pytest.fixture
def toolkit(folder, monkeypatch):
    monkeypatch.setenv("PATH", str(install(folder / "bin", "nvidia-ctk", "nvidia_ctk.py")))


@pytest.fixture
def no_toolkit(monkeypatch):
    monkeypatch.setattr(ctk, "find", lambda _: None)


def cdi_names(served, pod, name="gpu"):
    return [device.name for device in served.admit(pod, name).cdi_devices]


def node_spec(vendor="nvidia.com", driver="570.124.06", **nodes):
    devices = [
        {"name": name, "containerEdits": {"deviceNodes": [{"path": path}]}} for name, path in nodes.items()
    ]
    edits = {"mounts": [{"hostPath": f"/usr/lib/libcuda.so.{driver}"}]}
    return yaml.dump(
        {"cdiVersion": "0.5.0", "kind": f"{vendor}/gpu", "devices": devices, "containerEdits": edits}
    )


def test_spec_is_generated_with_the_hosts_paths_beside_the_stock_plugins(served, gpus, toolkit):
    stock = served.folder / "cdi/k8s.device-plugin.nvidia.com-gpu.json"
    stock.parent.mkdir()
    stock.write_text("{}")
    served.start(config(gpus, gdsEnabled=True)).expect(gpu=2)
    assert cdi_names(served, "a") == [f"nvdp.local/gpu={uuid(0)}"]
    spec = json.loads((served.folder / "cdi/nvdp.local-gpu.json").read_text())
    assert spec["containerEdits"]["mounts"][0]["hostPath"].startswith("/run/nvidia/driver/usr/")
    assert (
        spec["devices"][0]["containerEdits"]["deviceNodes"][0]["hostPath"] == "/run/nvidia/driver/dev/nvidia1"
    )
    assert stock.read_text() == "{}"


def test_spec_follows_new_slices_and_a_dead_gpu_costs_only_itself(served, gpus, toolkit):
    gpus.plug(A100, A100).gpus[1].lost = 1
    served.start(config(gpus)).expect(gpu=1)
    served.configure(partitioned(2) | config(gpus, migStrategy="single"))
    served.expect(gpu=2)
    (name,) = cdi_names(served, "a")
    assert name.startswith("nvdp.local/gpu=MIG-")
    assert name.partition("=")[2] in (served.folder / "cdi/nvdp.local-gpu.json").read_text()


def test_spec_on_the_node_serves_the_gpus_that_it_resolves(served, gpus, no_toolkit):
    gpus.write("etc/cdi/nvidia.yaml", node_spec(**{"0": "/dev/nvidia1", "1": "/dev/nvidia7"}))
    gpus.write("etc/cdi/broken.yaml", "{")
    served.start(config(gpus)).expect(gpu=1)
    assert cdi_names(served, "a") == ["nvidia.com/gpu=0"]
    eventually(lambda: "nvidia-ctk cdi generate" in served.reason(1))


@pytest.mark.parametrize(
    "files", [[{"driver": "550.54.15"}], [{}, {}]], ids=["older driver", "defined twice"]
)
def test_spec_that_would_not_start_a_pod_offers_nothing(served, gpus, no_toolkit, files):
    for number, fields in enumerate(files):
        gpus.write(f"etc/cdi/{number}.yaml", node_spec(**fields, **{uuid(0): "/dev/nvidia1"}))
    served.start(config(gpus))
    eventually(lambda: "no current CDI spec" in served.reason())
    assert served.offered() == {}
