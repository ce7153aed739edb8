"""Once a node is quiet, what nvdp has published must agree with the kubelet and with what was done."""

import time
from hashlib import sha256
from typing import NamedTuple

from nvdp.kube import published
from tests.e2e.rig import get, healthy_in_kubelet
from tests.support.configs import short

# After a kubelet restart a retired name lists its held IDs for up to 60 s, and the Node follows 10 s later.
_MOST_SECONDS = 80


class Truth(NamedTuple):
    sick: frozenset[int]
    recovering: frozenset[int]  # mended, but perhaps still held down
    cordoned: frozenset[int]
    unanswered: frozenset[int]  # a command for it got no answer, so it may be cordoned or not
    config_text: str | None  # None: the node's config is invalid


def mismatches_once_quiet(node, truth):
    deadline = time.monotonic() + _MOST_SECONDS
    while (findings := _mismatches(node, truth)) and time.monotonic() < deadline:
        time.sleep(2)
    return [f"status of {node.name} at {time.strftime('%H:%M:%S')}: {finding}" for finding in findings]


def _mismatches(fleet_node, truth):
    node = get(f"node/{fleet_node.name}")
    text = node["metadata"].get("annotations", {}).get(published.ANNOTATION)
    if text is None:
        return ["there is none"]
    status = published.decode(text)
    conditions = {condition["type"]: condition["status"] for condition in node["status"]["conditions"]}
    allocatable = {name: int(count) for name, count in node["status"]["allocatable"].items() if "/" in name}
    healthy = short({name: resource.healthy for name, resource in status.resources.items()})

    def gpus(*states):
        return {int(device.index.partition(":")[0]) for device in status.withheld if device.state in states}

    unhealthy = gpus("unhealthy")
    unknown = unhealthy | truth.unanswered
    is_valid = truth.config_text is not None
    true_hash = sha256(truth.config_text.encode()).hexdigest()[:12] if is_valid else status.config.hash
    comparisons = {
        "staleness": (published.staleness(status, node["status"]["nodeInfo"]["bootID"], allocatable), None),
        "counts, against the Node's": (healthy, short(allocatable)),
        "counts, against the kubelet's": (healthy, healthy_in_kubelet(fleet_node.sockets)),
        "unhealthy GPUs": (unhealthy, truth.sick | (truth.recovering & unhealthy)),
        "cordoned GPUs": (gpus("cordoned") - unknown, truth.cordoned - unknown),
        "config hash": (status.config.hash, true_hash),
        "config accepted": (not status.config.problems, is_valid),
        published.CONFIG_CONDITION: (conditions.get(published.CONFIG_CONDITION), str(is_valid)),
        published.HEALTHY_CONDITION: (conditions.get(published.HEALTHY_CONDITION), str(not unhealthy)),
    }
    return [f"{what}: {seen}, not {wanted}" for what, (seen, wanted) in comparisons.items() if seen != wanted]
