import pytest

from tests.controller.webhook.cluster import Cluster


@pytest.fixture
def cluster():
    """Four T4s and four A100s, and a team that is assigned both, T4s first."""
    cluster = Cluster()
    cluster.node("small", "t4=4", {"zone": "a"}, cpu=8)
    cluster.node("large", "a100=4", {"zone": "b"})
    cluster.quota("gpu-t4=4 gpu-a100=4")
    return cluster
