"""The one-node tests of a file share a cluster, and each leaves it with no pod and no plugin.

A test that uses `fleet` has a cluster of three nodes to itself, and need not clean up.
"""

import json
import shutil

import pytest

from tests import PROJECT
from tests.e2e.charts import ONE_CONTROLLER, STOCK_NAMESPACE
from tests.e2e.rig import (
    ON_OLD_KUBELET,
    SOCKETS,
    ClusterNode,
    allocatable,
    at_default_timings,
    cluster_file,
    kubectl,
    namespace,
    parked_pod,
    run,
)
from tests.e2e.three_nodes import PLAIN_OFFER, VALUES, GpuFleet
from tests.support.plugin import Plugin
from tests.support.waiting import eventually


@pytest.fixture(scope="session")
def node():
    return ClusterNode(cluster_file("driver"))


@pytest.fixture(autouse=True)
def _clean_single_node(request):
    if "fleet" not in request.fixturenames:
        request.getfixturevalue("plugin")


@pytest.fixture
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
    with at_default_timings():
        yield


@pytest.fixture
def fleet():
    """Three nodes with different cards and no plugin yet. A test that names this gets such a cluster."""
    fleet = GpuFleet()
    yield fleet
    logs = fleet.plugin_logs()
    print(logs)
    assert "Traceback" not in logs


@pytest.fixture
def stock_release(fleet):
    """Its values are ones that nvdp's chart takes too, since the runbook and the tutorial reuse them."""
    for node in fleet.nodes:
        node.write("device-ids", " ".join(node.card_uuids()))
        # GPU Feature Discovery describes the first model alone.
        card = node.cards[0]
        labels = {"product": card.name.replace(" ", "-"), "count": node.cards.count(card), "memory": card.mib}
        kubectl("label", "node", node.name, *(f"nvidia.com/gpu.{k}={v}" for k, v in labels.items()))
    kubectl("label", "nodes", "--all", "nvidia.com/gpu.replicas=1")
    stand_in = {"podAnnotations": {"program": str(PROJECT / "tests/support/plain_plugin.py")}}
    chart, values = PROJECT / "tests/e2e/stock_chart", json.dumps(VALUES | ONE_CONTROLLER | stand_in)
    run("helm", "install", "nvdp", chart, "-n", namespace(STOCK_NAMESPACE), "-f", "-", stdin=values)
    eventually(fleet.allocatable, PLAIN_OFFER, 90)
