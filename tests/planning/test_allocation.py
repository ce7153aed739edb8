from dataclasses import replace

import pytest

from nvdp.hardware import catalog
from nvdp.planning.allocation import BadRequest, Withheld, allocate
from nvdp.planning.facts import Cdi
from tests.support.configs import domains, named, offered, plan_of, shared, warnings_of

GPU = "nvidia.com/gpu"
NODE = catalog.load("workstation")
A, B = (gpu.uuid for gpu in NODE.gpus)
CDI = Cdi({A: "v.io/gpu=a", B: "v.io/gpu=b"})
MOUNTS = "/var/run/nvidia-container-devices"
CHANNEL = "/dev/nvidia-caps-imex-channels/channel"


def plugin(**flags):
    return {"flags": {"plugin": flags}}


def test_default_answer_is_one_variable():
    answer = allocate(plan_of({}), GPU, [B, A])
    assert answer.envs == {"NVIDIA_VISIBLE_DEVICES": f"{B},{A}"}
    assert not (answer.mounts or answer.devices or answer.annotations or answer.cdi_devices)


def test_replicas_of_one_gpu_name_it_once():
    result = plan_of(shared(gpu=4) | plugin(deviceIDStrategy="index"))
    assert allocate(result, GPU, [f"{B}::0", f"{B}::3"]).envs == {"NVIDIA_VISIBLE_DEVICES": "1"}


def test_strategies_combine():
    result = plan_of(plugin(deviceListStrategy="volume-mounts,cdi-cri,cdi-annotations"), cdi=CDI)
    answer = allocate(result, GPU, [A])
    assert (answer.envs, answer.mounts) == (
        {"NVIDIA_VISIBLE_DEVICES": MOUNTS},
        {f"{MOUNTS}/{A}": "/dev/null"},
    )
    assert answer.cdi_devices == list(answer.annotations.values()) == ["v.io/gpu=a"]


def test_two_resources_use_different_annotation_keys():
    result = plan_of(named(ada="*4090") | plugin(deviceListStrategy="cdi-annotations"), cdi=CDI)
    keys = allocate(result, GPU, [A]).annotations | allocate(result, "nvidia.com/ada", [B]).annotations
    assert [key.partition("_")[0] for key in keys] == ["cdi.k8s.io/nvidia-device-plugin"] * 2


def test_gpu_without_a_cdi_name_is_not_offered():
    result = plan_of(plugin(deviceListStrategy="cdi-cri"), cdi=Cdi({A: "v.io/gpu=a"}, problem="mend it"))
    assert (offered(result), result.offers[1].reason.message) == ({"gpu": 1}, "mend it")


def test_several_names_turn_device_specs_on_under_the_hosts_root():
    result = plan_of(named(ada="*4090") | {"flags": {"nvidiaDriverRoot": "/run/driver"}})
    nodes = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia1")
    assert allocate(result, "nvidia.com/ada", [B]).devices == {node: f"/run/driver{node}" for node in nodes}


@pytest.mark.parametrize(
    ("config", "node"), [(plugin(passDeviceSpecs=False), NODE), ({}, replace(NODE, nodes_on_host=False))]
)
def test_several_names_without_device_specs_are_warned_about(config, node):
    result = plan_of(named(ada="*4090") | config, node)
    assert not allocate(result, GPU, [A]).devices
    assert "gets the GPUs of only one" in warnings_of(result)


def test_switches_and_channels_reach_the_container():
    switches = dict.fromkeys(("gdsEnabled", "mofedEnabled", "gdrcopyEnabled"), True)
    assert allocate(plan_of({"flags": switches, "imex": {"channelIDs": [0, 3]}}), GPU, [A]).envs == {
        **dict.fromkeys(("NVIDIA_GDS", "NVIDIA_MOFED", "NVIDIA_GDRCOPY"), "enabled"),
        "NVIDIA_VISIBLE_DEVICES": A,
        "NVIDIA_IMEX_CHANNELS": "0,3",
    }


def test_missing_channel_is_left_out_unless_it_is_required():
    missing = {"missing_channels": {0: "no node"}}
    answer = allocate(plan_of({"imex": {"channelIDs": [0]}}, **missing), GPU, [A])
    assert "NVIDIA_IMEX_CHANNELS" not in answer.envs
    assert offered(plan_of({"imex": {"channelIDs": [0], "required": True}}, **missing)) == {}
    assert offered(plan_of(domains(a=0, b=1), **missing)) == {"gpu": 2, "b": 4}


@pytest.mark.parametrize("strategy", ["envvar", "volume-mounts", "cdi-annotations", "cdi-cri"])
def test_domain_gives_its_own_channel_and_nothing_that_could_clash_with_a_gpu(strategy):
    result = plan_of(domains(a=1, b=2) | plugin(deviceListStrategy=strategy), cdi=CDI)
    answer = allocate(result, "nvidia.com/b", ["imex-channel-2::3"])
    assert (answer.devices, answer.envs, answer.mounts) == ({f"{CHANNEL}2": f"{CHANNEL}2"}, {}, {})


def test_mps_replica_gets_its_resources_pipe():
    answer = allocate(plan_of(shared("mps", gpu=2)), GPU, [f"{A}::1"])
    assert answer.envs["CUDA_MPS_PIPE_DIRECTORY"] == f"/mps/{GPU}/pipe"
    assert answer.mounts == {
        f"/mps/{GPU}/pipe": f"/run/nvidia/mps/{GPU}/pipe",
        "/dev/shm": "/run/nvidia/mps/shm",
    }


@pytest.mark.parametrize("device_id", ["", "GPU-x", A, f"{A}::2", f"{A}::01", f"{A}::-1", f"{A}::²"])
def test_unknown_id_is_refused(device_id):
    with pytest.raises(BadRequest, match="unknown device"):
        allocate(plan_of(shared(gpu=2)), GPU, [device_id])


@pytest.mark.parametrize(
    "sharing",
    [{"mps": {"replicas": 2}}, {"timeSlicing": {"replicas": 2, "failRequestsGreaterThanOne": True}}],
)
def test_request_for_two_replicas_can_be_refused(sharing):
    with pytest.raises(BadRequest, match="ask for 1, not 2"):
        allocate(plan_of({"sharing": sharing}), GPU, [f"{A}::0", f"{B}::0"])


def test_withheld_device_is_refused():
    with pytest.raises(Withheld, match="XID 79"):
        allocate(plan_of({}, faults={A: "XID 79"}), GPU, [A])
