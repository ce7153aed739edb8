"""This module declares what the daemon needs of the driver, so that a simulated node can take its place."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Protocol

from nvdp.config.settings import Flags
from nvdp.hardware.use.samples import Sample
from nvdp.model import Event, MigChange, Node, Notice, Reading
from nvdp.planning.facts import MigFailure


@dataclass(frozen=True)
class GpuInventory:
    """What one poll of every GPU gave. Each poll makes a new object."""

    node: Node = field(default_factory=Node)
    readings: dict[str, Reading] = field(default_factory=dict)
    unmonitored: frozenset[str] = frozenset()
    notices: tuple[Notice, ...] = ()
    # Process IDs by GPU or slice UUID. A device whose processes cannot be read has no entry.
    processes: dict[str, frozenset[int]] = field(default_factory=dict)
    polled_at: float = 0.0  # when the poll began, by the monotonic clock
    missing: tuple[str, ...] = ()  # the PCI addresses of GPUs that the driver should have, and has not


@dataclass(frozen=True)
class DriverSnapshot:
    """The hardware at one moment. A GPU leaves `changing` in the same step as its new layout appears."""

    inventory: GpuInventory | None = None  # None until the driver has first answered or failed
    problem: str | None = None  # why there is no driver
    changing: frozenset[str] = frozenset()
    mig_failures: dict[str, MigFailure] = field(default_factory=dict)
    released_until: float | None = None  # by the monotonic clock, while `release` keeps the driver closed


class Driver(Protocol):
    """No method but `release` and `stop` waits for the driver."""

    def configure(self, flags: Flags) -> None:
        """Start at the first call. Later calls matter only if a flag that concerns the driver changed."""

    def follow_samples(self, seconds: float, on_sample: Callable[[Sample], None]) -> None:
        """Have the GPUs' use sampled about that often. Call it first. `on_sample` must not block."""

    def take(self) -> tuple[DriverSnapshot, list[Event]]:
        """The latest snapshot, and the faults since the last call."""

    def repartition(self, change: MigChange, *upcoming: MigChange) -> None:
        """Begin this change, unless one is under way. The next snapshot has the GPU in `changing`.

        The upcoming changes are only a hint of what to prepare for. None is made until it is asked for.
        """

    def poll_now(self) -> None:
        """Take a new inventory soon."""

    def release(self, seconds: float) -> None:
        """Return once no process of nvdp has the driver open, and keep it so. 0 ends that.

        Raises MachineError if the driver cannot be closed.
        """

    def stop(self, seconds: float) -> None: ...
