"""What the kubelet hears from an alias. Which aliases a node offers is tested with the plan."""

import grpc
import pytest

from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from tests.support.waiting import eventually, steadily

ALIASED = {"resources": {"aliases": ["any"]}}
ANY = "nvidia.com/any"


def test_only_an_alias_turns_the_call_before_a_start_on(served):
    served.start(ALIASED).expect(gpu=2, any=2)
    options = [
        served.kubelet.plugin(name).GetDevicePluginOptions(api.Empty()) for name in ("nvidia.com/gpu", ANY)
    ]
    assert [option.pre_start_required for option in options] == [False, True]


@pytest.mark.parametrize(("devices", "tokens"), [(0, 1), (1, 2), (2, 1)])
def test_container_whose_counts_differ_is_told_what_to_write(served, devices, tokens):
    served.start(ALIASED).expect(gpu=2, any=2)
    assert "NVIDIA_VISIBLE_DEVICES" not in served.kubelet.admit("job", ANY, tokens).envs
    if devices:
        served.kubelet.admit("job", "nvidia.com/gpu", devices)
    wanted = max(devices, tokens)
    with pytest.raises(grpc.RpcError, match=f"write `nvidia.com/gpu: {wanted}` and `{ANY}: {wanted}`"):
        served.kubelet.start_container("job")


def test_holder_of_a_removed_alias_can_restart_and_then_the_name_goes(served):
    served.start(ALIASED).expect(gpu=2, any=2)
    served.admit("job", "any")
    served.admit("job")
    served.configure({})
    served.expect(gpu=2)
    steadily(lambda: ANY in served.status()["resources"])
    served.kubelet.start_container("job")
    served.kubelet.end("job")
    eventually(lambda: list(served.status()["resources"]), ["nvidia.com/gpu"])
