"""What a kubeconfig or a pod's account can say, for a command with no kubectl and for a program."""

import select
import socket
import ssl
import subprocess
import threading
from contextlib import contextmanager, suppress
from socketserver import StreamRequestHandler, ThreadingTCPServer

import pytest

from nvdp.kube.client.api import NODES, ApiFailure
from nvdp.kube.client.program import Client
from nvdp.kube.purpose import Purpose
from tests.support.api_server import ApiServer, node
from tests.support.virtual_time import VirtualWorkers

PURPOSE = Purpose("do the job", "job.enabled=true")


def get_node(client=None):
    return (client or Client(VirtualWorkers())).api(PURPOSE).get(NODES, None, "n").name


def certificate(folder, name, *flags):
    """With an empty config, openssl adds no keyUsage."""
    request = ["openssl", "req", "-x509", "-config", "/dev/null", "-nodes", "-subj", f"/CN={name}"]
    key = ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:P-256", "-keyout", folder / f"{name}.key"]
    subprocess.run([*request, *key, "-out", folder / name, *flags], check=True, capture_output=True)
    return folder / name


@pytest.fixture
def strict_python(monkeypatch):
    """Every Python checks certificates as 3.13 does."""
    create = ssl.create_default_context

    def create_strict(*arguments, **keywords):
        context = create(*arguments, **keywords)
        context.verify_flags |= ssl.VERIFY_X509_STRICT
        return context

    monkeypatch.setattr(ssl, "create_default_context", create_strict)


@contextmanager
def proxy_to(address, requests):
    """An HTTP proxy that tunnels to this one address, whatever it is asked for."""

    class Tunnel(StreamRequestHandler):
        def handle(self):
            requests.append(self.rfile.readline().decode().split()[:2])
            while self.rfile.readline().strip():
                pass
            self.wfile.write(b"HTTP/1.1 200 OK\r\n\r\n")
            with socket.create_connection(address) as server, suppress(ConnectionError):
                peers = {server: self.connection, self.connection: server}
                while data := (ready := select.select(list(peers), [], [])[0][0]).recv(65536):
                    peers[ready].sendall(data)

    with ThreadingTCPServer(("127.0.0.1", 0), Tunnel) as proxy:
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{proxy.server_address[1]}"
        proxy.shutdown()


@pytest.fixture
def tls_api(tmp_path, monkeypatch):
    """Its certificate is for 127.0.0.1 and "kubernetes", from the CA in the file "a" and not that in "b"."""
    ca, _ = (certificate(tmp_path, name, "-addext", "basicConstraints=critical,CA:TRUE") for name in "ab")
    signed = ("-CA", ca, "-CAkey", f"{ca}.key", "-addext", "subjectAltName=IP:127.0.0.1,DNS:kubernetes")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate(tmp_path, "server", *signed), tmp_path / "server.key")
    monkeypatch.setenv("KUBECONFIG", str(tmp_path / "kubeconfig"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with ApiServer(tmp_path / "kubeconfig", tls, nodes=[node("n", gpu=1)]) as api:
        yield api


def test_ca_with_no_key_usage_is_trusted_and_no_other(strict_python, tls_api, command):
    server = {"server": f"https://127.0.0.1:{tls_api.server_port}"}
    tls_api.write_kubeconfig(server | {"certificate-authority": "a"})
    assert (command("usage")[::2], get_node()) == ((0, ""), "n")
    tls_api.write_kubeconfig(server | {"certificate-authority": "b"})
    assert "CERTIFICATE_VERIFY_FAILED" in command("usage")[2]
    with pytest.raises(ApiFailure, match="CERTIFICATE_VERIFY_FAILED"):
        get_node()


def test_proxy_url_and_tls_server_name_are_honoured(tls_api, command):
    requests = []
    with proxy_to(("127.0.0.1", tls_api.server_port), requests) as url:
        cluster = {"server": "https://api.invalid", "certificate-authority": "a", "proxy-url": url}
        tls_api.write_kubeconfig(cluster)
        with pytest.raises(ApiFailure, match=r"not valid for 'api\.invalid'"):
            get_node()
        tls_api.write_kubeconfig(cluster | {"tls-server-name": "kubernetes"})
        assert (command("usage")[::2], get_node()) == ((0, ""), "n")
    assert requests == [["CONNECT", "api.invalid:443"]] * 3


def test_replaced_token_is_used_before_the_old_one_is_ever_refused(api, tmp_path):
    api.objects["nodes"] = [node("n")]
    api.write_kubeconfig(user={"tokenFile": "token"})
    client = Client(VirtualWorkers())
    for api.token in ("first", "second"):
        (tmp_path / "token").write_text(f"{api.token}\n")
        assert get_node(client) == "n"
    assert len(api.requests) == 2


def test_program_refuses_to_act_as_another_user_than_the_kubeconfig_names(api):
    api.write_kubeconfig(user={"token": api.token, "as": "someone"})
    with pytest.raises(ApiFailure, match="the kubeconfig has as, which only kubectl honours; give one with"):
        get_node()
    assert api.requests == []
