import json
import os
import shutil
from dataclasses import replace
from itertools import pairwise

import pytest
import yaml

from nvdp.config.reader import Override
from nvdp.config.settings import Flags
from nvdp.hardware import gpu_operator
from nvdp.hardware.cdi import ctk
from nvdp.hardware.cdi.resolver import CdiResolver
from nvdp.hardware.driver.interface import DriverSnapshot, GpuInventory
from nvdp.hardware.runtime import HostRuntimeFiles
from nvdp.model import Gpu, Node, Reading, Slice
from nvdp.planning.facts import Cdi
from nvdp.support.errors import MachineError
from tests.support import skipping_time
from tests.support.configs import partitioned
from tests.support.gpu_node import A100, T4, uuid
from tests.support.programs import install
from tests.support.virtual_time import VirtualWorkers
from tests.support.waiting import eventually


def config(gpus, **flags):
    """For a node whose driver runs in a container, with its device nodes in that container's root."""
    container_dev = gpus.root / "run/nvidia/driver/dev"
    container_dev.parent.mkdir(parents=True, exist_ok=True)
    container_dev.unlink(missing_ok=True)
    container_dev.symlink_to(gpus.root / "dev")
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
def test_spec_that_would_not_start_a_pod_offers_nothing(gpus, cdi, no_toolkit, files):
    for number, fields in enumerate(files):
        gpus.write(f"etc/cdi/{number}.yaml", node_spec(**fields, **{uuid(0): "/dev/nvidia1"}))
    resolved = cdi.resolve(cdi_flags(gpus), seen(replace(two_gpus(), driver="570.124.06")))
    assert (resolved.names, "no current CDI spec" in resolved.problem) == ({}, True)


def two_gpus():
    """As the stand-in driver numbers them: the minors run against the indices."""
    return Node(tuple(Gpu(uuid(n), n, T4.name, nodes=(f"/dev/nvidia{1 - n}",)) for n in (0, 1)))


def seen(node=None, *, lost=(), released_until=None):
    readings = dict.fromkeys(lost, Reading(lost=True))
    return DriverSnapshot(GpuInventory(node or two_gpus(), readings), released_until=released_until)


def cdi_flags(gpus, **fields):
    roots = {"driver_root": "/run/nvidia/driver", "container_driver_root": str(gpus.root)}
    return Flags(list_strategies=("cdi-cri",), container_dev_root="/", **roots)._replace(**fields)


class Resolving:
    def __init__(self, files):
        self.workers = VirtualWorkers()
        self.resolver = CdiResolver(files, self.workers)

    def resolve(self, flags, snapshot, seconds=0):
        """What the reconciler gets once the job has had that long."""
        self.resolver.names(flags, snapshot)
        self.workers.advance(seconds)
        return self.resolver.names(flags, snapshot)


@pytest.fixture
def cdi(gpus, folder):
    gpus.plug(T4, T4)
    cdi = Resolving(HostRuntimeFiles(folder / "cdi"))
    yield cdi
    assert not cdi.workers.failures()


def written_spec(folder):
    return json.loads((folder / "cdi/nvdp.local-gpu.json").read_text())


@pytest.mark.parametrize(
    ("release", "hook", "unsupported"),
    [("1.14", "nvidia-ctk", 1), ("1.17", "nvidia-cdi-hook", 1), ("1.18", "nvidia-cdi-hook", 0)],
)
def test_each_release_gets_only_its_own_flags(
    gpus, cdi, folder, toolkit, monkeypatch, release, hook, unsupported
):
    monkeypatch.setenv("FAKE_CTK_RELEASE", release)
    flags = cdi_flags(
        gpus, cdi_hook_path="/opt/nvidia-cdi-hook", cdi_feature_flags=("disable-nvsandbox-utils",)
    )
    assert len(cdi.resolve(flags, seen()).names) == 2
    assert written_spec(folder)["containerEdits"]["hooks"][0]["path"] == f"/opt/{hook}"
    assert [warning.facts["flag"] for warning in cdi.resolver.warnings()] == ["--feature-flag"] * unsupported


def test_spec_version_rises_when_the_device_root_needs_a_host_path():
    old_spec = {
        "cdiVersion": "0.3.0",
        "devices": [{"containerEdits": {"deviceNodes": [{"path": "/dev/nvidia0"}]}}],
        "containerEdits": {"mounts": [{"hostPath": "/driver-root-2/lib"}, {"hostPath": "/driver-root/lib"}]},
    }
    written = json.dumps(old_spec).encode()
    on_host = json.loads(ctk.spec_for_host(written, Flags(), "/driver-root"))
    assert (on_host["cdiVersion"], on_host["devices"]) == ("0.3.0", old_spec["devices"])
    assert [mount["hostPath"] for mount in on_host["containerEdits"]["mounts"]] == [
        "/driver-root-2/lib",
        "/lib",
    ]
    moved = json.loads(ctk.spec_for_host(written, Flags(driver_root="/run/nvidia/driver"), "/driver-root"))
    assert moved["cdiVersion"] == "0.5.0"
    (device_node,) = moved["devices"][0]["containerEdits"]["deviceNodes"]
    assert device_node["hostPath"] == "/run/nvidia/driver/dev/nvidia0"


@pytest.mark.parametrize("written", [b"", b"[]", b"{}", b'{"devices": ["0"]}', b'{"devices": 1}'])
def test_spec_of_another_shape_is_refused_with_a_message(written):
    with pytest.raises(MachineError, match="nvidia-ctk wrote no usable spec"):
        ctk.spec_for_host(written, Flags(), "/driver-root")


def test_lost_gpu_is_kept_from_the_toolkit_and_the_rest_go_by_the_drivers_index(gpus, cdi, toolkit):
    gpus.gpus[1].lost = 1
    first, second = two_gpus().gpus
    node = Node((replace(first, index=5, driver_index=0), second))
    expected = {uuid(0): f"nvdp.local/gpu={uuid(0)}"}
    assert cdi.resolve(cdi_flags(gpus), seen(node, lost=[uuid(1)])).names == expected


def test_toolkit_does_not_open_a_released_driver(gpus, cdi, toolkit):
    assert cdi.resolve(cdi_flags(gpus), seen(released_until=1.0), seconds=120).names == {}
    assert len(cdi.resolve(cdi_flags(gpus), seen()).names) == 2


def test_resolver_outlives_a_failure_and_ends_when_told():
    class FailsOnce:
        calls = 0

        def resolve_cdi(self, flags, node, *, generate):
            self.calls += 1
            if self.calls == 1:
                raise RuntimeError("unforeseen")
            return Cdi({uuid(0): "name"})

    files = FailsOnce()
    cdi = Resolving(files)
    assert cdi.resolve(Flags(list_strategies=("cdi-cri",)), seen(), seconds=1).names == {uuid(0): "name"}
    assert [failure.facts["job"] for failure in cdi.workers.failures()] == ["cdi"]
    calls = files.calls
    cdi.resolver.stop()
    cdi.workers.advance(600)
    assert files.calls == calls


def test_device_without_a_name_is_tried_ever_more_rarely_until_it_has_one():
    class Files:
        def __init__(self):
            self.names = {}
            self.generated_at = []

        def resolve_cdi(self, flags, node, *, generate):
            self.generated_at += [cdi.workers.now] * generate
            return Cdi(self.names)

    files = Files()
    cdi = Resolving(files)
    flags = Flags(list_strategies=("cdi-cri",))
    cdi.resolve(flags, seen(), seconds=600)
    pauses = [later - earlier for earlier, later in pairwise(files.generated_at)]
    assert pauses[0] == 10
    assert all(30 <= pause <= 60 for pause in pauses[3:])
    files.names = {uuid(0): "a", uuid(1): "b"}
    files.generated_at.clear()
    assert (cdi.resolve(flags, seen(), seconds=600).names, files.generated_at) == (files.names, [])


@pytest.mark.parametrize("may_make_nodes", [True, False])
def test_slice_without_capability_nodes_gets_them_or_says_how(
    gpus, cdi, toolkit, monkeypatch, may_make_nodes
):
    made = {}

    def mknod(path, _mode, device):
        if not may_make_nodes:
            raise PermissionError(1, "Operation not permitted")
        made[path.name] = os.major(device), os.minor(device)
        path.touch()

    gpus.plug(A100.cut((7, 8)))
    shutil.rmtree(gpus.root / "dev/nvidia-caps")
    monkeypatch.setattr(os, "mknod", mknod)
    nodes = ("/dev/nvidia-caps/nvidia-cap3", "/dev/nvidia-caps/nvidia-cap4")
    mig_slice = Slice(gpus.uuids(0)[0], 0, "7g.40gb", nodes=nodes)
    node = Node((Gpu(uuid(0), 0, A100.name, nodes=("/dev/nvidia0",), mig=True, slices=(mig_slice,)),))
    if may_make_nodes:
        assert mig_slice.uuid in cdi.resolve(cdi_flags(gpus), seen(node)).names
        assert made == {"nvidia-cap3": (236, 3), "nvidia-cap4": (236, 4)}
    else:
        command = "mknod -m 444 /dev/nvidia-caps/nvidia-cap3 c 236 3"
        resolved = cdi.resolve(cdi_flags(gpus), seen(node))
        assert command in resolved.problem
        assert mig_slice.uuid not in resolved.names


def test_operators_toolkit_runs_from_the_hosts_mount_and_brings_its_own_hook(gpus, cdi, folder, monkeypatch):
    monkeypatch.setenv("PATH", str(folder))
    monkeypatch.setattr(gpu_operator, "HOST_MOUNT", folder / "host")
    toolkit = install(folder / f"host{ctk.OPERATOR_FOLDER}", "nvidia-ctk.real", "nvidia_ctk.py")
    (toolkit / "nvidia-ctk").write_text(f'#! /bin/sh\n{folder}/not-mounted/nvidia-ctk.real "$@"\n')
    (toolkit / "nvidia-ctk").chmod(0o755)
    assert len(cdi.resolve(cdi_flags(gpus), seen()).names) == 2
    assert (
        written_spec(folder)["containerEdits"]["hooks"][0]["path"] == f"{ctk.OPERATOR_FOLDER}/nvidia-cdi-hook"
    )


@pytest.mark.parametrize(
    ("driver_root", "dev_root"),
    [("/", "/"), ("/run/nvidia/driver", "/run/nvidia/driver"), ("/opt/driver", "/")],
)
def test_operators_roots_are_awaited_and_outlive_its_file(tmp_path, monkeypatch, driver_root, dev_root):
    monkeypatch.setattr(gpu_operator, "HOST_MOUNT", tmp_path)
    ready = tmp_path / "driver-ready"
    flags = Flags(driver_ready_file=str(ready))
    with pytest.raises(MachineError, match="has not written"):
        gpu_operator.apply_driver_ready(flags)
    ready.touch()
    with pytest.raises(MachineError, match="nvidiaDriverRoot"):
        gpu_operator.apply_driver_ready(flags)
    ready.write_text(
        f"IS_HOST_DRIVER=false\nNVIDIA_DRIVER_ROOT={driver_root}\nDRIVER_ROOT_CTR_PATH=/driver-root\n"
        f"NVIDIA_DEV_ROOT={dev_root}\nDEV_ROOT_CTR_PATH=/host\n"
    )
    expected = flags._replace(
        driver_root=driver_root,
        dev_root=dev_root,
        container_driver_root=f"{tmp_path}{driver_root}".rstrip("/"),
        container_dev_root=f"{tmp_path}{dev_root}".rstrip("/"),
    )
    assert gpu_operator.apply_driver_ready(flags) == expected
    ready.unlink()
    assert gpu_operator.apply_driver_ready(flags) == expected


def test_daemon_waits_for_the_operator_and_then_serves_from_its_root(served, gpus, toolkit, monkeypatch):
    clock = skipping_time.for_served(monkeypatch)
    ready = served.folder / "driver-ready"
    plugin = {"deviceListStrategy": "cdi-cri"}
    served.start(
        {"flags": {"plugin": plugin}}, overrides={"driver_ready_file": Override("a flag", str(ready))}
    )
    eventually(lambda: [warning.code for warning in served.daemon.view().warnings], ["GpuOperatorNotReady"])
    assert served.offered() == {}
    ready.write_text(f"NVIDIA_DRIVER_ROOT={gpus.root}\nNVIDIA_DEV_ROOT=/\n")
    clock.skip(5)
    served.expect(gpu=2)
    assert written_spec(served.folder)["containerEdits"]["mounts"][0]["hostPath"].startswith(
        f"{gpus.root}/usr/"
    )
    assert served.daemon.view().warnings == ()
