"""The API server never costs availability, as the running daemon shows it."""

import time
from itertools import pairwise

import pytest

from tests.support.api_node import NODE
from tests.support.api_server import DOWN
from tests.support.configs import shared
from tests.support.waiting import eventually, steadily

SWITCHES = ("--fence", "--publish-status", f"--node-name={NODE}")
LIMIT_SECONDS = 1.5
TROUBLES = {
    "down": {"status": DOWN},
    "slow": {"is_slow": True},
    "403": {"status": 403},
    "409": {"status": 409},
    "429": {"status": 429, "retry_after": 2},
    "410": {"status": 410},
}


def warnings_of(process):
    return [line for line in process.log().splitlines() if " warning " in line]


@pytest.mark.parametrize("trouble", TROUBLES.values(), ids=TROUBLES)
def test_admission_an_edit_a_fault_and_sigterm_go_on(served, gpus, node_server, process, trouble):
    node_server.fail(**trouble)
    process.start(shared(gpu=3), *SWITCHES, f"--fence-timeout={LIMIT_SECONDS}")
    served.expect(gpu=6)

    edited_at = time.monotonic()
    process.configure(shared(gpu=2))
    served.expect(gpu=4)
    if trouble.get("status") in (None, 409, 429):  # the server is there, so the fence is given its time
        assert time.monotonic() - edited_at >= LIMIT_SECONDS
    assert served.admit("job")
    gpus.xid(1, 79)
    served.expect(gpu=2)

    process.process.terminate()
    assert process.process.wait(LIMIT_SECONDS + 4) == 0
    if "retry_after" in trouble:
        patches = node_server.made("patch nodes/status")
        assert all(later.at - earlier.at >= 2 for earlier, later in pairwise(patches))


def test_fault_does_not_wait_behind_a_fence_that_cannot_be_proved(served, gpus, node_server, process):
    process.start(shared(gpu=3), *SWITCHES, "--fence-timeout=600")
    served.expect(gpu=6)
    node_server.fail(is_slow=True)
    node_server.requests.clear()
    process.configure(shared(gpu=2))
    eventually(lambda: any("'0'" in str(request.body) for request in node_server.writes()))
    gpus.xid(1, 79)
    served.expect(gpu=3)
    steadily(served.offered, {"gpu": 3})

    node_server.recover()
    served.expect(gpu=2)
    eventually(node_server.counts, {"gpu": "2"})
    eventually(lambda: node_server.condition("GPUsHealthy").get("status"), "False")


def test_missing_right_is_logged_once_with_the_value_to_set(served, node_server, process):
    node_server.fail(403, only="list pods")
    process.start(shared(gpu=3), *SWITCHES, "--fence-timeout=600")
    served.expect(gpu=6)
    process.configure(shared(gpu=2))
    served.expect(gpu=4)
    assert len(node_server.made("list pods")) > 1
    cause, effect = warnings_of(process)
    assert "may not list pods; set the chart value fence.enabled=true" in cause
    assert "the change goes ahead" in effect
    assert [detail["code"] for detail in process.status()["warningDetails"]] == ["ApiForbidden"]


def test_idle_daemon_writes_nothing_through_a_410_and_sigterm_closes_the_node(served, node_server, process):
    process.start({}, *SWITCHES)
    eventually(node_server.counts, {"gpu": "2"})
    eventually(
        lambda: node_server.annotation().get("resources", {}).get("nvidia.com/gpu", {}).get("healthy"), 2
    )
    eventually(lambda: len(node_server.watching("nodes")), 1)
    node_server.requests.clear()
    served.admit("job")
    node_server.send_to_watches({"type": "ERROR", "object": {"kind": "Status", "code": 410}}, "nodes")
    eventually(lambda: len(node_server.made("watch nodes")), 1)
    steadily(node_server.writes, [])
    assert warnings_of(process) == []

    process.process.terminate()
    eventually(node_server.counts, {"gpu": "0"})
    assert process.process.wait(19) == 0
    assert node_server.annotation()["stopped"] is True
