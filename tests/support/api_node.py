"""The fake API server with one Node in it, and short ways to what a daemon has written there."""

import json

from nvdp.kube.client.own_node import OwnNode
from nvdp.kube.published import ANNOTATION
from tests.support.api_server import ApiServer, FakeApi

NODE = "node-1"


def container(name="main", restart=None, **limits):
    resources = {"limits": {"cpu": "500m"} | {f"nvidia.com/{key}": str(n) for key, n in limits.items()}}
    return {"name": name, "resources": resources} | ({"restartPolicy": restart} if restart else {})


def pod(name, *containers, init=(), node=NODE, metadata=(), **status):
    return {
        "metadata": {"namespace": "default", "name": name, "uid": f"uid-{name}", **dict(metadata)},
        "spec": {"nodeName": node, "containers": containers} | ({"initContainers": init} if init else {}),
        "status": {"phase": "Pending"} | status,
    }


def controlled_by(kind, api_version=None, name="owner"):
    """A pod's metadata."""
    built_in = {"Job": "batch/v1", "Node": "v1", "ReplicationController": "v1"}.get(kind, "apps/v1")
    owner = {"apiVersion": api_version or built_in, "kind": kind, "name": name, "uid": f"uid-{name}"}
    return {"ownerReferences": [owner | {"controller": True}]}


class NodeApi(FakeApi):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        status = {
            "capacity": {"cpu": "8"},
            "allocatable": {"cpu": "7910m"},
            "conditions": [{"type": "Ready", "status": "True"}],
        }
        self.store("nodes", {"metadata": {"name": NODE}, "status": status})

    def own_node(self, workers):
        """A daemon's, in memory, whose watches hear of each change as it is made."""
        own_node = OwnNode(NODE, workers)
        own_node.client = self.client(workers)
        own_node.start_watch = self.attach
        return own_node

    @property
    def node(self):
        return self.find("nodes", NODE)

    def patch_node(self, patch):
        return self.merge("nodes", NODE, patch)

    def counts(self, field="allocatable"):
        written = self.node["status"][field]
        return {name.partition("/")[2]: count for name, count in written.items() if "/" in name}

    def annotations(self):
        return self.node["metadata"].get("annotations", {})

    def annotation(self):
        return json.loads(self.annotations().get(ANNOTATION, "{}"))

    def condition(self, kind):
        return next((each for each in self.node["status"]["conditions"] if each["type"] == kind), {})


class NodeApiServer(NodeApi, ApiServer):
    """The same on a socket."""
