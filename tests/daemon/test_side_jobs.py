"""Whatever fails outside admission, the GPUs stay on offer, and `nvdp status` says what failed."""

import json
import logging
import socket
import sys
from contextlib import ExitStack, suppress

import pytest

from nvdp.daemon import control_socket
from nvdp.support.sockets import MOST_CONNECTIONS
from tests.support.configs import shared, swap_config_map
from tests.support.served import free_address
from tests.support.waiting import eventually


def connect(address):
    host, port = address.split(":")
    return socket.create_connection((host, int(port)), timeout=20)


def warnings_of(served):
    return "\n".join(served.status()["warnings"])


def test_idle_metrics_clients_lock_out_no_probe(served):
    address = free_address()
    served.start({}, metrics_address=address).expect(gpu=2)
    with ExitStack() as stack:
        clients = [stack.enter_context(connect(address)) for _ in range(3 * MOST_CONNECTIONS)]
        assert served.get("/healthz") == (200, "ok\n")
        assert clients[0].recv(1) == b""
        assert served.admit("job")


@pytest.mark.parametrize(("header_bytes", "is_answered"), [(32 << 10, True), (1 << 20, False)])
def test_http_request_has_room_for_a_token_but_not_without_end(served, header_bytes, is_answered):
    address = free_address()
    served.start({}, metrics_address=address).expect(gpu=2)
    answer = b""
    with connect(address) as client, suppress(ConnectionError):
        client.sendall(b"GET /healthz HTTP/1.0\r\nAuthorization: " + b"x" * header_bytes + b"\r\n\r\n")
        answer = client.recv(100)
    assert answer.startswith(b"HTTP/1.0 200") == is_answered
    assert served.get("/healthz")[0] == 200


def test_metrics_port_that_is_in_use_is_taken_once_it_is_free(served):
    with socket.create_server(("127.0.0.1", 0)) as other:
        served.start({}, metrics_address=f"127.0.0.1:{other.getsockname()[1]}").expect(gpu=2)
        eventually(lambda: "choose another --metrics-address" in warnings_of(served))

    def is_served():
        with suppress(OSError):
            return served.get("/healthz")[0] == 200
        return False

    eventually(is_served)


@pytest.mark.parametrize(
    "line",
    [
        b"",
        b"\xff\xfe",
        b"[]",
        b"[" * 50_000,
        b'{"command": "reboot"}',
        b'{"command": "clear"}',
        b'{"command": "clear", "gpu": 7}',
        b'{"command": "release", "seconds": -1}',
    ],
    ids=lambda line: repr(line[:40]),
)
def test_malformed_control_request_gets_an_error(served, line):
    served.start({}).expect(gpu=2)
    eventually((served.state / control_socket.SOCKET).exists)
    with socket.socket(socket.AF_UNIX) as client:
        client.connect(str(served.state / control_socket.SOCKET))
        client.sendall(line + b"\n")
        assert "does not know this request" in json.loads(client.recv(1000))["error"]
    assert (
        control_socket.ask(served.state, control_socket.Status())["resources"]["nvidia.com/gpu"]["healthy"]
        == 2
    )


def test_config_that_comes_to_need_the_missing_cluster_extra_costs_a_warning(served, monkeypatch):
    for name in [name for name in sys.modules if name.startswith(("nvdp.kube.client", "nvdp.features"))]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "lightkube", None)
    folder = served.config.parent
    swap_config_map(folder, {"only": shared(gpu=2)})
    served.start(config_path=folder, node_name="node-1").expect(gpu=4)
    swap_config_map(folder, {"only": shared(gpu=2), "other": {}})
    eventually(lambda: "`cluster` extra" in warnings_of(served))
    assert served.expect(gpu=4).admit("job")


def test_debug_log_shows_what_woke_each_pass_and_each_call(served, caplog):
    caplog.set_level(logging.DEBUG, "nvdp")
    served.start({}).expect(gpu=2).admit("job")
    served.configure(shared(gpu=2))
    for words in ("woken by the start", "the config file", "called ListAndWatch", "called Allocate: OK"):
        eventually(lambda words=words: words in caplog.text)
