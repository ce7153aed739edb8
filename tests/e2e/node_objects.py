"""GPU nodes that are only Node objects. The real scheduler binds pods to them, and none ever starts."""

import json
import threading
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

from tests.e2e.rig import Refused, ask, kubectl
from tests.support.waiting import eventually

_HEARTBEAT_SECONDS = 15


def node_object(name, model, gpus, cpus=96, labels=(), taints=()):
    has = {"cpu": cpus, "memory": f"{4 * cpus}Gi", "pods": 110, "nvidia.com/gpu": gpus}
    has[f"nvidia.com/gpu-{model}"] = gpus
    return {
        "apiVersion": "v1",
        "kind": "Node",
        "metadata": {"name": name, "labels": {"kubernetes.io/hostname": name, **dict(labels)}},
        "spec": {"taints": list(taints)},
        "status": {"capacity": has, "allocatable": has, "conditions": [{"type": "Ready", "status": "True"}]},
    }


@contextmanager
def ready(nodes):
    def renew_leases():
        while not over.wait(_HEARTBEAT_SECONDS):
            spec = {"renewTime": datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")}
            lease = {"apiVersion": "coordination.k8s.io/v1", "kind": "Lease", "spec": spec}
            leases = [lease | {"metadata": {"name": name}} for name in names]
            manifest = json.dumps({"apiVersion": "v1", "kind": "List", "items": leases})
            with suppress(Refused):  # a test may have stopped the API server
                kubectl("apply", "--server-side", "-n", "kube-node-lease", "-f", "-", stdin=manifest)

    names = [node["metadata"]["name"] for node in nodes]
    over = threading.Event()
    for node in nodes:
        ask("nodes", node)
    threading.Thread(target=renew_leases, daemon=True).start()
    try:
        eventually(lambda: "not-ready" in str([node["spec"] for node in ask("nodes")["items"]]), False, 60)
        yield
    finally:
        over.set()
        for name in names:
            ask(f"nodes/{name}", method="DELETE")
