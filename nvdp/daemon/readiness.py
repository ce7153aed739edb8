"""This module tells systemd when nvdp is ready, which is when systemd lets the kubelet start.

After a reboot the kubelet admits its old pods within a second of its start, and fails each whose GPU is not
on offer by then. So nvdp is ready once it needs nothing but the kubelet's socket, or has waited long enough.
"""

import logging
import os
import socket
from collections.abc import Callable

from nvdp.model import State
from nvdp.reporting.view import View
from nvdp.support.errors import one_line
from nvdp.support.workers import NEVER, Workers

log = logging.getLogger(__name__)

LONGEST_WAIT_SECONDS = 30.0  # a node with a sick driver must still get its kubelet
_POLL_SECONDS = 0.1


def awaited(view: View) -> str | None:
    """What is still worth keeping the kubelet waiting for."""
    if view.registered:
        return None  # the kubelet runs already
    if view.plan is None:
        return view.waiting_for or "the first plan"
    if view.driver_problem or not view.plan.node.gpus:
        return "the driver"
    for offer in view.plan.offers:
        # A CDI spec, a MIG layout or an MPS daemon may be on its way. Only the kubelet can end a holder.
        if offer.state is State.UNAVAILABLE or (offer.state is State.WAITING and not offer.holders):
            return f"{offer.unit} ({one_line(offer.reason.message)})"
    return None


def notify_when_ready(workers: Workers, view: Callable[[], View]) -> None:
    """It does nothing unless systemd has started nvdp with `Type=notify`."""
    address = os.environ.get("NOTIFY_SOCKET")
    if not address:
        return
    give_up_at = workers.clock() + LONGEST_WAIT_SECONDS

    def step(now: float) -> float:
        if missing := awaited(view()):
            if now < give_up_at:
                return now + _POLL_SECONDS
            log.warning("letting the kubelet start, though nvdp still waits for %s", missing)
        with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
            systemd.sendto(b"READY=1", "\0" + address[1:] if address.startswith("@") else address)
        return NEVER

    workers.side_job("readiness", step)
