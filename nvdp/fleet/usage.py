"""Counting a cluster's GPUs by model and namespace, one API object at a time."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable
from decimal import Decimal
from typing import Any

from nvdp.config.selectors import glob
from nvdp.model import DEFAULT_DOMAIN

Object = dict[str, Any]
# NVIDIA's Network Operator shares the domain.
_NETWORK = r"rdma|sriov|hostdev|mlnx|roce|ipoib|bf_"
_SUFFIXES = {suffix: Decimal(1000) ** n for n, suffix in enumerate(("m", "", *"kMGTPE"), -1)}
_SUFFIXES |= {f"{s}i": Decimal(1024) ** n for n, s in enumerate("KMGTPE", 1)}


def quantity(text: object) -> int:
    """The API server rewrites 1000 as "1k"."""
    found = re.fullmatch(r"([+-]?[\d.]+(?:[eE][+-]?\d+)?)([A-Za-z]*)", str(text))
    return int(Decimal(found[1]) * _SUFFIXES[found[2]]) if found else 0


def pod_requests(pod: Object) -> Counter[str]:
    """As the scheduler counts: an init container runs beside the sidecars that came before it."""
    sidecars: Counter[str] = Counter()
    peak: Counter[str] = Counter()
    for container in pod["spec"].get("initContainers") or ():
        if container.get("restartPolicy") == "Always":
            sidecars += _requests(container)
        else:
            peak |= sidecars + _requests(container)
    return peak | sum(map(_requests, pod["spec"]["containers"]), sidecars)


def _requests(container: Object) -> Counter[str]:
    resources = container.get("resources") or {}
    asked = (resources.get("limits") or {}) | (resources.get("requests") or {})
    return Counter({name: quantity(amount) for name, amount in asked.items() if "/" in name})


class Census:
    """Keeps sums, never pods. Give it the nodes first."""

    def __init__(self, patterns: Iterable[str] = ()) -> None:
        self._patterns = list(patterns)
        self._labelled: set[str] = set()
        self._models: dict[str, Counter[str]] = defaultdict(Counter)
        self._free: dict[tuple[str, str], int] = {}  # by node and resource
        self._used: Counter[tuple[str, str]] = Counter()  # by namespace and resource
        self._quotas: dict[tuple[str, str], int] = {}

    def is_gpu(self, name: str) -> bool:
        ours = name.startswith(DEFAULT_DOMAIN) and not re.search(_NETWORK, name)
        return ours or name in self._labelled or any(glob(pattern, name) for pattern in self._patterns)

    def add_node(self, node: Object) -> None:
        status, labels = node.get("status") or {}, node["metadata"].get("labels") or {}
        down = any(c["type"] == "Ready" and c["status"] != "True" for c in status.get("conditions") or ())
        schedulable = not down and not (node.get("spec") or {}).get("unschedulable")
        for name, amount in (status.get("capacity") or {}).items():
            if f"{name}.replicas" in labels:
                self._labelled.add(name)
            if "/" in name:
                capacity, healthy = quantity(amount), quantity((status.get("allocatable") or {}).get(name, 0))
                self._models[name].update(nodes=int(capacity > 0), capacity=capacity, healthy=healthy)
                if schedulable and healthy:
                    self._free[node["metadata"]["name"], name] = healthy

    def add_pod(self, pod: Object) -> None:
        if (pod.get("status") or {}).get("phase") in ("Succeeded", "Failed"):
            return
        node = pod["spec"].get("nodeName")
        for name, count in pod_requests(pod).items():
            self._models[name]["requested" if node else "pending"] += count
            self._used[pod["metadata"]["namespace"], name] += count
            if (node, name) in self._free:
                self._free[node, name] = max(self._free[node, name] - count, 0)

    def add_quota(self, quota: Object) -> None:
        spec = quota.get("spec") or {}
        if spec.get("scopes") or spec.get("scopeSelector"):
            return  # it binds some pods only
        for key, amount in (spec.get("hard") or {}).items():
            if key.startswith("requests.") and "/" in key:
                place, hard = (
                    (quota["metadata"]["namespace"], key.removeprefix("requests.")),
                    quantity(amount),
                )
                self._quotas[place] = min(hard, self._quotas.get(place, hard))

    def names(self) -> list[str]:
        """A name at 0 counts too: its nodes may only be waiting for their plugin."""
        return sorted(filter(self.is_gpu, self._models))

    def strangers(self) -> list[str]:
        """Names that look like GPUs but are not known to be nvdp's."""
        return sorted(name for name in self._models if "gpu" in name and not self.is_gpu(name))

    def by_model(self) -> dict[str, dict[str, int]]:
        free: Counter[str] = Counter()
        for (_, name), count in self._free.items():
            free[name] += count
        columns = ("nodes", "capacity", "healthy", "requested", "free", "pending")
        return {
            name: {column: self._models[name][column] for column in columns} | {"free": free[name]}
            for name in self.names()
            if any(self._models[name].values())
        }

    def by_namespace(self, only: str | None = None) -> dict[str, dict[str, dict[str, int | None]]]:
        """`used` counts pending pods too, as a quota does. A `quota` of None limits nothing."""
        own: dict[str, set[str]] = defaultdict(set)
        for namespace, name in (*self._used, *self._quotas):
            if self.is_gpu(name):
                own[namespace].add(name)
        offered = {name for name in self.names() if self._models[name]["capacity"]}

        def row(place: tuple[str, str]) -> dict[str, int | None]:
            quota, used = self._quotas.get(place), self._used[place]
            return {"quota": quota, "used": used, "left": None if quota is None else max(quota - used, 0)}

        return {
            namespace: {name: row((namespace, name)) for name in sorted(offered | own[namespace])}
            for namespace in ([only] if only else sorted(own))
        }
