"""The tests of one file share a cluster. Each leaves it with no pod and no plugin."""

import json
import shutil

import pytest

from tests import PROJECT
from tests.e2e.charts import STOCK_NAMESPACE, values_for
from tests.e2e.rig import (
    ON_OLD_KUBELET,
    SOCKETS,
    ClusterNode,
    allocatable,
    cluster_file,
    kubectl,
    namespace,
    parked_pod,
    restart_kubelet_with,
    run,
)
from tests.support.gpu_node import T4, uuid
from tests.support.plugin import Plugin
from tests.support.waiting import eventually

DISCOVERY_LABELS = {"product": "Tesla-T4", "count": 2, "memory": 15360, "replicas": 1}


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


@pytest.fixture
def stock_release(node, default_timings):
    """Its values are ones that nvdp's chart takes too, since the runbook and the tutorial reuse them."""
    node.plug(T4, T4)
    stand_in = {
        "program": str(PROJECT / "tests/support/plain_plugin.py"),
        "deviceIDs": f"{uuid(0)},{uuid(1)}",
    }
    values = json.dumps(values_for(node) | {"podAnnotations": stand_in})
    kubectl("label", "node/node-1", *(f"nvidia.com/gpu.{k}={v}" for k, v in DISCOVERY_LABELS.items()))
    chart = PROJECT / "tests/e2e/stock_chart"
    run("helm", "install", "nvdp", chart, "-n", namespace(STOCK_NAMESPACE), "-f", "-", stdin=values)
    eventually(allocatable, {"gpu": 2}, 60)
    yield
    print(kubectl("-n", STOCK_NAMESPACE, "logs", "-l", "app.kubernetes.io/instance=nvdp", "--tail=40"))
    run("helm", "uninstall", "nvdp", "-n", STOCK_NAMESPACE)
    kubectl("label", "node/node-1", *(f"nvidia.com/gpu.{key}-" for key in DISCOVERY_LABELS))
    kubectl("uncordon", "node-1")
    shutil.rmtree("/run/nvdp", ignore_errors=True)
