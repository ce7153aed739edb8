"""The kubelet's device manager as a value, with the habits that make a hand-over hard."""

from typing import NamedTuple

from nvdp.model import Claim
from nvdp.planning.facts import OtherPlugins
from nvdp.planning.holders.allocation_state import Checkpoint, KubeletSnapshot, Listing


class Booking(NamedTuple):
    resource: str
    device_id: str
    init_only: bool = False
    token: tuple[str, str] | None = None  # an alias, and the ID under it
    mps: bool = False

    @property
    def keys(self):
        return [(self.resource, self.device_id), *filter(None, [self.token])]


class KubeletModel:
    def __init__(self):
        self.running = {}  # the truth: pod to Booking
        self.healthy = {}  # IDs by resource, as the last list had them
        self.run = 1
        self.up = True
        self.has_pods = True
        self.pod_resources = True
        self.others = OtherPlugins()
        self.keeps_last_pod = False  # as kubelets before 1.32 do
        self.is_damaged = False
        self.other_pods = set()
        self.static_pods = set()  # listed even before the API server has answered
        self._booked = {}
        self._checkpoint = {}
        self._writes = 0
        self._last_pod = None

    def receive(self, resource, devices):
        self.healthy[resource] = {device.id for device in devices if device.healthy}
        self._write()

    def free(self):
        """It books by resource name and ID, and knows nothing of the hardware."""
        self._forget_dead_pods()
        taken = {key for booking in self._booked.values() for key in booking.keys}
        return sorted({(name, device_id) for name, ids in self.healthy.items() for device_id in ids} - taken)

    def record(self, pod, booking):
        self.running[pod] = booking
        self._booked[pod] = booking
        self._last_pod = pod
        self._write()

    def end(self, pod):
        """No checkpoint is written."""
        del self.running[pod]

    def stop(self):
        self.up = False
        self.healthy = {}

    def booked(self):
        return list(self._booked.values())

    def damage_checkpoint(self):
        """The next write mends it."""
        self.is_damaged = True
        self._writes += 1

    def lose_checkpoint(self):
        self._checkpoint = {}
        self._writes += 1

    def start(self):
        """It answers PodResources before it has heard of its pods."""
        self.run += 1
        self.up = True
        self.has_pods = False
        self._booked = {} if self.is_damaged else dict(self._checkpoint)
        self._last_pod = None

    def read(self, now):
        listing = None
        if self.up and self.pod_resources:
            self._forget_dead_pods()
            pods = self.running.keys() | self.other_pods if self.has_pods else self.static_pods
            shown = {
                pod: booking for pod, booking in self._booked.items() if pod in pods and not booking.init_only
            }
            claims = (Claim(*key, pod, listed=True) for pod, booking in shown.items() for key in booking.keys)
            listing = Listing(frozenset(pods), tuple(claims))
        recorded = tuple(
            Claim(*key, f"uid-{pod}", mps=booking.mps and not base, pod_uid=f"uid-{pod}", base=base)
            for pod, booking in self._checkpoint.items()
            for key, base in zip(booking.keys, (None, booking.resource), strict=False)
        )
        checkpoint = Checkpoint(self._writes, None if self.is_damaged else recorded) if self._writes else None
        return KubeletSnapshot(
            now, str(self.run) if self.up else None, checkpoint, listing, others=self.others
        )

    def _forget_dead_pods(self):
        if self.has_pods:
            kept = self.running.keys() | ({self._last_pod} if self.keeps_last_pod else set())
            self._booked = {pod: booking for pod, booking in self._booked.items() if pod in kept}

    def _write(self):
        self._checkpoint = dict(self._booked)
        self._writes += 1
        self.is_damaged = False
