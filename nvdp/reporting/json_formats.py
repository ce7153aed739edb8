"""This module declares the JSON that `nvdp plan` and `nvdp status` print.

Scripts read it, so keys may be added but never changed. A field's key is its name in camelCase, and a field
that is UNSET has no key. `nvdp status` may ask an older or a newer daemon, so a field that is added needs a
default, and a word such as a state is plain text.
"""

from typing import Any, Self

import msgspec
from msgspec import UNSET, UnsetType

from nvdp.support.reasons import Reason


class JsonObject(msgspec.Struct, rename="camel"):
    def as_dict(self) -> dict[str, Any]:
        document: dict[str, Any] = msgspec.to_builtins(self)
        return document


class ReasonEntry(JsonObject):
    code: str
    message: str
    facts: dict[str, Any]

    @classmethod
    def of(cls, reason: Reason) -> Self:
        return cls(**reason.as_dict())


class ResourceEntry(JsonObject):
    capacity: int
    healthy: int
    devices: list[str]  # UUIDs; an alias lists none, so that no total counts a GPU twice
    alias_of: str | UnsetType = UNSET
    # The UUIDs that a partial alias fits. Its base then gives the kubelet no NUMA nodes.
    carriers: list[str] | UnsetType = UNSET
    taken: int | UnsetType = UNSET  # those of its healthy devices that pods hold without it
    registered: bool | UnsetType = UNSET  # only in a status


class DeviceEntry(JsonObject, kw_only=True):
    """A GPU, a slice or an IMEX channel. A GPU that was skipped has only its index, state and reason."""

    index: str
    uuid: str | UnsetType = UNSET
    product: str | UnsetType = UNSET
    numa: tuple[int, ...] | UnsetType = UNSET
    resource: str | UnsetType | None = UNSET
    replicas: int | UnsetType = UNSET
    sharing: str | UnsetType = UNSET
    state: str
    reason: str
    code: str = ""  # the reason's, as are the facts
    facts: dict[str, Any] = {}
    holders: list[str] | UnsetType = UNSET
    health: str | UnsetType = UNSET  # only in a status


class PlanDocument(JsonObject, kw_only=True):
    """What a preview and a status have in common."""

    resources: dict[str, ResourceEntry]
    devices: list[DeviceEntry]
    unoffered_aliases: list[ReasonEntry] = []
    pass_device_specs: bool
    warnings: list[str]
    warning_details: list[ReasonEntry] = []


class ConfigEntry(JsonObject):
    path: str | None
    key: str | None
    hash: str  # of the config that is being served; empty if none is
    in_force: bool
    problems: tuple[str, ...]  # why the file on disk is not in force


class CordonEntry(JsonObject):
    index: str | None  # None: the card is not in the node
    uuid: str
    reason: str


class FenceEntry(JsonObject):
    closed: list[str]
    outcomes: dict[str, int]


class StatusDocument(PlanDocument, kw_only=True):
    """`nvdp status`."""

    version: str
    config: ConfigEntry
    driver_problem: str | None
    waiting_for: str | None
    reset_needed: list[str]  # UUIDs
    released_seconds: int = 0
    cordons: list[CordonEntry] = []
    fence: FenceEntry | None = None  # None: it is off


class LayoutEntry(JsonObject):
    index: str
    uuid: str
    before: list[str] | None  # the slices' profiles; None: MIG is off
    after: list[str] | None
    compute_slices: int


class ChangeEntry(JsonObject):
    index: str
    uuid: str
    before: str
    after: str
    aliases_before: list[str]
    aliases_after: list[str]
    waits_for: list[str] | None  # None: the GPU's holders are not known


class PreviewDocument(PlanDocument, kw_only=True):
    """`nvdp plan` for one config on one node."""

    mig_layouts: list[LayoutEntry]
    changes: list[ChangeEntry] | UnsetType = UNSET  # only with --from


class PlannedEntry(PreviewDocument):
    node: str | None  # None: this node
    config_key: str | None
    problems: list[ReasonEntry]


class UnplannedEntry(JsonObject):
    """A config that was refused, or that --check judged without a node. Only the latter has warnings."""

    node: str | None
    config_key: str | None
    problems: list[ReasonEntry]
    warnings: list[str] | UnsetType = UNSET
    warning_details: list[ReasonEntry] | UnsetType = UNSET


class PlansDocument(JsonObject):
    """`nvdp plan` with --all-keys, --check or several nodes."""

    plans: list[PlannedEntry | UnplannedEntry]
    # These two are about which key a node with no label gets.
    problems: list[ReasonEntry]
    warning_details: list[ReasonEntry]
