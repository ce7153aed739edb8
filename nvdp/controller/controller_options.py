"""This module declares the options of `nvdp controller`."""

from dataclasses import dataclass

from nvdp.features.switches import Switch

EVICT_GRACE_SECONDS = 5
WEBHOOK_PORT = 10250  # besides 443, the one port of a pod that a private GKE control plane reaches


@dataclass(frozen=True)
class ControllerOptions:
    kubeconfig: str | None = None
    context: str | None = None
    pod_namespace: str | None = None
    lease: str | None = None
    metrics_address: str | None = None
    webhook_service: str | None = None
    webhook_port: int = WEBHOOK_PORT
    names: str = ""
    add_base: bool = False
    assign: bool = False
    closed_quotas: bool = False
    switches: frozenset[Switch] = frozenset()
    evict_grace_seconds: float = EVICT_GRACE_SECONDS
