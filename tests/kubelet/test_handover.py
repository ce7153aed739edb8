import base64
import json

import grpc
import pytest

from nvdp.hardware import catalog
from nvdp.kubelet import checkpoint
from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from nvdp.model import Claim
from nvdp.planning.facts import Holders, OtherPlugins, ServedAs
from nvdp.planning.holders import allocation_state
from nvdp.planning.holders.allocation_state import Checkpoint, KubeletSnapshot, Listing
from tests.support.configs import cut, domains, named, offered, plan_of, shared
from tests.support.gpu_node import uuid
from tests.support.waiting import eventually, steadily

GPU = "nvidia.com/gpu"
A, B = (gpu.uuid for gpu in catalog.load("workstation").gpus)


@pytest.mark.parametrize(
    ("device_id", "config", "expected"),
    [
        (A, {}, {"gpu": 2}),
        (A, {"resources": {"defaultGpuName": "new"}}, {"new": 1}),
        (A, shared(gpu=4), {"gpu": 4}),
        (f"{A}::0", {}, {"gpu": 1}),
        (f"{A}::3", shared(gpu=8), {"gpu": 16}),
        (f"{A}::3", shared(gpu=2), {"gpu": 2}),
        (f"{A}::1", shared(gpu=2), {"gpu": 4}),
        (f"{A}::1", shared("mps", gpu=2), {"gpu": 2}),
        (f"{A}-1", {}, {"gpu": 1}),
        ("some-network-card", {}, {"gpu": 2}),
    ],
)
def test_held_gpu_waits_only_where_its_form_changes(device_id, config, expected):
    holders = Holders((Claim(GPU, device_id, "team/job", mps=False),))
    assert offered(plan_of(config, holders=holders)) == expected


@pytest.mark.parametrize(
    "claim", [Claim("nvidia.com/a", "imex-channel-1::0", "x"), Claim(GPU, A, "x", channels=(1,))]
)
def test_held_channel_waits_before_it_moves_to_another_domain(claim):
    assert offered(plan_of(domains(b=1, c=2), holders=Holders((claim,)))) == {"gpu": 2, "c": 4}


@pytest.mark.parametrize(
    ("others", "expected"),
    [
        (OtherPlugins(("nvidia-gpu.sock",)), {}),
        (OtherPlugins(("x.sock",), {"a.io/gpu": frozenset({f"{A}::1"})}), {"new": 1}),
        (OtherPlugins(("nic.sock",), {"a.io/nic": frozenset({"0000:01:00.0"})}), {"new": 2}),
    ],
)
def test_gpu_that_another_plugin_serves_waits(others, expected):
    assert (
        offered(plan_of({"resources": {"defaultGpuName": "new"}}, holders=Holders(others=others))) == expected
    )


def test_reason_of_a_slice_never_names_the_resource_of_another_slice():
    node = cut("8xa100", {"3g.20gb": 1, "2g.10gb": 1, "1g.5gb": 1})
    first, second, _ = node.gpus[0].slices
    served = {f"a.io/{part.profile}": frozenset({part.uuid}) for part in (first, second)}
    holders = Holders(others=OtherPlugins(("x.sock",), served))
    offers = plan_of({"flags": {"migStrategy": "mixed"}}, node, holders=holders).offers
    named_there = [
        [name for name in served if name in str(offer.reason)] for offer in offers[:3] if offer.reason.code
    ]
    assert named_there == [[f"a.io/{first.profile}"], [f"a.io/{second.profile}"], []]


def test_restarted_kubelet_finds_the_old_devices_of_its_own_pods_only():
    before, after = Claim(GPU, A, "ran before"), Claim(GPU, B, "came after")
    state = allocation_state.observe(
        None, KubeletSnapshot(0.0, "kubelet", Checkpoint(1, (before,)), Listing())
    )
    state = allocation_state.observe(
        state, KubeletSnapshot(1.0, "kubelet", Checkpoint(2, (before, after)), Listing())
    )
    result = plan_of(
        {"resources": {"defaultGpuName": "new"}}, holders=allocation_state.holders(state, {}, {})
    )
    assert [device[:2] for device in result.resources[GPU].devices()] == [(A, True)]


def test_pod_that_ended_during_a_kubelet_restart_does_not_keep_old_devices_listed():
    claim, state, listed = Claim(GPU, A, "a/stays", listed=True), None, []
    for at, kubelet, pods in [(0, 1, "a/stays a/ends"), (1, 2, ""), (2, 2, "a/stays"), (5, 2, "a/stays")]:
        listing = Listing(frozenset(pods.split()), (claim,) if pods else ())
        state = allocation_state.observe(
            state, KubeletSnapshot(at, kubelet, Checkpoint(1, (claim._replace(listed=False),)), listing)
        )
        listed.append(bool(allocation_state.holders(state, {}, {}).readmitting))
    assert listed == [False, True, True, False]


@pytest.mark.parametrize("is_recorded", [True, False])
@pytest.mark.parametrize(
    ("watched_before", "watched_after", "expected"),
    [
        pytest.param({"its-uid": "a/old"}, {"its-uid": "a/old"}, [A], id="it runs"),
        pytest.param({"its-uid": "a/old"}, None, [A], id="the watch is down"),
        pytest.param({}, {}, [A], id="the watch is behind"),
        pytest.param({"its-uid": "a/old"}, {}, [], id="it is gone"),
        pytest.param({"its-uid": "a/old"}, {"another": "a/old"}, [], id="it is replaced"),
    ],
)
def test_restarted_kubelet_is_shown_an_old_device_unless_its_pod_is_gone(
    is_recorded, watched_before, watched_after, expected
):
    claim = Claim(GPU, A, "its-uid", pod_uid="its-uid")
    listing = Listing(frozenset({"a/old"}), (Claim(GPU, A, "a/old", listed=True),))
    before = KubeletSnapshot(0, "first", Checkpoint(1, (claim,)), listing)
    after = KubeletSnapshot(1, "second", Checkpoint(2, (claim,) if is_recorded else ()), Listing())
    state = allocation_state.observe(None, before, live_pods=watched_before)
    holders = allocation_state.holders(
        allocation_state.observe(state, after, live_pods=watched_after), {}, {}
    )
    result = plan_of({"resources": {"defaultGpuName": "new"}}, holders=holders)
    assert offered(result) == {"new": 1}  # it is held either way
    assert [device.id for device in result.resources[GPU].devices()] == expected


def test_pending_allocation_outlasts_a_checkpoint_that_an_older_write_replaces():
    record, state = Claim(GPU, A, "an init container", mps=False), None
    allocations = {record._replace(holder="a pod being admitted"): 0.0}
    for version, (at, claims, pending) in enumerate([(0.1, [record], 1), (0.2, [], 1), (5, [record], 0)]):
        state = allocation_state.observe(
            state, KubeletSnapshot(at, "kubelet", Checkpoint(version, tuple(claims)), Listing())
        )
        allocations = allocation_state.still_pending(allocations, state)
        assert len(allocations) == pending


def test_unreadable_checkpoint_is_never_taken_for_an_idle_node():
    def offers(forms, listing=None, seconds=0.0):
        state = None
        for at in (0.0, seconds):
            snapshot = KubeletSnapshot(at, "kubelet", Checkpoint(1, None), listing)
            state = allocation_state.observe(state, snapshot)
        return offered(plan_of(named(ada="*4090"), holders=allocation_state.holders(state, {}, forms)))

    served_before = {each: ServedAs(GPU, each, each) for each in (A, B)}
    assert (offers({}), offers(served_before)) == ({}, {"gpu": 1})
    # PodResources omits init containers, so it counts alone only for a format that nvdp does not know.
    assert offers({}, Listing(frozenset({"a/pod"})), 5.0) == {}
    assert offers({}, Listing(frozenset({"a/pod"})), 10.0) == {"gpu": 1, "ada": 1}


def test_renamed_gpu_waits_for_its_holder_across_restarts_while_the_idle_one_switches(served):
    served.start({}).expect(gpu=2).admit("old")
    served.configure(named(ampere="*3090", ada="*4090"))
    served.expect(ada=1)
    eventually(served.reason, "held by default/old as nvidia.com/gpu")
    served.stop()
    (served.state / "served.json").unlink()
    served.start()
    served.kubelet.stop()
    served.kubelet.start()
    eventually(lambda: "ada" in served.offered())
    steadily(lambda: "ampere" not in served.offered())
    served.kubelet.end("old")
    served.expect(ampere=1, ada=1)


def test_allocate_refuses_what_the_plan_withholds_or_does_not_know(served):
    served.start({}).expect(gpu=2).admit("old")
    served.configure(shared(gpu=2))
    eventually(lambda: "held by" in served.reason())
    for device_id, code in {f"{uuid(0)}::0": "FAILED_PRECONDITION", "GPU-x": "INVALID_ARGUMENT"}.items():
        with pytest.raises(grpc.RpcError, match=f"(?s){code}.*{device_id}"):
            served.kubelet.plugin(GPU).Allocate(
                api.AllocateRequest(container_requests=[{"devices_ids": [device_id]}])
            )


def test_plan_from_names_the_pods_that_a_change_would_wait_for(served, command, tmp_path):
    served.start({}).expect(gpu=2).admit("old")
    (tmp_path / "new.yaml").write_text("sharing: {timeSlicing: {replicas: 2}}")
    files = ["--from", served.config, "--config-file", tmp_path / "new.yaml"]
    output = command("plan", *files, "--kubelet-socket", served.kubelet.paths.socket, "-o", "json")[1]
    assert [change["waitsFor"] for change in json.loads(output)["changes"]] == [["default/old"], []]


@pytest.mark.parametrize("device_ids", [{"0": ["a"], "1": ["b"]}, ["a", "b"]], ids=["by NUMA node", "flat"])
def test_checkpoint_gives_holders_and_what_they_were_handed(tmp_path, device_ids):
    answer = api.ContainerAllocateResponse(
        envs={"NVIDIA_IMEX_CHANNELS": "0,3", "CUDA_MPS_PIPE_DIRECTORY": "/"}
    )
    entry = {"PodUID": "u", "ContainerName": "c", "ResourceName": GPU, "DeviceIDs": device_ids}
    entry["AllocResp"] = base64.b64encode(answer.SerializeToString()).decode()
    (tmp_path / "file").write_text(json.dumps({"Data": {"PodDeviceEntries": [entry]}}))
    claims = checkpoint.read(tmp_path / "file").claims
    assert [(c.device_id, c.mps, c.channels) for c in claims] == [("a", True, (0, 3)), ("b", True, (0, 3))]


@pytest.mark.parametrize("text", ["", "[]", '{"Data": {}}', '{"Data": {"PodDeviceEntries": [1]}}'])
def test_strange_checkpoint_is_unreadable_rather_than_empty(tmp_path, text):
    (tmp_path / "file").write_text(text)
    assert checkpoint.read(tmp_path / "file").claims is None
