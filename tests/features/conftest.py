import pytest

from tests.support.api_node import NodeApi, NodeApiServer


@pytest.fixture
def node_api():
    return NodeApi()


@pytest.fixture
def node_server(tmp_path, monkeypatch):
    with NodeApiServer(tmp_path / "kubeconfig") as server:
        monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server
