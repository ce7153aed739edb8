"""This module types what `nvdp top -o json` prints, and its tables are drawn from the same.

Scripts read it, so a field that was released keeps its name and meaning. What cannot be known is null.
"""

from msgspec import UNSET, UnsetType

from nvdp.fleet.documents import Output, WarningDetail
from nvdp.fleet.top.node_use import DeviceUse


class ContainerRow(Output):
    """One container, over all of its GPUs and slices."""

    node: str | None
    namespace: str
    pod: str
    container: str
    model: str  # "mixed" if it has several
    gpus: list[str]  # their indices
    devices: list[str]  # their UUIDs
    held_cards: float | None
    memory_used_bytes: int | None
    memory_share_bytes: int | None
    utilization_ratio: float | None  # the mean of its devices
    idle_seconds: int | None  # since the last work on any of them
    over_share: bool
    unclaimed: bool
    unknown: WarningDetail | None  # why a value is null


class Unanswered(Output):
    node: str
    message: str


class Top(Output):
    containers: list[ContainerRow]
    unanswered: list[Unanswered]
    gpus: list[DeviceUse] | UnsetType = UNSET  # for one node
    # The next two come with --idle. The second counts the holders that may be idle too, for all nvdp knows.
    idle_card_hours: dict[str, float] | UnsetType = UNSET  # by namespace, the most first
    unmeasured_holders: int | UnsetType = UNSET
