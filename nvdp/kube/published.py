"""This module holds the format in which each daemon publishes its state, in a Node annotation.

The daemon writes it, the controller and the commands read it, and they may be of different releases. So a
field that is absent takes its default, and one that is unknown is skipped.
"""

from collections.abc import Iterable, Mapping

import msgspec
from msgspec.structs import replace

from nvdp.support.reasons import Reason, ReasonType

STATUS_STOPPED = ReasonType(
    "StatusStopped",
    "nvdp has stopped on this node",
    "The daemon ended in good order, and no other has published since. That is normal during an upgrade. If "
    "it lasts, look at the node's nvdp pod, or remove the status that an uninstall has left.",
)
STATUS_BEFORE_REBOOT = ReasonType(
    "StatusBeforeReboot",
    "the node has rebooted since nvdp wrote its status",
    "nvdp has not published since the node's last boot. Look at the node's nvdp pod and its log.",
)
STATUS_NOT_SERVED = ReasonType(
    "StatusNotServed",
    "the Node offers none of the devices that nvdp last listed as healthy",
    "The daemon has crashed or has lost the kubelet, unless a fence is up for a few seconds. If it lasts, "
    "look at the node's nvdp pod and its log.",
)

ANNOTATION = "nvdp.local/status"
VERSION = 1
MOST_BYTES = 8192
HEALTHY_CONDITION = "GPUsHealthy"
CONFIG_CONDITION = "GPUConfigInForce"
_LISTS = (
    *("withheld", "warnings", "resources", "mig", "models", "failing", "earlier_faults"),
    *("on_broken", "over_share"),
)


class _Part(msgspec.Struct, frozen=True, omit_defaults=True, rename="camel"):
    """Defaults are left out, because every watcher of Nodes receives this text."""


class PublishedConfig(_Part, frozen=True):
    hash: str = ""
    key: str | None = None
    problems: tuple[str, ...] = ()  # why the config on disk is not in force


class PublishedResource(_Part, frozen=True):
    capacity: int = 0
    healthy: int = 0
    cards: int = 0  # the physical GPUs behind it; 0 for an alias or an IMEX domain
    base: str | None = None  # set for an alias
    carriers: tuple[str, ...] = ()  # for an alias that fits only some devices of its base, their indices


class PublishedDevices(_Part, frozen=True):
    """Equal GPUs, or equal slices, under one name. With these a command can plan for the node."""

    resource: str
    product: str
    count: int
    profile: str | None = None
    memory_mib: int | None = None
    replicas: int = 1
    mps: bool = False
    compute: tuple[int, ...] = ()
    mig_capable: bool = False
    cut_cards: int | None = None  # for slices: on how many cards this product's slices are
    card_mib: int | None = None  # for slices: the memory of such a card
    reserved_mib: int | None = None  # what the driver keeps of a card's memory
    numa: tuple[int, ...] | None = None  # the NUMA nodes that they are on; None if the daemon does not say


class WithheldDevice(_Part, frozen=True):
    """A GPU or slice that is not offered."""

    index: str
    state: str
    code: str = ""
    message: str = ""
    uuid: str | None = None
    resource: str | None = None
    waits_for: tuple[str, ...] = ()  # pods, as "namespace/name"; the first ten
    pods: tuple[str, ...] = ()  # likewise, those that hold it while it has a fault


class PublishedWarning(_Part, frozen=True):
    code: str
    message: str
    alias: str | None = None  # the alias that is not offered
    cause: str = ""  # why it is not, as in the facts of AliasNotOffered


class BrokenCard(_Part, frozen=True):
    """A card with a confirmed fault, of its own or of a slice. A doubtful or ended one is only withheld."""

    index: str
    causes: tuple[str, ...]  # each one's kind, such as "xid"
    message: str  # for people
    since: int = 0  # in Unix time, by the node's clock


class OverShare(_Part, frozen=True):
    """A container that has used more than its share of a GPU's memory for 30 s, and still does."""

    pod_uid: str
    container: str
    index: str
    share_mib: int


class NodeStatus(_Part, frozen=True):
    version: int
    nvdp: str  # the release that wrote it
    boot_id: str = ""  # stale once it differs from the Node's status.nodeInfo.bootID
    stopped: bool = False  # the daemon has ended, and no other has written since
    config: PublishedConfig = PublishedConfig()
    resources: dict[str, PublishedResource] = {}
    withheld: tuple[WithheldDevice, ...] = ()
    warnings: tuple[PublishedWarning, ...] = ()  # the driver's problem and unoffered aliases among them
    omitted: int = 0  # entries that were dropped to keep within MOST_BYTES
    mig: dict[str, str] = {}  # the layout of each GPU that is in MIG mode, by its index
    models: dict[str, int] = {}  # how many cards the node has, by the driver's product name
    released: bool = False  # `nvdp release` keeps the driver closed, so health is not watched
    failing: tuple[WithheldDevice, ...] = ()  # GPUs with a fault that withholds nothing, or that are missing
    earlier_faults: tuple[WithheldDevice, ...] = ()  # while no GPU can be seen, those last known
    devices: tuple[
        PublishedDevices, ...
    ] = ()  # in the order of their indices; dropped first if it is too long
    default_alias: str = ""  # the daemon's flag, also where it gives way
    mixed_aliases: str = ""  # the daemon's flag: "true" or "auto"
    broken: tuple[BrokenCard, ...] = ()
    on_broken: dict[str, str] = {}  # by the UID of each pod that such a fault hits, the card's index
    over_share: tuple[OverShare, ...] = ()

    def is_of_boot(self, boot_id: str) -> bool:
        return self.boot_id == boot_id or not (self.boot_id and boot_id)

    def faults(self) -> tuple[WithheldDevice, ...]:
        """Every fault that is not known to have ended."""
        withdrawn = (device for device in self.withheld if device.state == "unhealthy")
        return (*withdrawn, *self.failing, *self.earlier_faults)


class _Header(msgspec.Struct):
    version: object = None


def decode(text: str) -> NodeStatus:
    """Raises ValueError with the cause."""
    try:
        version = msgspec.json.decode(text, type=_Header).version
        if version != VERSION:
            raise ValueError(f"its format version is {version!r}, and this nvdp reads version {VERSION}")
        return msgspec.json.decode(text, type=NodeStatus)
    except RecursionError:
        raise ValueError("it is nested too deeply") from None


def encode(status: NodeStatus) -> str:
    """Within MOST_BYTES. Entries are dropped from the end of the longest list, and counted in `omitted`."""
    if len(msgspec.json.encode(status)) > MOST_BYTES:
        status = replace(status, devices=())  # these say nothing that an operator must know
    while len(encoded := msgspec.json.encode(status)) > MOST_BYTES:
        # The broken cards go last, since the controller's brake counts them.
        fields = [field for field in _LISTS if getattr(status, field)] or ["broken"]
        sizes = {field: len(msgspec.json.encode(getattr(status, field))) for field in fields}
        field = max(sizes, key=sizes.__getitem__)
        entries = getattr(status, field)
        if not entries:
            raise ValueError(f"the status has no list left to cut down to {MOST_BYTES} bytes")
        kept = len(entries) * 9 // 10
        shorter = dict(list(entries.items())[:kept]) if isinstance(entries, dict) else entries[:kept]
        status = replace(status, omitted=status.omitted + len(entries) - kept, **{field: shorter})
    return encoded.decode()


def staleness(
    status: NodeStatus, boot_id: str, allocatable: Mapping[str, int] | None = None
) -> Reason | None:
    """Why the status may no longer hold, given the Node's status.nodeInfo.bootID and status.allocatable.

    There is no heartbeat, which would cost a large fleet many writes. A daemon that crashed says nothing,
    but the kubelet then reports its devices as gone.
    """
    if not status.is_of_boot(boot_id):
        return STATUS_BEFORE_REBOOT()
    if status.stopped:
        return STATUS_STOPPED()
    healthy = [name for name, resource in status.resources.items() if resource.healthy]
    if allocatable is not None and healthy and not any(allocatable.get(name) for name in healthy):
        return STATUS_NOT_SERVED()
    return None


def summary(devices: Iterable[WithheldDevice]) -> list[str]:
    """One line for each message, with all the devices that share it, such as the slices of one GPU."""
    indexes: dict[str, list[str]] = {}
    for device in devices:
        indexes.setdefault(device.message, []).append(device.index)
    return [f"GPU {', '.join(sharers)}: {message}" for message, sharers in indexes.items()]
