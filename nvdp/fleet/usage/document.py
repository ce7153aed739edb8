"""This module types what `nvdp usage` prints."""

import msgspec
from msgspec import UNSET, UnsetType

from nvdp.fleet.documents import Output, WarningDetail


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
    resources: list[ModelResourceUse] = msgspec.field(default_factory=list)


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
    offered: bool | UnsetType = UNSET  # only if false: no node lists the name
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
