"""The daemon and its NVML child exchange these messages, one to a line: the type's name, then JSON.

They are NamedTuples so that the child can write them with the standard library alone. The daemon checks
what it reads against the annotations, with msgspec.
"""

import json
from typing import Literal, NamedTuple


class Position(NamedTuple):
    """A place in the driver's list. It is all that is known of a GPU before the GPU has answered."""

    driver_index: int
    gpu_count: int  # in a list of another length, the index may mean another GPU


class Poll(NamedTuple):
    """Asks about every GPU. The reply is PollReport, Unchanged, ListChanged or NoDriver."""

    driver_roots: tuple[str, ...]
    numa_by_socket: bool
    skipped: tuple[Position, ...] = ()
    about_to_reset: tuple[str, ...] = ()  # UUIDs; listening for a GPU's events could block its reset


class Repartition(NamedTuple):
    """Asks for a MIG layout. The reply is Repartitioned."""

    uuid: str
    change: str  # a MigChange as JSON


class Asking(NamedTuple):
    """Comes before the calls on a GPU, so that a hang or a crash can be laid to that GPU."""

    position: Position


class Fault(NamedTuple):
    uuid: str
    xid: int | None  # None: a double-bit ECC error
    gpu_instance: int | None


class Events(NamedTuple):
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


class Answer(NamedTuple):
    """From one GPU. With neither field set, the GPU was skipped, or an earlier call to it still hangs."""

    state: GpuState | None = None
    error: str | None = None


class PollReport(NamedTuple):
    driver: str | None
    cuda: int | None
    answers: tuple[Answer, ...]  # in the driver's order
    excluded_count: int = 0  # of the GPUs that the kernel module was told to leave alone

    def skipped(self) -> frozenset[Position]:
        count = len(self.answers)
        return frozenset(Position(n, count) for n, answer in enumerate(self.answers) if answer == Answer())


class Unchanged(NamedTuple):
    """The poll gave the same PollReport as the one before."""


class ListChanged(NamedTuple):
    """The driver no longer lists the GPUs that this child attached to."""


class NoDriver(NamedTuple):
    problem: str
    library_missing: bool


class Repartitioned(NamedTuple):
    result: Literal["done", "busy", "denied", "refused", "restored", "broken"]
    reason: str = ""
    profiles: tuple[InstanceProfile, ...] = ()  # which some GPUs name only while MIG is on


IN_USE_ON_HOST = Repartitioned("busy", "a process on the host uses it")

Request = Poll | Repartition
Reply = PollReport | Unchanged | ListChanged | NoDriver | Repartitioned
ChildMessage = Reply | Asking | Events


def encode(message: Request | ChildMessage) -> bytes:
    return f"{type(message).__name__} {json.dumps(message)}\n".encode()


def decode_request(line: bytes) -> Request:
    name, _, body = line.decode().partition(" ")
    if name == Repartition.__name__:
        return Repartition(*json.loads(body))
    poll = Poll(*json.loads(body))
    return poll._replace(skipped=tuple(Position(*position) for position in poll.skipped))
