"""This module types what `nvdp status --cluster` prints."""

import msgspec
from msgspec import UNSET, UnsetType

from nvdp.fleet.documents import Output, ReasonFacts


class NodeException(Output):
    category: str
    node: str
    code: str
    message: str
    facts: ReasonFacts
    gpu: str | None = None
    uuid: str | None = None
    resource: str | None = None
    waits_for: list[str] = msgspec.field(default_factory=list)
    pods: list[str] = msgspec.field(default_factory=list)  # the first ten that hold a faulty GPU


class FleetResource(Output):
    nodes: int = 0
    capacity: int = 0
    healthy: int = 0
    alias_of: str | UnsetType = UNSET
    partial_nodes: int | UnsetType = UNSET  # those on which the alias fits only some devices
    taken: int | UnsetType = UNSET  # there, the healthy devices that pods hold without the alias


class FleetConfig(Output):
    key: str | None
    hash: str
    nodes: int | UnsetType = UNSET


class FleetSummary(Output):
    nodes: int
    reporting: int
    with_exceptions: int
    resources: dict[str, FleetResource]
    configs: list[FleetConfig]
    versions: dict[str, int]


class FleetNodeResource(Output):
    capacity: int
    healthy: int
    alias_of: str | None


class FleetNode(Output):
    current: bool
    version: str | None
    config: FleetConfig | None
    resources: dict[str, FleetNodeResource]


class FleetDocument(Output):
    exceptions: list[NodeException]
    summary: FleetSummary
    nodes: dict[str, FleetNode]
    notes: list[NodeException] = msgspec.field(
        default_factory=list
    )  # what follows from the config, and needs no attention
