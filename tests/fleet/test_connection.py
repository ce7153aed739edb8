"""The connection where the user has no kubectl. tests/e2e/test_kubeconfigs.py has the one through kubectl."""

import json
import sys

import pytest


@pytest.fixture(autouse=True)
def no_kubectl(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))


def test_failures_say_what_to_do(api, command, monkeypatch):
    assert command("usage", "--context=x") == (2, "", 'error: no context "x"; the kubeconfig has test\n')
    assert "give --kubeconfig or set KUBECONFIG" in command("usage", "--kubeconfig=/absent")[2]
    api.token = "another"
    assert command("usage") == (1, "", "error: the API server says: no; log in again\n")
    for name in [name for name in sys.modules if name.startswith("nvdp.kube.client")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, "lightkube", None)
    assert "needs nvdp's `cluster` extra" in command("usage")[2]


@pytest.mark.parametrize(
    ("part", "key", "value"),
    [
        ("user", "as", "someone"),
        ("user", "auth-provider", {"name": "oidc", "config": {}}),
    ],
)
def test_field_that_only_kubectl_honours_is_refused_and_not_skipped(api, command, part, key, value):
    config = json.loads(api.kubeconfig.read_text())
    config[f"{part}s"][0][part][key] = value
    api.kubeconfig.write_text(json.dumps(config))
    status, _, errors = command("usage")
    assert (status, api.requests) == (2, [])
    assert f"has {key}, which only kubectl honours; put kubectl on PATH" in errors


def test_several_files_need_kubectl_but_absent_ones_do_not_count(api, command, tmp_path, monkeypatch):
    monkeypatch.setenv("KUBECONFIG", f"{tmp_path}/other:{api.kubeconfig}")
    assert command("usage")[0] == 0
    (tmp_path / "other").write_text("{}")
    assert "KUBECONFIG lists several files" in command("usage")[2]


@pytest.mark.parametrize("text", ["", "[]", "users: [{token: secret", "clusters: 3", "\0"])
def test_broken_kubeconfig_is_an_error_that_quotes_no_secret(api, command, text):
    api.kubeconfig.write_text(text)
    status, _, errors = command("usage")
    assert (status, "cannot use the kubeconfig" in errors, "secret" in errors) == (2, True, False)


def test_server_that_has_gone_is_named(api, command):
    api.shutdown()
    status, _, errors = command("usage")
    assert (status, f"cannot reach the API server at http://127.0.0.1:{api.server_port}" in errors) == (
        1,
        True,
    )
