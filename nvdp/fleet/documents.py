"""This module types what the cluster commands print with `-o json`, and their tables are drawn from the same.

Scripts read these, so a field that was released keeps its name and meaning. One that is UNSET is left out.
A reason stands as `code`, `message` and `facts`.
"""

from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

ReasonFacts = dict[str, Any]


class Output(msgspec.Struct, rename="camel"):
    pass


def as_builtins(document: object) -> Any:
    # msgspec takes no subclass of str or int, which a reason and a quantity are.
    return msgspec.to_builtins(document, enc_hook=lambda v: int(v) if isinstance(v, int) else str(v))


class WarningDetail(Output):
    code: str
    message: str
    facts: ReasonFacts


# nvdp usage


class UnitUse(Output):
    nodes: int
    capacity: int
    healthy: int
    requested: int
    free: int


class ResourceUse(Output):
    """As the scheduler counts the name. Where that is in several units, `by_unit` has the totals to read."""

    nodes: int
    capacity: int
    healthy: int
    requested: int
    free: int
    pending: int
    alias_of: str | UnsetType = UNSET
    by_unit: dict[str, UnitUse] | UnsetType = UNSET


class ModelResourceUse(Output):
    name: str
    unit: str
    capacity: int
    healthy: int
    requested: int
    free: int
    alias_of: str | UnsetType = UNSET
    base_unit: str | UnsetType = UNSET  # of an alias, where this model has it in several


class ModelUse(Output):
    nodes: int = 0
    cards: int = 0  # without the uncounted nodes
    uncounted_nodes: int = 0  # those on which nothing says how many cards there are
    resources: list[ModelResourceUse] = []


class NodeResourceUse(Output):
    model: str
    unit: str
    capacity: int
    healthy: int
    requested: int
    free: int
    alias_of: str | UnsetType = UNSET


class NodeUse(Output):
    cards: dict[str, int | None]  # by model; None where nothing says
    schedulable: bool
    resources: dict[str, NodeResourceUse]


class ScopedShare(Output):
    name: str
    scope: str
    quota: int
    used: int
    left: int


class NamespaceShare(Output):
    quota: int | None  # None limits nothing
    used: int  # pending pods too, as a quota counts
    left: int | None
    alias_of: str | UnsetType = UNSET
    scoped: list[ScopedShare] | UnsetType = UNSET
    # For an alias: the devices of its model that the scheduled pods have, whatever they asked for.
    held: int | UnsetType = UNSET
    held_at_most: int | UnsetType = UNSET  # where the model of some is not known
    held_by_unit: dict[str, int] | UnsetType = UNSET  # where they are in several units
    over_limit: bool | UnsetType = UNSET  # only if true


class UsageDocument(Output):
    """The cluster's totals are None for someone who may read one namespace alone."""

    resources: dict[str, ResourceUse] | None
    units: dict[str, list[str]] | None
    models: dict[str, ModelUse] | None
    nodes: dict[str, NodeUse] | None
    namespaces: dict[str, dict[str, NamespaceShare]]
    warning_details: list[WarningDetail]


# nvdp status --cluster


class NodeException(Output):
    category: str
    node: str
    code: str
    message: str
    facts: ReasonFacts
    gpu: str | None = None
    uuid: str | None = None
    resource: str | None = None
    waits_for: list[str] = []
    pods: list[str] = []  # the first ten that hold a faulty GPU; the first releases do not publish them


class FleetResource(Output):
    nodes: int = 0
    capacity: int = 0
    healthy: int = 0
    alias_of: str | UnsetType = UNSET
    partial_nodes: int | UnsetType = UNSET  # those on which the alias fits only some devices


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
    notes: list[NodeException] = []  # what follows from the config, and needs no attention


# nvdp plan --cluster


class ForecastResource(Output):
    capacity: int = 0
    healthy: int = 0
    devices: list[str] = []  # as "node/index", since no UUID is known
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


# nvdp explain


class ExplainedReason(Output):
    code: str
    message: str
    facts: ReasonFacts
    fix: str


class ExplainDocument(Output):
    kind: str
    namespace: str
    name: str
    phase: str | None
    requests: dict[str, int]
    reasons: list[ExplainedReason]
    scheduler_message: str | None
    not_seen: list[str]


# nvdp quota --check


class OpenNamespace(Output):
    namespace: str
    quotas: list[str]
    names: list[str]  # the GPU names that not all its pods are limited in, or whose limit they can pass


class AuditDocument(Output):
    checked: list[str]
    names: list[str]
    open: list[OpenNamespace]
    warning_details: list[WarningDetail]
