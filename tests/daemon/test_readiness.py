"""When nvdp lets systemd start the kubelet."""

import socket

import pytest

from nvdp.daemon import readiness
from nvdp.reporting.view import View
from tests.support.configs import named
from tests.support.reconciled import Reconciled
from tests.support.virtual_time import VirtualWorkers


@pytest.fixture(params=["a path", "an abstract name"])
def told(request, folder, monkeypatch):
    """What systemd has been told since the last call."""
    address = ("" if request.param == "a path" else "@") + str(folder / "notify")
    monkeypatch.setenv("NOTIFY_SOCKET", address)
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(address.replace("@", "\0"))

        def read():
            try:
                return systemd.recv(100, socket.MSG_DONTWAIT)
            except BlockingIOError:
                return None

        yield read


def before_the_kubelet(node):
    return node.reconciler.view._replace(registered=frozenset())


def test_systemd_is_told_once_and_as_soon_as_there_is_a_plan(told, tmp_path):
    views = [View()]
    workers = VirtualWorkers()
    readiness.notify_when_ready(workers, lambda: views[-1])
    workers.advance(5)
    assert told() is None
    views.append(before_the_kubelet(Reconciled(tmp_path).start({})))
    workers.advance(0.2)
    assert told() == b"READY=1"
    workers.advance(600)
    assert told() is None


def test_sick_driver_holds_the_kubelet_up_for_half_a_minute(told, tmp_path, caplog):
    node = Reconciled(tmp_path)
    node.driver.problem = "the driver is not loaded"
    view = before_the_kubelet(node.start({"flags": {"failOnInitError": False}}))
    workers = VirtualWorkers()
    readiness.notify_when_ready(workers, lambda: view)
    workers.advance(29.5)
    assert told() is None
    workers.advance(1)
    assert told() == b"READY=1"
    assert "still waits for the driver" in caplog.text


def test_mig_layout_is_awaited_since_the_old_pods_need_its_slices(tmp_path):
    config = {"flags": {"migStrategy": "mixed"}, "partitioning": {"mig": {"a100.40gb": "1g.5gb"}}}
    node = Reconciled(tmp_path, "a100-t4").start(config)
    while node.driver.change:
        assert "MIG layout" in readiness.awaited(before_the_kubelet(node))
        assert readiness.awaited(node.reconciler.view) is None  # a kubelet that runs waits for nothing
        node.driver.finish_change()
        node.run()
    assert node.driver.changed
    assert readiness.awaited(before_the_kubelet(node)) is None


def test_holder_is_not_awaited_since_only_the_kubelet_can_end_it(tmp_path):
    node = Reconciled(tmp_path).start({})
    node.admit("job")
    assert "HeldByPod" in node.edit(named(card="*")).codes()
    assert readiness.awaited(before_the_kubelet(node)) is None
