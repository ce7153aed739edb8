"""This module defines a fault: why a GPU or slice is withdrawn, and how sure that is.

A withdrawal can be undone, so any cause is enough for one. An eviction cannot, so it needs a confirmed cause.
`str()` puts a fault into words for people, and no code reads those.
"""

from collections.abc import Mapping
from enum import StrEnum
from typing import NamedTuple, Self

from nvdp.model import Check, Unit


class Kind(StrEnum):
    """health.json stores these words, so they never change."""

    XID = "xid"
    ECC = "ecc"
    LOST = "lost"
    HUNG = "hung"
    RECOVERY = "recovery"
    DRAIN = "drain"
    CHECK = "check"


class Standing(StrEnum):
    CONFIRMED = "confirmed"
    # The whole driver is silent, a check has not lasted yet, or an ECC error may have been contained.
    UNCONFIRMED = "unconfirmed"
    ENDED = "ended"  # the GPU only keeps its hold-down for it


_WORDS = {
    Kind.ECC: "uncorrectable ECC error",
    Kind.LOST: "the GPU does not answer",
    Kind.HUNG: "calls to the GPU hang or crash",
    Kind.RECOVERY: "the driver asks for a reset or reboot",
    Kind.DRAIN: "the driver asks to stop the GPU's peer-to-peer traffic",
}


class Cause(NamedTuple):
    kind: Kind
    standing: Standing = Standing.CONFIRMED
    xid: int | None = None
    check: Check | None = None
    problem: str = ""  # what the check found, for people
    needs_reset: bool = False  # nothing else ends it

    def __str__(self) -> str:
        return f"XID {self.xid}" if self.kind is Kind.XID else self.problem or _WORDS[self.kind]


class Fault(str):
    causes: tuple[Cause, ...]

    def __new__(cls, causes: tuple[Cause, ...]) -> Self:
        fault = super().__new__(cls, ", ".join(map(str, causes)))
        fault.causes = causes
        return fault

    @property
    def confirmed(self) -> tuple[Cause, ...]:
        """The causes that show the GPU to be broken now."""
        return tuple(cause for cause in self.causes if cause.standing is Standing.CONFIRMED)

    @property
    def needs_reset(self) -> bool:
        return any(cause.needs_reset for cause in self.confirmed)


def faults_of(unit: Unit, faults: Mapping[str, Fault]) -> list[Fault]:
    """A slice shares its GPU's fault, and a whole GPU those of its slices. `faults` is by UUID."""
    own_slices = unit.gpu.slices if unit.gpu and not unit.slice else ()
    uuids = dict.fromkeys((unit.parent, unit.uuid, *(part.uuid for part in own_slices)))
    return [faults[uuid] for uuid in uuids if uuid in faults]
