"""The kubelet's device manager as a value, with the habits that make a hand-over hard."""

from typing import NamedTuple

from nvdp.model import Claim
from nvdp.planning.allocation_state import Checkpoint, KubeletSnapshot, Listing


class Booking(NamedTuple):
    resource: str
    device_id: str
    init_only: bool


class KubeletModel:
    def __init__(self):
        self.running = {}  # the truth: pod to Booking
        self.healthy = {}  # IDs by resource, as the last list had them
        self.run, self.up, self.has_pods, self.pod_resources = 1, True, True, True
        self._booked, self._checkpoint, self._writes = {}, {}, 0

    def receive(self, resource, devices):
        self.healthy[resource] = {device.id for device in devices if device.healthy}
        self._write()

    def free(self):
        """It books by resource name and ID, and knows nothing of the hardware."""
        self._forget_dead_pods()
        taken = {booking[:2] for booking in self._booked.values()}
        return sorted({(name, each) for name, ids in self.healthy.items() for each in ids} - taken)

    def record(self, pod, booking):
        self.running[pod] = self._booked[pod] = booking
        self._write()

    def end(self, pod):
        """No checkpoint is written."""
        del self.running[pod]

    def stop(self):
        self.up, self.healthy = False, {}

    def start(self):
        """It answers PodResources before it has heard of its pods."""
        self.run, self.up, self.has_pods, self._booked = self.run + 1, True, False, dict(self._checkpoint)

    def look(self, now):
        listing = None
        if self.up and self.pod_resources:
            self._forget_dead_pods()
            pods = self.running if self.has_pods else {}
            claims = tuple(Claim(*b[:2], pod, listed=True) for pod, b in pods.items() if not b.init_only)
            listing = Listing(frozenset(pods), claims)
        recorded = tuple(
            Claim(*booking[:2], f"uid-{pod}", mps=False) for pod, booking in self._checkpoint.items()
        )
        checkpoint = Checkpoint(self._writes, recorded) if self._writes else None
        return KubeletSnapshot(now, self.run if self.up else None, checkpoint, listing)

    def _forget_dead_pods(self):
        if self.has_pods:
            self._booked = {pod: booking for pod, booking in self._booked.items() if pod in self.running}

    def _write(self):
        self._checkpoint, self._writes = dict(self._booked), self._writes + 1
