"""This module declares the messages between the daemon and its NVML child: tagged JSON, one to a line."""

from typing import Literal, NamedTuple

import msgspec

from nvdp.hardware.use.samples import Sample
from nvdp.model import CheckReading, MigChange


class _Message(msgspec.Struct, frozen=True, tag=True):
    pass


class Position(NamedTuple):
    """A place in the driver's list. It is all that is known of a GPU before the GPU has answered."""

    driver_index: int
    gpu_count: int  # in a list of another length, the index may mean another GPU


class Poll(_Message, frozen=True):
    """Asks about every GPU. The reply is PollReport, Unchanged, ListChanged or NoDriver."""

    driver_roots: tuple[str, ...]
    numa_by_socket: bool
    skipped: tuple[Position, ...] = ()
    about_to_reset: tuple[str, ...] = ()  # UUIDs; listening for a GPU's events could block its reset
    sample_seconds: float = 0.0  # a Sample follows the poll if the last is that old; 0: never


class Repartition(_Message, frozen=True):
    """Asks for a MIG layout. The reply is Repartitioned."""

    change: MigChange

    @property
    def uuid(self) -> str:
        return self.change.gpu.uuid


class Asking(_Message, frozen=True):
    """Comes before the calls on a GPU, so that a hang or a crash can be laid to that GPU."""

    position: Position


class Fault(NamedTuple):
    uuid: str
    xid: int | None  # None: a double-bit ECC error
    gpu_instance: int | None


class Events(_Message, frozen=True):
    """The driver raised events, faults or not, so a poll is due."""

    faults: tuple[Fault, ...]


class Description(NamedTuple):
    """What does not change while a GPU is attached. None: the driver does not say."""

    uuid: str
    product: str | None
    bus_id: str | None
    minor: int | None
    memory_mib: int | None
    compute: tuple[int, ...]
    numa_nodes: tuple[int, ...] | None
    nvlink_bus_ids: tuple[str, ...]  # the far end of each active link that leads to a GPU
    nvswitch_links: int
    pcie_levels: dict[str, int]  # NVML's topology level to each GPU that was described earlier, by UUID
    failed_calls: tuple[str, ...]
    reserved_mib: int = 0


class InstanceProfile(NamedTuple):
    nvml_index: int
    id: int
    slices: int
    memory_mib: int
    most: int
    size: int
    starts: tuple[int, ...]


class MigDevice(NamedTuple):
    uuid: str
    slot: int
    name: str | None
    gpu_instance: int | None
    compute_instance: int | None
    profile_id: int | None
    memory_mib: int | None
    attributes: dict[str, int]


class Mig(NamedTuple):
    enabled: bool
    pending: bool  # the other mode takes effect at the next reset
    profiles: tuple[InstanceProfile, ...]
    devices: tuple[MigDevice, ...]


class GpuState(NamedTuple):
    description: Description
    mig: Mig | None  # None: the GPU has no MIG
    clique: tuple[str, int] | None  # the cluster's UUID as hexadecimal digits, and the clique's ID
    ecc_errors: int | None
    recovery_action: int | None
    sends_xids: bool
    processes: dict[str, tuple[int, ...]]  # by GPU or MIG device, where they can be read
    checks: CheckReading = CheckReading()


class Answer(NamedTuple):
    """From one GPU. With neither field set, the GPU was skipped, or an earlier call to it still hangs."""

    state: GpuState | None = None
    error: str | None = None


class PollReport(_Message, frozen=True):
    driver: str | None
    cuda: int | None
    answers: tuple[Answer, ...]  # in the driver's order
    excluded: tuple[str, ...] = ()  # the bus IDs of the GPUs that the kernel module was told to leave alone

    def skipped(self) -> frozenset[Position]:
        count = len(self.answers)
        return frozenset(Position(n, count) for n, answer in enumerate(self.answers) if answer == Answer())


class Unchanged(_Message, frozen=True):
    """The poll gave the same PollReport as the one before."""


class ListChanged(_Message, frozen=True):
    """The driver no longer lists the GPUs that this child attached to."""


class NoDriver(_Message, frozen=True):
    problem: str
    library_missing: bool


class Repartitioned(_Message, frozen=True):
    result: Literal["done", "busy", "denied", "refused", "restored", "broken"]
    reason: str = ""
    profiles: tuple[InstanceProfile, ...] = ()  # which some GPUs name only while MIG is on


IN_USE_ON_HOST = Repartitioned("busy", "a process on the host uses it")

Request = Poll | Repartition
Reply = PollReport | Unchanged | ListChanged | NoDriver | Repartitioned
ChildMessage = Reply | Asking | Events
REQUESTS: msgspec.json.Decoder[Request] = msgspec.json.Decoder(Request)
CHILD_MESSAGES: msgspec.json.Decoder[ChildMessage | Sample] = msgspec.json.Decoder(ChildMessage | Sample)


def encode(message: Request | ChildMessage | Sample) -> bytes:
    return msgspec.json.encode(message) + b"\n"
