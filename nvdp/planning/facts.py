"""This module holds everything that plan() needs to know, since plan() does no I/O.

The defaults describe an idle, healthy node that lacks nothing.
"""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import NamedTuple

from nvdp.config.settings import Settings
from nvdp.model import EMPTY, Claim, MpsDaemon, Node
from nvdp.planning.faults.fault import Fault


@dataclass(frozen=True)
class ServedAs:
    """How a unit was last served. It outlives the unit, so a vanished slice can still be placed."""

    resource: str
    device_id: str  # the highest
    parent: str
    gpu_instance: int | None = None
    mps: bool = False


class OtherPlugins(NamedTuple):
    """Other device plugins on the node."""

    sockets: tuple[str, ...] = ()
    advertised: dict[str, frozenset[str]] = EMPTY  # IDs by a name that is not ours


class Holders(NamedTuple):
    claims: tuple[Claim, ...] = ()
    forms: dict[str, ServedAs] = EMPTY  # how each unit was last served, by its UUID
    unknown: bool = False  # anything may be held, in any form
    blind_spot: str = ""  # why nvdp cannot see pods end, and the cure
    readmitting: frozenset[tuple[str, str]] = frozenset()  # the devices that a restarted kubelet checks again
    others: OtherPlugins = OtherPlugins()
    processes: dict[Claim, frozenset[int]] = EMPTY  # for claims that only running processes still stand for
    covered: dict[tuple[str, str], frozenset[str]] = (
        EMPTY  # by device: the aliases that its pod has a token of
    )


class PodWatch(NamedTuple):
    """What the node's pods mean for the tokens of partial aliases."""

    is_blind: bool = False  # nvdp cannot tell which pod is being admitted
    awaited: dict[str, int] = EMPTY  # for each paused alias, the free tokens that bound pods need


class Outcome(StrEnum):
    BUSY = "busy"
    REFUSED = "refused"  # does not fit, or not allowed: trying again cannot help
    RESTORED = "restored"
    BROKEN = "broken"


class MigFailure(NamedTuple):
    """Why the last attempt at a MIG layout did not end in it."""

    layout: str
    outcome: Outcome
    reason: str
    at: float = 0.0
    tries: int = 1


class Cdi(NamedTuple):
    """The CDI names that resolve on this node."""

    names: dict[str, str] = EMPTY  # by unit UUID
    extras: tuple[str, ...] = ()
    problem: str = "its CDI spec is being generated"


@dataclass(frozen=True)
class Mps:
    running: dict[str, MpsDaemon] = field(default_factory=dict)
    answering: tuple[str, ...] = ()
    problems: dict[str, str] = field(default_factory=dict)
    at: float = 0.0
    # The GPUs that are in exclusive mode as they join or leave a resource's daemon.
    moving: dict[str, tuple[str, ...]] = field(default_factory=dict)
    faulty: tuple[str, ...] = ()  # the resources whose server is in its fault state
    waiting: dict[str, tuple[int, ...]] = field(default_factory=dict)  # the user IDs of clients that hang


class Facts(NamedTuple):
    settings: Settings
    node: Node
    faults: dict[str, Fault] = EMPTY  # by GPU or slice UUID
    holders: Holders = Holders()
    changing: frozenset[str] = frozenset()  # GPUs that are being partitioned at this moment
    mig_failures: dict[str, MigFailure] = EMPTY  # by GPU UUID
    missing_channels: dict[int, str] = EMPTY
    cdi: Cdi | None = None
    mps: Mps | None = None
    now: float = 0.0
    cordons: dict[str, str] = EMPTY  # the operator's reason, by GPU UUID
    pod_watch: PodWatch = PodWatch()
    sees_host_processes: bool = True  # the driver lists only those of its caller's PID namespace
