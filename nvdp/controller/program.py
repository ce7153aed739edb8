"""This module builds the controller's parts, and runs them until it is told to stop."""

import gc
import logging
import socket
import sys
from collections.abc import Iterator
from functools import partial
from uuid import uuid4

from prometheus_client import CollectorRegistry, Gauge, ProcessCollector
from prometheus_client.core import CounterMetricFamily
from prometheus_client.registry import Collector

from nvdp import __version__
from nvdp.controller.controller_options import ControllerOptions
from nvdp.controller.lease import Election
from nvdp.controller.parts import ControllerParts
from nvdp.controller.recovery.recovery import Recovery
from nvdp.controller.watches import Watches
from nvdp.controller.web import Servers
from nvdp.controller.webhook.webhook import Webhook
from nvdp.kube.client.api import Api, ApiObject, Kind
from nvdp.kube.client.events import EventQueue
from nvdp.kube.client.program import Client
from nvdp.kube.objects import Object
from nvdp.kube.purpose import Purpose
from nvdp.reporting.web import host_and_port
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)

_SERVICES = Kind("Service", "services", Object)
_LABELS = {"app.kubernetes.io/part-of": "nvdp", "app.kubernetes.io/component": "controller"}
_SWITCH_SECONDS = 0.0005  # an answer waits this long for Python's global lock while a watch decodes
_LOOK_SECONDS = 1.0


class FleetController:
    def __init__(self, options: ControllerOptions, workers: Workers) -> None:
        """Raises NvdpError."""
        self._workers = workers
        self._is_stopping = False
        client = Client(workers, options.kubeconfig, options.context)
        namespace = options.pod_namespace or client.connect().namespace or "default"
        address = host_and_port(options.metrics_address) if options.metrics_address else None

        def api(job: str) -> Api:
            return client.api(Purpose(job, "controller.enabled=true"))

        lease = options.lease or options.webhook_service or "nvdp-controller"
        owned = partial(_owned_metadata, api("read its Service"), namespace, options.webhook_service)
        identity = f"{socket.gethostname()}_{uuid4().hex[:8]}"  # two replicas may share a host's name
        self._parts = parts = ControllerParts(
            options=options,
            namespace=namespace,
            workers=workers,
            client=client,
            watches=Watches(api("follow the cluster"), workers),
            election=Election(
                api("elect a leader"), workers, identity, namespace, lease, partial(owned, lease)
            ),
            events=EventQueue(api("publish Events"), workers, socket.gethostname(), 100, 0.1),
            metrics=CollectorRegistry(),
        )
        _add_metrics(parts)
        if options.switches:
            Recovery(parts)
        servers = Servers()
        self._webhook = Webhook(parts, servers, owned) if options.webhook_service else None
        if address:
            servers.serve_pages(*address, parts.metrics, self.why_not_ready)
        servers.start(workers)
        parts.watches.start()

    def run(self) -> None:
        sys.setswitchinterval(_SWITCH_SECONDS)
        log.info("nvdp controller %s is starting", __version__)
        said: str | None = ""
        while not self._is_stopping:
            if (problem := self.why_not_ready()) != said:
                log.info("%s", problem or "ready")
                if problem is None:
                    gc.freeze()  # a full collection would walk the whole fleet while a pod waits
                said = problem
            self._workers.wait(_LOOK_SECONDS)
        self._parts.election.resign()
        self._workers.stop()
        log.info("stopped")

    def stop(self) -> None:
        self._is_stopping = True
        self._workers.wake("a request to stop")

    def why_not_ready(self) -> str | None:
        """An API server that has gone is no reason: the webhook answers from what it knows."""
        if unread := self._parts.watches.unread():
            return f"waiting for the cluster's {', '.join(unread)}"
        return self._webhook.why_not_ready() if self._webhook else None


def _owned_metadata(api: Api, namespace: str, service: str | None, name: str) -> ApiObject:
    """Helm knows nothing of what the controller creates, so the Service owns it, and takes it along."""
    metadata: ApiObject = {"name": name, "labels": _LABELS}
    if service:
        uid = api.get(_SERVICES, namespace, service).metadata.uid
        metadata["ownerReferences"] = [{"apiVersion": "v1", "kind": "Service", "name": service, "uid": uid}]
    return metadata


def _add_metrics(parts: ControllerParts) -> None:
    class ApiErrors(Collector):
        def collect(self) -> Iterator[CounterMetricFamily]:
            about = "Failed requests to the API server, by HTTP status."
            family = CounterMetricFamily("nvdp_controller_api_errors", about, labels=["code"])
            for code, count in parts.client.error_counts().items():
                family.add_metric([code], count)
            yield family

    gauge = partial(Gauge, namespace="nvdp_controller", registry=parts.metrics)
    gauge("build_info", "Always 1.", ["version"]).labels(__version__).set(1)
    gauge("leader", "1 on the replica that holds the Lease.").set_function(lambda: parts.election.is_leader)
    gauge("current", "1 while every watch is open.").set_function(lambda: parts.watches.is_current)
    parts.metrics.register(ApiErrors())
    ProcessCollector(registry=parts.metrics)
