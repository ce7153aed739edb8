"""The kubeconfigs that companies hand out, through the real kubectl and against the real API server."""

import json
import ssl
import sys
from urllib.parse import urlsplit

import pytest

from tests.e2e.rig import kubectl, run
from tests.kube.test_credentials import proxy_to
from tests.support.api_server import ApiServer
from tests.support.plugin import nvdp


class Kubeconfig:
    """A copy of the cluster's own, to edit."""

    def __init__(self, folder):
        self.file = folder / "kubeconfig"
        self.document = json.loads(kubectl("config", "view", "--flatten", "--minify", "-o", "json"))
        self.cluster = self.document["clusters"][0]["cluster"]
        self.user = self.document["users"][0]["user"]

    def usage(self, *other_files):
        self.file.write_text(json.dumps(self.document))
        return nvdp("usage", KUBECONFIG=":".join(map(str, [*other_files, self.file])))

    def log_in_with(self, program):
        command = {"command": sys.executable, "args": ["-c", program], "provideClusterInfo": True}
        self.user.clear()
        self.user["exec"] = command | {
            "apiVersion": "client.authentication.k8s.io/v1",
            "interactiveMode": "Never",
        }


@pytest.fixture
def config(tmp_path):
    return Kubeconfig(tmp_path)


def works(result):
    return (result.returncode, result.stderr) == (0, "") and result.stdout.startswith("RESOURCE")


def test_proxy_url_and_tls_server_name(config):
    real = urlsplit(config.cluster["server"])
    requests = []
    with proxy_to((real.hostname, real.port or 443), requests) as url:
        config.cluster |= {"proxy-url": url, "server": "https://api.invalid"}
        refused = config.usage()
        assert (refused.returncode, "not api.invalid" in refused.stderr) == (1, True)
        config.cluster["tls-server-name"] = "kubernetes"
        assert works(config.usage())
    assert requests[-1] == ["CONNECT", "api.invalid:443"]


def test_impersonation(config):
    config.user["as"] = "somebody"
    assert "not allowed to list nodes" in config.usage().stderr
    config.user["as-groups"] = ["system:masters"]
    assert works(config.usage())


def test_oidc_auth_provider(config):
    """A service account's token is a signed JWT, as an ID token is. The refusal shows that it logged in."""
    kubectl("create", "serviceaccount", "oidc")
    settings = {"client-id": "kubernetes", "idp-issuer-url": config.cluster["server"]}
    settings["id-token"] = kubectl("create", "token", "oidc").strip()
    config.user.clear()
    config.user["auth-provider"] = {"name": "oidc", "config": settings}
    assert "not allowed to list nodes" in config.usage().stderr
    kubectl(
        "create", "clusterrolebinding", "oidc", "--clusterrole=cluster-admin", "--serviceaccount=default:oidc"
    )
    try:
        assert works(config.usage())
    finally:
        kubectl("delete", "clusterrolebinding/oidc", "serviceaccount/oidc")


def test_exec_plugin_gets_the_cluster_and_runs_once(config, tmp_path):
    config.log_in_with(f"""
import json, os
info = json.loads(os.environ["KUBERNETES_EXEC_INFO"])
print(info["spec"]["cluster"]["server"], file=open({str(tmp_path / "logins")!r}, "a"))
print(json.dumps(info | {{"status": {{"token": {config.user["token"]!r}}}}}))
""")
    assert works(config.usage())
    assert (tmp_path / "logins").read_text().split() == [config.cluster["server"]]


def test_exec_plugin_that_fails_is_heard(config):
    config.log_in_with("raise SystemExit('the session has expired')")
    result = config.usage()
    assert (result.returncode, "the session has expired" in result.stderr) == (1, True)
    assert "Traceback" not in result.stderr


def test_exec_plugin_that_returns_a_client_certificate(config, tmp_path):
    """The test cluster takes no certificates, so a stand-in server demands one."""
    certificate = tmp_path / "certificate"
    key = tmp_path / "key"
    subject = ["-subj", "/CN=test", "-addext", "subjectAltName=IP:127.0.0.1"]
    run(
        "openssl",
        "req",
        "-x509",
        "-newkey",
        "rsa:2048",
        "-nodes",
        *subject,
        "-out",
        certificate,
        "-keyout",
        key,
    )
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=certificate)
    tls.load_cert_chain(certificate, key)
    tls.verify_mode = ssl.CERT_REQUIRED
    with ApiServer(tmp_path / "unused", tls=tls) as server:
        config.cluster.clear()
        config.cluster["server"] = f"https://127.0.0.1:{server.server_port}"
        config.cluster["certificate-authority"] = str(certificate)
        config.user["token"] = server.token
        assert config.usage().returncode == 1
        status = {"clientCertificateData": certificate.read_text(), "clientKeyData": key.read_text()}
        answer = {"apiVersion": "client.authentication.k8s.io/v1", "kind": "ExecCredential"}
        config.log_in_with(f"print({json.dumps(answer | {'status': status | {'token': server.token}})!r})")
        assert works(config.usage())


def test_kubeconfigs_merge_and_their_paths_are_relative_to_each_file(config, tmp_path):
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/token").write_text(config.user["token"])
    user = {"name": config.document["users"][0]["name"], "user": {"tokenFile": "token"}}
    (tmp_path / "mine/config").write_text(json.dumps({"clusters": None, "users": [user]}))
    config.user["token"] = "expired"
    assert "log in again" in config.usage().stderr
    assert works(config.usage(tmp_path / "mine/config"))


def test_unknown_context_is_named():
    result = nvdp("usage", "--context=absent")
    assert (result.returncode, "absent" in result.stderr) == (2, True)
