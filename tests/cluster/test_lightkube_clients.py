"""An old cluster's CA, and a busy API server."""

import json
import ssl
import subprocess
from types import SimpleNamespace

import pytest

from nvdp.kube.client import lightkube_clients
from nvdp.kube.client.own_node import ApiFailure, Feature, OwnNode
from tests.support.api_server import ApiServer, node
from tests.support.virtual_time import VirtualWorkers

FEATURE = Feature("do the job", "job.enabled=true")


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


def test_ca_with_no_key_usage_is_trusted_and_no_other(strict_python, tmp_path, monkeypatch, command):
    ca, other = (certificate(tmp_path, name, "-addext", "basicConstraints=critical,CA:TRUE") for name in "ab")
    signed = ("-CA", ca, "-CAkey", f"{ca}.key", "-addext", "subjectAltName=IP:127.0.0.1")
    tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    tls.load_cert_chain(certificate(tmp_path, "server", *signed), tmp_path / "server.key")
    for name, value in {
        "KUBECONFIG": tmp_path / "kubeconfig",
        "PATH": tmp_path,
        "no_proxy": "127.0.0.1",
    }.items():
        monkeypatch.setenv(name, str(value))

    with ApiServer(tmp_path / "kubeconfig", tls, nodes=[node("n", gpu=1)]) as api:

        def trust(authority):
            config = json.loads(api.kubeconfig.read_text())
            cluster = {
                "server": f"https://127.0.0.1:{api.server_port}",
                "certificate-authority": str(authority),
            }
            api.kubeconfig.write_text(json.dumps(config | {"clusters": [{"name": "c", "cluster": cluster}]}))

        trust(ca)
        assert command("usage")[::2] == (0, "")
        assert OwnNode("n", VirtualWorkers()).get(FEATURE).name == "n"
        trust(other)
        assert "CERTIFICATE_VERIFY_FAILED" in command("usage")[2]
        with pytest.raises(ApiFailure, match="CERTIFICATE_VERIFY_FAILED"):
            OwnNode("n", VirtualWorkers()).get(FEATURE)


@pytest.mark.parametrize(("busy_times", "status", "pauses"), [(3, 0, 3), (99, 1, 10)])
def test_command_obeys_retry_after_and_goes_on(node_api, command, monkeypatch, busy_times, status, pauses):
    slept = []

    def sleep(seconds):
        slept.append(seconds)
        if len(slept) == busy_times:
            node_api.recover()

    monkeypatch.setattr(lightkube_clients, "time", SimpleNamespace(sleep=sleep))
    node_api.fail(429, only="list pods", retry_after=7)
    seen, _, errors = command("cleanup", "--dry-run")
    assert (seen, slept, "is busy" in errors) == (status, [7] * pauses, bool(status))
    assert len(node_api.made("list nodes")) == 1
