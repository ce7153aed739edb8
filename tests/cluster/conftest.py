import pytest

from nvdp.kube.client.own_node import OwnNode
from nvdp.support.workers import Workers
from tests.cluster.node_api import NODE, NodeApi


@pytest.fixture
def node_api(tmp_path, monkeypatch):
    with NodeApi(tmp_path) as server:
        monkeypatch.setenv("KUBECONFIG", str(server.kubeconfig))
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield server


@pytest.fixture
def workers():
    workers = Workers()
    yield workers
    workers.stop()
    assert workers.failures() == []


@pytest.fixture
def own_node(node_api, workers):
    return OwnNode(NODE, workers)
