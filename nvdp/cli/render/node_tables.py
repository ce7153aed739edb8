"""This module turns the documents of `nvdp plan` and `nvdp status` into tables for people, or into JSON.

Both forms come from the same document, so they cannot disagree.
"""

import json

from msgspec import UNSET

from nvdp.cli.render.tables import table
from nvdp.planning.steps.aliases import ALIAS_NOT_OFFERED
from nvdp.reporting.json_formats import (
    ChangeEntry,
    DeviceEntry,
    JsonObject,
    LayoutEntry,
    PlanDocument,
    PreviewDocument,
    ResourceEntry,
    StatusDocument,
)
from nvdp.support.errors import one_line

_SLICE_WIDTH = 9


def as_json(document: JsonObject) -> str:
    return json.dumps(document.as_dict(), indent=2)


def preview_tables(document: PreviewDocument) -> str:
    """The warnings are left to the caller, which prints them on standard error."""
    return _paragraphs(
        plan_tables(document),
        _layouts_table(document.mig_layouts) if document.mig_layouts else "",
        "" if document.changes is UNSET else _changes_table(document.changes),
    )


def plan_tables(document: PlanDocument) -> str:
    resources = [(name, real.capacity, len(real.devices)) for name, real in _real_resources(document).items()]
    aliases = [(name, alias.alias_of, alias.capacity) for name, alias in _aliases(document).items()]
    devices = [(*_identity(device), device.state, device.reason) for device in document.devices]
    return _paragraphs(
        table("RESOURCE CAPACITY DEVICES", resources),
        table("ALIAS OF CAPACITY", aliases) if aliases else "",
        _partial_aliases(document),
        _unoffered_aliases(document),
        table("GPU PRODUCT RESOURCE REPLICAS STATE REASON", devices),
    )


def status_tables(document: StatusDocument) -> str:
    resources = [(name, *_counts(real)) for name, real in _real_resources(document).items()]
    aliases = [(name, alias.alias_of, *_counts(alias)) for name, alias in _aliases(document).items()]
    devices = [
        (*_identity(device), device.health or "", device.state, ",".join(device.holders or ()), device.reason)
        for device in document.devices
    ]
    cordons = [(cordon.index, cordon.uuid, cordon.reason) for cordon in document.cordons]
    # The table above them already says why an alias is not offered.
    shown = {detail.message for detail in document.warning_details if detail.code == ALIAS_NOT_OFFERED.code}
    return _paragraphs(
        "\n".join(_headlines(document)),
        table("RESOURCE CAPACITY HEALTHY REGISTERED", resources),
        table("ALIAS OF CAPACITY HEALTHY REGISTERED", aliases) if aliases else "",
        _partial_aliases(document),
        _unoffered_aliases(document),
        table("GPU PRODUCT RESOURCE REPLICAS HEALTH STATE HOLDERS REASON", devices),
        table("CORDONED UUID REASON", cordons) if cordons else "",
        "\n".join(f"Warning: {one_line(text)}" for text in document.warnings if text not in shown),
    )


def _changes_table(changes: list[ChangeEntry]) -> str:
    def with_aliases(summary: str, aliases: list[str]) -> str:
        return f"{summary} (also as {', '.join(aliases)})" if aliases else summary

    def waits(holders: list[str] | None) -> str:
        return "any pod that holds it in its old form" if holders is None else ", ".join(holders) or "nothing"

    rows = [
        (
            change.index,
            with_aliases(change.before, change.aliases_before),
            with_aliases(change.after, change.aliases_after),
            waits(change.waits_for),
        )
        for change in changes
    ]
    return table("GPU BEFORE AFTER WAITS-FOR", rows) if rows else "No GPU changes."


def _layouts_table(layouts: list[LayoutEntry]) -> str:
    rows = [
        (layout.index, when, _draw_layout(profiles, layout.compute_slices))
        for layout in layouts
        for when, profiles in (("before", layout.before), ("after", layout.after))
    ]
    return table("GPU MIG SLICES", rows)


def _paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _headlines(document: StatusDocument) -> list[str]:
    config = document.config
    source = "/".join(filter(None, (config.path, config.key)))
    verdict = "in force" if config.in_force else "on disk is NOT in force"
    state = f"{source} {verdict}" if source else "none given, so the defaults apply"
    serving = f" (serving {config.hash})" if config.hash else ""
    notes = {
        "Driver": document.driver_problem,
        "Waiting for": document.waiting_for,
        "Reset or reboot needed": ", ".join(document.reset_needed),
    }
    if seconds := document.released_seconds:
        notes["Released"] = f"the driver is closed for another {seconds} s, so health is not being watched"
    if fence := document.fence:
        notes["Fence"] = f"holding {', '.join(fence.closed)} at 0" if fence.closed else "on, and open"
    return [
        f"Config: {state}{serving}",
        *(f"  {problem}" for problem in config.problems),
        *(f"{title}: {note}" for title, note in notes.items() if note),
    ]


def _real_resources(document: PlanDocument) -> dict[str, ResourceEntry]:
    return {name: resource for name, resource in document.resources.items() if not resource.alias_of}


def _aliases(document: PlanDocument) -> dict[str, ResourceEntry]:
    return {name: resource for name, resource in document.resources.items() if resource.alias_of}


def _counts(resource: ResourceEntry) -> tuple[int, int, str]:
    return resource.capacity, resource.healthy, "yes" if resource.registered else "no"


def _partial_aliases(document: PlanDocument) -> str:
    partial = {name: alias for name, alias in _aliases(document).items() if alias.carriers}
    lines = []
    for name, alias in partial.items():
        indices = [device.index for device in document.devices if device.uuid in (alias.carriers or ())]
        taken = f" Pods that did not ask for it have {alias.taken} in use." if alias.taken else ""
        lines.append(f"{name} fits only GPU {', '.join(indices)}.{taken}")
    for base in dict.fromkeys(alias.alias_of for alias in partial.values()):
        lines.append(
            f"nvdp chooses each card of {base}, so that name gives the Topology Manager no NUMA nodes."
        )
    return "\n".join(lines)


def _unoffered_aliases(document: PlanDocument) -> str:
    facts = [reason.facts for reason in document.unoffered_aliases]
    rows = [(alias["alias"], alias["base"], alias["why"]) for alias in facts]
    return table("ALIAS-NOT-OFFERED OF REASON", rows) if rows else ""


def _identity(device: DeviceEntry) -> tuple[object, ...]:
    """The columns GPU, PRODUCT, RESOURCE and REPLICAS."""
    replicas = None
    if device.resource:
        sharing = "" if device.sharing == "none" else f" ({device.sharing})"
        replicas = f"{device.replicas}{sharing}"
    return device.index, device.product or "", device.resource or "", replicas


def _draw_layout(profiles: list[str] | None, compute_slices: int) -> str:
    """Each box is as wide as its share of the GPU's compute slices."""

    def box(text: str, slices: int) -> str:
        return f"[{text:^{slices * _SLICE_WIDTH - 2}}]"

    if not profiles:
        return box("whole GPU" if profiles is None else "MIG on, no slices", compute_slices)
    return "".join(box(profile, int(profile[0]) if profile[0].isdecimal() else 1) for profile in profiles)
