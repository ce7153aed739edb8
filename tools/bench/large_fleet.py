"""This module runs the real controller on a stand-in API server, and sends it pods as the real one would.

Each node has eight cards, shared two ways, and ten GPU pods. Each of 200 namespaces has a quota that assigns
both models.
"""

import http.client
import json
import ssl
import tempfile
import time
from base64 import b64decode
from contextlib import contextmanager
from itertools import count
from pathlib import Path

from tests.controller.webhook.cluster import NAMES, SERVICE, container, new_pod, patched
from tests.fleet.fleets import ALIASES, served_node
from tests.support.api_server import ApiServer
from tests.support.configs import shared
from tests.support.waiting import eventually
from tools.bench.fleet_commands import NODE_FEATURES, NODE_IMAGES, POD_BULK
from tools.bench.gauges import controller

_MODELS = ("a100", "h100")
_TEAMS = 200
_POOLS = 20
_PODS_PER_NODE = 10
_PORT = 9837
_FLAGS = (
    *(f"--webhook-service={SERVICE}", f"--webhook-port={_PORT}", "--pod-namespace=nvdp"),
    *(f"--names={json.dumps(NAMES)}", "--add-base", "--assign", "--closed-quotas"),
    *("--evict-on-fault", "--delete-rejected-pods"),
)


def _nodes(size):
    kinds = [served_node("", ALIASES | shared(gpu=2), f"8x{model}") for model in _MODELS]
    for number in range(size):
        kind, name = kinds[number % 2], f"node-{number}"
        labels = {"pool": str(number % _POOLS), "kubernetes.io/hostname": name}
        metadata = kind["metadata"] | {
            "name": name,
            "labels": kind["metadata"]["labels"] | NODE_FEATURES | labels,
        }
        amounts = kind["status"]["capacity"] | {"cpu": "96", "memory": "1Ti", "pods": "110"}
        status = kind["status"] | {"capacity": amounts, "allocatable": amounts, "images": NODE_IMAGES}
        yield {"metadata": metadata, "status": status}


def _pods(size):
    for number in range(_PODS_PER_NODE * size):
        limits = {"gpu": 1, f"gpu-{_MODELS[number % size % 2]}": 1, "cpu": 1 + number % 7}
        pod = new_pod(owner=f"ReplicaSet/web-{number // 10}", nodeName=f"node-{number % size}")
        pod["spec"]["containers"] = [container(limits=limits, **POD_BULK)]
        pod["metadata"] |= {"namespace": f"team-{number % _TEAMS}", "name": f"p{number}", "uid": f"u{number}"}
        yield pod | {"status": {"phase": "Running"}}


def _quota(team):
    aliases = [f"nvidia.com/gpu-{model}" for model in _MODELS]
    annotations = {
        "nvdp.local/assign": " ".join(aliases),
        "nvdp.local/only-with-alias": " ".join(f"nvidia.com/gpu={alias}" for alias in aliases),
    }
    metadata = {"namespace": team, "name": "gpus", "labels": {"nvdp.local/closed": "true"}}
    hard = {f"requests.{name}": "1000" for name in ("nvidia.com/gpu", *aliases)}
    return {"metadata": metadata | {"annotations": annotations}, "spec": {"hard": hard}}


def drawn_pod(draw):
    """One in eight fits no node now, for lack of CPU, so every node with a free card must be tried."""
    pools = {"matchExpressions": [{"key": "pool", "operator": "NotIn", "values": ["0", "1"]}]}
    required = {"requiredDuringSchedulingIgnoredDuringExecution": {"nodeSelectorTerms": [pools]}}
    limits, fields = draw.choice(
        [
            *[({"gpu": 1}, {})] * 3,
            ({"gpu": 4, "cpu": 8}, {}),
            ({"gpu": 1}, {"nodeSelector": {"pool": str(draw.randrange(_POOLS))}}),
            ({"gpu": 1}, {"affinity": {"nodeAffinity": required}}),
            ({"gpu": 1}, {"models": "gpu-h100, gpu-a100"}),
            ({"gpu": 1, "cpu": 90}, {}),
        ]
    )
    return new_pod(owner="ReplicaSet/new", containers=[container(limits=limits, **POD_BULK)], **fields)


class LargeFleet:
    def __init__(self, server, process):
        self.server = server
        self.process = process
        self._numbers = count()
        (hook, _) = server.find("mutatingwebhookconfigurations", SERVICE)["webhooks"]
        tls = ssl.create_default_context(cadata=b64decode(hook["clientConfig"]["caBundle"]).decode())
        tls.check_hostname = False
        self._connection = http.client.HTTPSConnection("127.0.0.1", _PORT, context=tls)

    def create(self, pod):
        """Gives the milliseconds of the webhook's answer. The pod then comes and goes on the watch."""
        number = next(self._numbers)
        namespace = f"team-{number % _TEAMS}"
        request = {"uid": str(number), "namespace": namespace, "operation": "CREATE", "object": pod}
        body = json.dumps({"request": request | {"resource": {"resource": "pods"}}})
        began = time.perf_counter()
        self._connection.request("POST", "/mutate", body.encode())
        answer = self._connection.getresponse().read()
        elapsed = time.perf_counter() - began
        stored = patched(pod, json.loads(b64decode(json.loads(answer)["response"]["patch"])))
        stored["metadata"] |= {"namespace": namespace, "name": f"new-{number}", "uid": f"new-{number}"}
        bound = stored | {"spec": stored["spec"] | {"nodeName": f"node-{number % 100}"}}
        for change, item in (("ADDED", stored), ("MODIFIED", bound), ("DELETED", bound)):
            self.server.send_to_watches({"type": change, "object": item}, "pods")
        return elapsed * 1e3


@contextmanager
def large_fleet(size):
    teams = [f"team-{number}" for number in range(_TEAMS)]
    hooks = [{"name": "gpus.nvdp.local"}, {"name": "variables.nvdp.local"}]
    objects = {
        "nodes": list(_nodes(size)),
        "pods": list(_pods(size)),
        "namespaces": [{"metadata": {"name": team}} for team in teams],
        "resourcequotas": list(map(_quota, teams)),
        "services": [{"metadata": {"namespace": "nvdp", "name": SERVICE, "uid": "service"}}],
        "mutatingwebhookconfigurations": [{"metadata": {"name": SERVICE}, "webhooks": hooks}],
    }
    with (
        tempfile.TemporaryDirectory() as folder,
        ApiServer(Path(folder, "kubeconfig"), **objects) as server,
        controller(*_FLAGS, KUBECONFIG=str(server.kubeconfig), no_proxy="127.0.0.1") as process,
    ):
        eventually(lambda: bool(server.watching("pods")))
        yield LargeFleet(server, process)
