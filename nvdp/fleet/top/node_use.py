"""This module declares what one daemon has measured, for its metrics, its Events and `nvdp top`.

A value that cannot be known is None, and never a guess. `nvdp top` may ask an older or a newer daemon, so a
field that is added needs a default.
"""

from typing import Any, NamedTuple

import msgspec

from nvdp.support.reasons import Reason, ReasonType

NOT_SAMPLED = ReasonType(
    "UseNotSampled",
    "the GPU has not answered lately, or the driver is released",
    "nvdp has no fresh sample of this GPU. That is so for a few seconds after a start, while `nvdp release` "
    "keeps the driver closed, and while the GPU is sick. `nvdp status` says which.",
)
NO_HOST_PID = ReasonType(
    "UseNeedsHostPid",
    "nvdp cannot see the node's processes; set devicePlugin.enableHostPID",
    "The driver lists only the processes of its caller's PID namespace. Each card is still measured.",
)
NOT_LISTED = ReasonType(
    "UseNotListed",
    "the driver does not list this GPU's processes, or their memory",
    "Drivers before 510 and GPUs that share the system's memory do not. A MIG slice's list needs the "
    "privileges that the chart gives nvdp when `migStrategy` is set.",
)
CONTAINER_UNKNOWN = ReasonType(
    "UseContainerUnknown",
    "nvdp cannot tell which processes are this container's",
    "The kubelet's checkpoint, which has the pod's UID, is unreadable. Or several containers of the pod hold "
    "the GPU, and the mounts of a process do not name its container, as in a sandbox.",
)
UNDER_MPS = ReasonType(
    "UseUnderMps",
    "under MPS the driver books every client's work to the server",
    "A client's work is known only while it is the one container on the GPU, or while none works. Before "
    "Volta the driver does not give a client's memory either.",
)
UNDER_MIG = ReasonType(
    "UseUnderMig",
    "under MIG the driver gives no work for a process, and before Hopper none for a slice",
    "A container with no process on its slice does no work. From Hopper on, the slice's work is also that "
    "of the one container on it.",
)
NOT_BY_PROCESS = ReasonType(
    "UseNotByProcess",
    "the GPU may be at work, and the driver names no process that still runs",
    "A process ended before nvdp could find its container, or the driver gives work only for the whole GPU. "
    "A holder that may have done that work does not count as idle.",
)
UNKNOWNS = {
    kind.code: kind
    for kind in (
        NOT_SAMPLED,
        NO_HOST_PID,
        NOT_LISTED,
        CONTAINER_UNKNOWN,
        UNDER_MPS,
        UNDER_MIG,
        NOT_BY_PROCESS,
    )
}


class _Sent(msgspec.Struct, frozen=True, rename="camel", omit_defaults=True):
    pass


class ContainerUse(_Sent, frozen=True, rename="camel", omit_defaults=True):
    """One container on one GPU or slice."""

    namespace: str
    pod: str  # its UID, where nothing gives its name
    container: str
    device: str  # the UUID of the GPU or slice
    held_cards: float | None = None  # a replica or a slice is its part of one card
    memory_used_bytes: int | None = None
    memory_share_bytes: int | None = None  # None: its kind of sharing promises no size
    utilization_ratio: float | None = None  # of the GPU or slice
    idle_seconds: int | None = None
    over_share: bool | None = None  # None: its share is not of one size, or its memory is unknown
    unclaimed: bool = False
    unknown: str | None = None  # why a value is missing: a key of UNKNOWNS


class DeviceUse(_Sent, frozen=True, rename="camel", omit_defaults=True):
    """A GPU, or a MIG slice, of which only the work is measured."""

    gpu: str  # the physical GPU's UUID
    index: str
    model: str
    cards: float = 1.0  # a slice is its part of one
    utilization_ratio: float | None = None
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_watts: float | None = None
    celsius: int | None = None
    throttles: dict[str, bool] = {}  # by cause


class NodeUse(_Sent, frozen=True, rename="camel", omit_defaults=True):
    version: int
    node: str | None = None
    is_off: bool = False  # by --sample-seconds=0
    devices: dict[str, DeviceUse] = {}  # by UUID
    containers: tuple[ContainerUse, ...] = ()

    def as_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = msgspec.to_builtins(self)
        return document


VERSION = 1
WEB_PATH = "/use"
IS_OFF = "the daemon measures nothing; start it without --sample-seconds=0"


class OverShare(NamedTuple):
    """A container that has been over its share for long enough to be evicted."""

    pod_uid: str
    pod: str  # "namespace/name"
    container: str
    gpu_index: str
    share_mib: int


class PodWarning(NamedTuple):
    """For an Event on the pod. Its words stay the same while its cause lasts."""

    pod_uid: str
    reason: Reason


class UseReport(NamedTuple):
    """`measured` changes with each sample. The rest seldom does, so it may go to the API server."""

    measured: NodeUse = NodeUse(VERSION)
    over_share: tuple[OverShare, ...] = ()
    pod_warnings: tuple[PodWarning, ...] = ()
    warnings: tuple[Reason, ...] = ()
