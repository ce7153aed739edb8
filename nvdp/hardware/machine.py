"""What the daemon needs of a node's hardware, real or simulated."""

from typing import NamedTuple, Protocol

from nvdp.config.settings import Flags
from nvdp.model import Event, MigChange, Node, Notice, Reading
from nvdp.planning.facts import Cdi, Setback
from nvdp.support.errors import MachineError
from nvdp.support.records import EMPTY


class NeedsRestart(MachineError):
    """This process cannot reach the driver again: it cannot unload a library, or regain device nodes."""


class Survey(NamedTuple):
    node: Node = Node()
    readings: dict[str, Reading] = EMPTY
    unmonitored: frozenset[str] = frozenset()
    notices: tuple[Notice, ...] = ()


class Machine(Protocol):
    """The first four methods may hang with the driver, and belong to one thread."""

    def survey(self, flags: Flags, released: frozenset[str]) -> Survey:
        """Look at every GPU, keeping none of `released` open. Raises MachineError without a driver."""

    def wait(self, seconds: float) -> tuple[list[Event], bool]:
        """The next faults, and whether anything happened that calls for a survey."""

    def repartition(self, change: MigChange, flags: Flags, released: frozenset[str]) -> Setback | None: ...

    def close(self) -> None: ...

    def missing_channels(self, flags: Flags, channels: list[int], *, create: bool) -> dict[int, str]: ...

    def resolve_cdi(self, flags: Flags, node: Node, *, generate: bool) -> Cdi: ...
