"""This module defines the values that pass between the layers: a node, its holders and the plan for it.

They live in one module so that every layer can name them without importing another.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from itertools import count, islice
from types import MappingProxyType
from typing import Any, NamedTuple

from nvdp.support.reasons import NO_REASON, Reason

EMPTY: Any = MappingProxyType({})  # a default that every value can share
DEFAULT_DOMAIN = "nvidia.com/"
CHANNEL_PREFIX = "imex-channel-"
TOKEN_PREFIX = "alias-token-"
BASE_ANNOTATION = "nvdp.local/alias-base-"  # starts the key under which a token's answer names its base
ASSUMED_RESERVED_MIB = 512  # for a GPU that is known only from an older capture, or from labels


class Notice(NamedTuple):
    """Something to tell the operator."""

    level: str  # "info" or "warning"
    text: Reason


@dataclass(frozen=True)
class MigProfile:
    """A size of GPU instance that a GPU can be cut into."""

    name: str
    id: int
    slices: int
    memory_mib: int
    most: int  # how many fit on one GPU
    size: int  # in memory slots
    starts: tuple[int, ...]  # the slots at which an instance may begin

    @property
    def is_possible(self) -> bool:
        """No GPU has more than 8 slots, and the search for a layout grows with these numbers."""
        return all(0 <= number <= 64 for number in (self.size, self.most, *self.starts))


@dataclass(frozen=True)
class Slice:
    """A MIG device."""

    uuid: str
    index: int
    profile: str
    gpu_instance: int | None = None
    memory_mib: int | None = None
    nodes: tuple[str, ...] = ()
    attributes: dict[str, int] = field(default_factory=dict)


@dataclass(frozen=True)
class Gpu:
    uuid: str
    index: int
    product: str
    pci: str | None = None
    memory_mib: int | None = None
    compute: tuple[int, ...] = ()
    numa: tuple[int, ...] = ()
    nodes: tuple[str, ...] = ()
    links: dict[str, int] = field(default_factory=dict)  # by the other GPU's UUID; higher is closer
    mode: str = "unknown"
    clique: str | None = None
    mig: bool | None = None  # None: the GPU has no MIG
    mig_pending: bool = False  # the other mode takes effect at the next reset
    slices: tuple[Slice, ...] = ()
    profiles: tuple[MigProfile, ...] = ()
    driver_index: int | None = None  # set once the driver has renumbered it; `index` holds for the whole boot
    reserved_mib: int | None = None  # the part of its memory that the driver keeps; None: not recorded

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.product})"


@dataclass(frozen=True)
class Node:
    gpus: tuple[Gpu, ...] = ()
    skipped: dict[str, str] = field(default_factory=dict)  # index -> why it is not in `gpus`
    driver: str | None = None
    cuda: str | None = None
    machine: str | None = None
    control_nodes: tuple[str, ...] = ()
    nodes_on_host: bool = False
    imex_channel_count: int | None = None
    limits_memory: bool = False  # the driver can hold a container to a size
    unreadable: tuple[str, ...] = ()  # the indices in `skipped` that do not answer

    def units(self) -> "list[Unit]":
        """Every GPU and every slice, whether or not it is offered."""
        return [unit for gpu in self.gpus for unit in (Unit.whole(gpu), *Unit.slices(gpu))]


class Event(NamedTuple):
    gpu: str
    xid: int | None  # None: a double-bit ECC error
    gpu_instance: int | None = None


class Check(StrEnum):
    """A test for a fault that raises no XID, by its name in the config."""

    ROW_REMAP_FAILURE = "rowRemapFailure"
    MISSING_GPU = "missingGpu"
    FABRIC = "fabric"
    NVLINK_DOWN = "nvlinkDown"
    PCIE_WIDTH = "pcieWidth"


class CheckReading(NamedTuple):
    """What the checks need of one GPU. None: the driver does not say."""

    remap_failed: bool | None = None
    fabric_state: int | None = None
    fabric_status: int = 0
    nvlinks: int | None = None  # how many are up
    has_nvswitch: bool = False
    pcie_width: int | None = None
    slot_width: int | None = None  # the most lanes that the card can have in its slot
    is_idle: bool = False
    fabric_health: int = 0  # NVML's health mask
    is_virtual: bool = False  # the GPU is a virtual machine's


class FailedCheck(NamedTuple):
    check: Check
    reason: Reason
    pci: str | None
    uuid: str = ""  # a missing GPU has none
    problem: str = ""  # the reason without the GPU's name
    withdraws: bool = False
    has_lasted: bool = True  # if not, it only holds the GPU back


@dataclass(frozen=True)
class Reading:
    """What polling one GPU gave. None: the driver does not say."""

    lost: bool = False
    ecc_errors: int | None = None
    recovery_action: int | None = None
    hung: bool = False  # it is lost because its calls hang or crash, and may answer again without a reset
    has_no_driver: bool = False  # it is lost because NVML does not start
    checks: CheckReading = field(default_factory=CheckReading)


@dataclass(frozen=True)
class Unit:
    """What must never be booked twice: a whole GPU, a slice of one, or an IMEX channel."""

    uuid: str
    index: str
    gpu: Gpu | None = None
    slice: Slice | None = None

    @classmethod
    def whole(cls, gpu: Gpu) -> "Unit":
        return cls(gpu.uuid, str(gpu.index), gpu)

    @classmethod
    def slices(cls, gpu: Gpu) -> list["Unit"]:
        return [cls(part.uuid, f"{gpu.index}:{part.index}", gpu, part) for part in gpu.slices]

    @classmethod
    def channel(cls, number: int) -> "Unit":
        return cls(f"{CHANNEL_PREFIX}{number}", str(number))

    @property
    def parent(self) -> str:
        return self.gpu.uuid if self.gpu else self.uuid

    @property
    def driver_index(self) -> str:
        """The index that the driver and the container toolkit know it by now."""
        if self.gpu is None or self.gpu.driver_index is None:
            return self.index
        return f"{self.gpu.driver_index}:{self.slice.index}" if self.slice else str(self.gpu.driver_index)

    @property
    def profile(self) -> str:
        """Empty unless it is a slice."""
        return self.slice.profile if self.slice else ""

    @property
    def runs_work(self) -> bool:
        """False for a GPU in MIG mode: its slices do."""
        return bool(self.slice or not (self.gpu and self.gpu.mig))

    @property
    def gpu_instance(self) -> int | None:
        return self.slice.gpu_instance if self.slice else None

    @property
    def nodes(self) -> tuple[str, ...]:
        if self.gpu is None:
            return (f"/dev/nvidia-caps-imex-channels/channel{self.index}",)
        return self.gpu.nodes + (self.slice.nodes if self.slice else ())

    @property
    def numa(self) -> tuple[int, ...]:
        return self.gpu.numa if self.gpu else ()

    @property
    def memory_mib(self) -> int | None:
        part = self.slice or self.gpu
        return part.memory_mib if part else None

    @property
    def usable_mib(self) -> int | None:
        """What processes can have of its memory. The driver gives a slice's size as that already."""
        if self.slice or not (self.gpu and self.gpu.memory_mib):
            return self.memory_mib
        reserved = ASSUMED_RESERVED_MIB if self.gpu.reserved_mib is None else self.gpu.reserved_mib
        return max(self.gpu.memory_mib - reserved, 1)

    @property
    def product(self) -> str:
        if self.gpu is None:
            return "IMEX channel"
        return f"{self.gpu.product} MIG {self.slice.profile}" if self.slice else self.gpu.product

    def __str__(self) -> str:
        return f"GPU {self.index} ({self.product})" if self.gpu else f"IMEX channel {self.index}"


def as_uuid(digits: str) -> str:
    return "-".join((digits[:8], digits[8:12], digits[12:16], digits[16:20], digits[20:32]))


def uuid_of(device_id: str) -> str:
    return device_id.partition("::")[0]


def token_number(device_id: str) -> int | None:
    """Which of an alias's tokens this is, or None for any other device ID."""
    return _number(device_id.removeprefix(TOKEN_PREFIX)) if device_id.startswith(TOKEN_PREFIX) else None


def _number(text: str) -> int | None:
    """Only the one spelling that nvdp writes counts, or two IDs could mean one device."""
    if len(text) < 10 and text.isascii() and text.isdigit() and (text[0] != "0" or text == "0"):
        return int(text)
    return None


class Claim(NamedTuple):
    """One device that the kubelet has booked, or may have."""

    resource: str
    device_id: str
    holder: str  # "namespace/pod" where that is known, else a description
    container: str = ""
    listed: bool = False  # PodResources shows it, so the pod is known to live
    mps: bool | None = None  # None: the source does not say
    channels: tuple[int, ...] = ()  # IMEX channels that came along with a GPU
    pod_uid: str = ""  # where the checkpoint gives it
    base: str | None = None  # for an alias token, its base when the container was admitted
    forgotten: bool = False  # the kubelet has lost its record, and would book the device again

    @property
    def key(self) -> tuple[str, str]:
        """The resource and the device ID, by which the kubelet tells devices apart."""
        return self.resource, self.device_id


class Sharing(StrEnum):
    NONE = "none"
    TIME_SLICING = "time-slicing"
    MPS = "mps"


class State(StrEnum):
    OFFERED = "offered"
    WAITING = "waiting"  # for a holder, another plugin or a change of layout
    UNHEALTHY = "unhealthy"
    UNAVAILABLE = "unavailable"  # the node lacks something that a pod would need
    LEFT_OUT = "left-out"
    CORDONED = "cordoned"  # taken out of service by an operator


class Offer(NamedTuple):
    """The form in which the config wants one unit served, and whether it can be yet."""

    unit: Unit
    resource: str | None
    replicas: int = 1
    sharing: Sharing = Sharing.NONE
    one_per_request: bool = False
    renamed: bool = False
    state: State = State.OFFERED
    reason: Reason = NO_REASON
    holders: tuple[Claim, ...] = ()  # every claim on this hardware
    blockers: tuple[Claim, ...] = ()  # the holders that have it in another form
    replica_mib: int | None = None  # the size of one replica, if the rule gives that and not their number
    threads: int | None = None  # the percentage for each MPS client, if it is not an equal share

    def device_id(self, replica: int) -> str:
        return f"{self.unit.uuid}::{replica}" if self.replicas > 1 else self.unit.uuid

    def has(self, device_id: str) -> bool:
        if self.replicas == 1:
            return device_id == self.unit.uuid
        uuid, _, suffix = device_id.partition("::")
        replica = _number(suffix)
        return uuid == self.unit.uuid and replica is not None and replica < self.replicas


class Device(NamedTuple):
    """One entry of the list that the kubelet gets."""

    id: str
    healthy: bool
    numa: tuple[int, ...] = ()


class Tokens(NamedTuple):
    """An alias's devices, as numbers, so that a plan costs the same however many there are."""

    capacity: int = 0
    healthy_below: int = 0  # every lower number is healthy
    healthy_above: frozenset[int] = frozenset()  # and so are these, which pods hold

    @property
    def healthy(self) -> int:
        return self.healthy_below + len(self.healthy_above)

    def devices(self) -> Iterator[Device]:
        for number in (*range(self.healthy_below), *sorted(self.healthy_above)):
            yield Device(f"{TOKEN_PREFIX}{number}", True)
        unused = (number for number in count(self.healthy_below) if number not in self.healthy_above)
        for number in islice(unused, self.capacity - self.healthy):
            yield Device(f"{TOKEN_PREFIX}{number}", False)


@dataclass(frozen=True)
class Resource:
    """One name that is registered with the kubelet."""

    name: str
    offers: tuple[Offer, ...] = ()
    readmitted: tuple[Device, ...] = ()  # held in an old form; listed for a restarted kubelet only
    contested: bool = False  # another plugin serves this name
    base: str | None = None  # set for an alias, which has tokens and no offers
    tokens: Tokens = field(default_factory=Tokens)
    carriers: frozenset[str] = frozenset()  # for a partial alias, the UUIDs of the base's units that it fits
    is_steered: bool = False  # it has a partial alias, so it gives no NUMA node: a hint could force a choice

    @property
    def capacity(self) -> int:
        return self.tokens.capacity + sum(offer.replicas for offer in self.offers)

    @property
    def healthy(self) -> int:
        offered = (offer for offer in self.offers if offer.state is State.OFFERED)
        return self.tokens.healthy + sum(offer.replicas for offer in offered)

    @cached_property
    def by_uuid(self) -> dict[str, Offer]:
        return {offer.unit.uuid: offer for offer in self.offers}

    def fits(self, unit: Unit) -> bool:
        """Whether this unit of an alias's base carries the alias."""
        return not self.carriers or unit.uuid in self.carriers

    def offers_now(self, device_id: str) -> bool:
        offer = self.by_uuid.get(uuid_of(device_id))
        return bool(offer and offer.state is State.OFFERED and offer.has(device_id))

    @cached_property
    def listing(self) -> object:
        """Equal for two resources exactly when their device lists are, and far cheaper to compare."""
        forms = [
            (offer.unit.uuid, offer.replicas, offer.state is State.OFFERED, offer.unit.numa)
            for offer in self.offers
        ]
        return forms, self.readmitted, self.tokens, self.is_steered

    def devices(self) -> Iterator[Device]:
        yield from (device._replace(numa=()) if self.is_steered else device for device in self.readmitted)
        yield from self.tokens.devices()
        readmitted = {device.id for device in self.readmitted}
        for offer in self.offers:
            healthy = offer.state is State.OFFERED
            numa = () if self.is_steered else offer.unit.numa
            for device_id in map(offer.device_id, range(offer.replicas)):
                if device_id not in readmitted:
                    yield Device(device_id, healthy, numa)


class Delivery(NamedTuple):
    """How a container is told of its devices."""

    strategies: tuple[str, ...] = ("envvar",)
    by_index: bool = False
    device_specs: bool = False
    dev_root: str = "/"
    control_nodes: tuple[str, ...] = ()
    envs: dict[str, str] = EMPTY
    channels: tuple[Unit, ...] = ()
    cdi_names: dict[str, str] = EMPTY  # by unit UUID
    cdi_extras: tuple[str, ...] = ()
    cdi_prefix: str = "cdi.k8s.io/"
    mps_root: str = ""
    packed: bool = False
    memory_limits: frozenset[Sharing] = frozenset()  # under these the driver enforces a share's size


class Placed(NamedTuple):
    """A GPU instance at its place in the GPU's memory."""

    profile: MigProfile
    start: int


@dataclass(frozen=True)
class Layout:
    """A MIG layout as the config asks for it. With nothing set, MIG is off."""

    count: int | None = None
    fill: str | None = None
    parts: tuple[tuple[str, int], ...] = ()

    @property
    def mig(self) -> bool:
        return self != Layout()

    def __str__(self) -> str:
        if self.count:
            return f"{self.count} equal slices"
        if self.fill:
            return f"all {self.fill}"
        return " + ".join(f"{count} x {name}" for name, count in self.parts) or "no MIG"


class MigChange(NamedTuple):
    gpu: Gpu
    layout: Layout


@dataclass(frozen=True)
class MpsDaemon:
    """One MPS control daemon, as the plan orders it or as `nvdp mps-daemon` reports it."""

    gpus: tuple[str, ...]
    memory_mib: tuple[int, ...]  # for each GPU, `replicas` times the limit of one client; 0 where unknown
    replicas: int  # of the GPU that has fewest
    threads: int | None = None

    @property
    def thread_percentage(self) -> int:
        return self.threads or 100 // self.replicas

    def limits_on(self, uuid: str) -> tuple[int, int] | None:
        """One client's memory in MiB and its percentage of threads. None if the GPU is not the daemon's."""
        memory = dict(zip(self.gpus, self.memory_mib, strict=False)).get(uuid)
        return None if memory is None else (memory // self.replicas, self.thread_percentage)


class Plan(NamedTuple):
    """Everything that should be true of the node now."""

    node: Node = Node()
    offers: tuple[Offer, ...] = ()
    resources: dict[str, Resource] = EMPTY
    delivery: Delivery = Delivery()
    mig_changes: tuple[MigChange, ...] = ()  # safe to make now
    resets_needed: tuple[Gpu, ...] = ()
    mps_daemons: dict[str, MpsDaemon] = EMPTY
    released: frozenset[str] = frozenset()  # GPUs that have nothing to offer until they are reset
    old_claims: tuple[Claim, ...] = ()  # on forms that the config no longer has
    notices: tuple[Notice, ...] = ()
    errors: tuple[Reason, ...] = ()  # why this config does not fit this node
    token_claims: tuple[Claim, ...] = ()  # on the tokens of every alias, offered or not
    unoffered_aliases: tuple[Reason, ...] = ()
    cordons: dict[str, str] = EMPTY  # the operator's text, by GPU UUID
    skipped: dict[str, Reason] = EMPTY  # `Node.skipped`, with codes
    taken: tuple[Claim, ...] = ()  # on devices of a partial alias that their pods did not ask for

    def partial_aliases(self, base: str) -> dict[str, frozenset[str]]:
        """The carriers of each alias that fits only some devices of this base."""
        aliases = (alias for alias in self.resources.values() if alias.base == base)
        return {alias.name: alias.carriers for alias in aliases if alias.carriers}
