"""All tests share one cluster. Each leaves it with no pod and no plugin."""

import os
from pathlib import Path

import pytest

from tests.e2e.rig import ClusterNode, allocatable, kubectl
from tests.support.plugin import Plugin
from tests.support.waiting import eventually


@pytest.fixture(scope="session")
def node():
    return ClusterNode(Path(os.environ["CLUSTER"], "driver"))


@pytest.fixture(autouse=True)
def plugin(node, tmp_path):
    plugin = Plugin(tmp_path, node.env)
    yield plugin
    print(plugin.log())
    plugin.kill()
    kubectl("delete", "pods,resourcequotas", "--all", "--all-namespaces")
    eventually(allocatable, {})
    assert "Traceback" not in plugin.log()
