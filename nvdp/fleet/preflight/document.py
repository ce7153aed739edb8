"""This module types what `nvdp plan --cluster` prints."""

import msgspec
from msgspec import UNSET, UnsetType

from nvdp.fleet.documents import Output, ReasonFacts


class ForecastResource(Output):
    capacity: int = 0
    healthy: int = 0
    devices: list[str] = msgspec.field(default_factory=list)  # as "node/index", since no UUID is known
    alias_of: str | UnsetType = UNSET


class PresentResource(Output):
    capacity: int


class GroupGpus(Output):
    product: str
    profile: str | None
    count: int


class EqualNodes(Output):
    nodes: list[str]
    config_key: str | None
    gpus: list[GroupGpus]
    before: dict[str, int]
    after: dict[str, int]


class StrandedWorkload(Output):
    namespace: str
    kind: str
    name: str
    code: str
    message: str
    facts: ReasonFacts


class OpenedQuota(Output):
    namespace: str
    name: str
    code: str
    message: str
    facts: ReasonFacts


class AwaitedPod(Output):
    node: str
    namespace: str
    pod: str
    resources: list[str]
    certain: bool


class NodesReason(Output):
    nodes: list[str]
    code: str
    message: str
    facts: ReasonFacts


class PreflightDocument(Output):
    resources: dict[str, ForecastResource]
    before: dict[str, PresentResource]
    groups: list[EqualNodes]
    stranded: list[StrandedWorkload]
    quotas: list[OpenedQuota]
    handovers: list[AwaitedPod]
    refused: list[NodesReason]
    unjudged: list[NodesReason]
    assumptions: list[NodesReason]
    warning_details: list[NodesReason]
    warnings: list[str]
    not_seen: list[str]
