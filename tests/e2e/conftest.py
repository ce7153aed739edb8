"""The tests of one file share a cluster. Each leaves it with no pod and no plugin."""

import shutil

import pytest

from tests.e2e.rig import (
    ON_OLD_KUBELET,
    SOCKETS,
    ClusterNode,
    allocatable,
    cluster_file,
    kubectl,
    parked_pod,
    restart_kubelet_with,
)
from tests.support.plugin import Plugin
from tests.support.waiting import eventually


@pytest.fixture(scope="session")
def node():
    return ClusterNode(cluster_file("driver"))


@pytest.fixture(autouse=True)
def plugin(node, tmp_path):
    plugin = Plugin(tmp_path, node.env)
    yield plugin
    print(plugin.log())
    plugin.kill()
    if ON_OLD_KUBELET:
        last = parked_pod("last", {})  # or the next test would find this one's pod in the checkpoint
        eventually(lambda: "startTime" in last.status())
    shutil.rmtree(SOCKETS / "nvdp", ignore_errors=True)  # its cordons and last good config
    kubectl("delete", "pods,resourcequotas", "--all", "--all-namespaces")
    eventually(allocatable, {})
    assert "Traceback" not in plugin.log()


@pytest.fixture
def default_timings():
    """The kubelet updates the Node every 10 s, as on real clusters, and not every second."""
    quick = cluster_file("kubelet.yaml").read_text()
    default = quick.replace("nodeStatusUpdateFrequency: 1s\n", "")
    assert default != quick
    restart_kubelet_with(default)
    yield
    restart_kubelet_with(quick)
