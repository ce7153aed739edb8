"""Sockets, registration, and the daemon as a process."""

import json
import signal
import socket

import pytest

from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from tests.support.configs import named, shared
from tests.support.gpu_node import NO_DRIVER, uuid
from tests.support.served import free_address
from tests.support.waiting import eventually, steadily


def registrations(served):
    return [each.resource_name.removeprefix("nvidia.com/") for each in served.kubelet.registrations]


def test_each_name_answers_all_five_calls(served):
    served.start(named(rtx4090="*RTX*4090*") | shared(rtx4090=10, gpu=20)).expect(rtx4090=10, gpu=20)
    assert served.admit("a", "rtx4090").envs == {"NVIDIA_VISIBLE_DEVICES": uuid(1)}
    plugin = served.kubelet.plugin("nvidia.com/gpu")
    assert plugin.GetDevicePluginOptions(api.Empty()).get_preferred_allocation_available
    assert plugin.PreStartContainer(api.PreStartContainerRequest()).ByteSize() == 0


@pytest.mark.parametrize("harm", ["socket", "stream"])
def test_lost_socket_or_stream_renews_that_name_alone_on_a_fresh_path(served, harm):
    served.start(named(ada="*4090")).expect(gpu=1, ada=1)
    if harm == "socket":
        next(served.kubelet.paths.folder.glob("nvdp-ada-*")).unlink()
    else:
        served.kubelet.channels["nvidia.com/ada"].close()
    eventually(lambda: registrations(served)[2:], ["ada"])
    served.expect(gpu=1, ada=1)
    assert len({each.endpoint for each in served.kubelet.registrations}) == 3


def test_absent_kubelet_is_waited_for_and_a_restarted_one_found(served, caplog):
    served.kubelet.stop()
    served.start({}, metrics_address=free_address())
    eventually(lambda: "waiting for the kubelet" in caplog.text)
    assert (served.get("/healthz")[0], served.get("/readyz")[0]) == (200, 503)
    for _ in range(2):
        served.kubelet.stop()
        served.kubelet.start()
        served.expect(gpu=2)
    eventually(lambda: served.get("/readyz"), (200, "ok\n"))


def test_names_that_differ_only_in_domain_or_past_a_sockets_length_are_all_served(served):
    first, second = (f"{domain}.io/{'n' * 63}" for domain in "ab")
    served.start(named(**{first: "*3090", second: "*4090"})).expect(**{first: 1, second: 1})


def test_sigterm_ends_it_cleanly_even_with_a_hung_driver_and_sighup_does_not(served, gpus, process):
    process.start({}, "--log-format=json")
    served.expect(gpu=2)
    process.process.send_signal(signal.SIGHUP)
    gpus.state.hung = 1
    steadily(served.offered, {"gpu": 2}, 2.5)
    process.process.terminate()
    assert process.process.wait(20) == 0
    assert not list(served.kubelet.paths.folder.glob("nvdp-*"))
    assert json.loads(process.log().splitlines()[-1])["message"] == "stopped"


def test_second_daemon_waits_for_the_first(served, process):
    served.start({}).expect(gpu=2)
    process.start(shared(gpu=2))
    eventually(lambda: "another nvdp still serves" in process.log())
    assert registrations(served) == ["gpu"]
    served.daemon.stop()
    served.expect(gpu=4)


def test_bad_config_exits_with_2_and_no_driver_with_1(gpus, process):
    assert process.start("sharing: [oops").process.wait(20) == 2
    gpus.state.init_error = NO_DRIVER
    assert process.start({}).process.wait(20) == 1
    assert "set failOnInitError: false" in process.log()


def preferred(served, *indices):
    asked = api.ContainerPreferredAllocationRequest(available_deviceIDs=map(uuid, indices), allocation_size=1)
    request = api.PreferredAllocationRequest(container_requests=[asked])
    return (
        served.kubelet.plugin("nvidia.com/gpu")
        .GetPreferredAllocation(request)
        .container_responses[0]
        .deviceIDs
    )


def test_held_gpu_that_the_kubelet_lists_as_available_is_avoided_but_not_once_its_pod_has_ended(served):
    served.start({}).expect(gpu=2)
    (best,) = preferred(served, 0, 1)
    assert served.admit("holder").envs["NVIDIA_VISIBLE_DEVICES"] == best
    assert best not in preferred(served, 0, 1)
    eventually(lambda: ["default/holder"] in [device["holders"] for device in served.status()["devices"]])
    assert best not in preferred(served, 0, 1)
    assert preferred(served, int(best[-1])) == [best]
    served.kubelet.end("holder")
    assert preferred(served, 0, 1) == [best]


@pytest.mark.parametrize("is_noticed", [True, False], ids=["once it is noticed", "just before the end"])
def test_list_of_a_stock_plugin_that_starts_beside_nvdp_is_never_overwritten(served, is_noticed):
    served.start({}).expect(gpu=2)
    sent = len(served.kubelet.lists["nvidia.com/gpu"])
    with socket.socket(socket.AF_UNIX) as stock:
        stock.bind(str(served.kubelet.paths.folder / "nvidia-gpu.sock"))
        stock.listen(100)
        if is_noticed:
            eventually(lambda: "another device plugin" in served.reason())
            served.configure(named(new="*"))
            eventually(lambda: list(served.status()["resources"]), ["nvidia.com/new"])
        served.stop()
    assert len(served.kubelet.lists["nvidia.com/gpu"]) == sent
