"""This module declares what the webhook and recovery share."""

from typing import NamedTuple

from prometheus_client import CollectorRegistry

from nvdp.controller.controller_options import ControllerOptions
from nvdp.controller.lease import Election
from nvdp.controller.watches import Watches
from nvdp.kube.client.events import EventQueue
from nvdp.kube.client.program import Client
from nvdp.support.workers import Workers


class ControllerParts(NamedTuple):
    options: ControllerOptions
    namespace: str  # the controller's own
    workers: Workers
    client: Client
    watches: Watches
    election: Election
    events: EventQueue
    metrics: CollectorRegistry
