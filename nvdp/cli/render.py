"""This module draws the documents of `nvdp plan` and `nvdp status` as text for people.

It reads only the JSON that `-o json` prints, so the two forms cannot disagree.
"""

from nvdp.cli.tables import table
from nvdp.planning.steps.aliases import ALIAS_NOT_OFFERED
from nvdp.reporting.status_document import Document
from nvdp.support.errors import one_line

_SLICE_WIDTH = 9


def plan_tables(document: Document) -> str:
    """The warnings are left to the caller, which prints them on standard error."""
    resources = [
        (name, resource["capacity"], len(resource["devices"]))
        for name, resource in _real_resources(document).items()
    ]
    aliases = [(name, alias["aliasOf"], alias["capacity"]) for name, alias in _aliases(document).items()]
    devices = [(*_identity(device), device["state"], device["reason"]) for device in document["devices"]]
    return _paragraphs(
        table("RESOURCE CAPACITY DEVICES", resources),
        table("ALIAS OF CAPACITY", aliases) if aliases else "",
        _unoffered_aliases(document),
        table("GPU PRODUCT RESOURCE REPLICAS STATE REASON", devices),
    )


def status_tables(document: Document) -> str:
    resources = [(name, *_counts(resource)) for name, resource in _real_resources(document).items()]
    aliases = [(name, alias["aliasOf"], *_counts(alias)) for name, alias in _aliases(document).items()]
    devices = [
        (
            *_identity(device),
            device.get("health"),
            device["state"],
            ",".join(device.get("holders", ())),
            device["reason"],
        )
        for device in document["devices"]
    ]
    cordons = [(cordon["index"], cordon["uuid"], cordon["reason"]) for cordon in document.get("cordons", ())]
    # The table above them already says why an alias is not offered.
    shown = {
        warning["message"]
        for warning in document.get("warningDetails", ())
        if warning["code"] == ALIAS_NOT_OFFERED.code
    }
    return _paragraphs(
        "\n".join(_headlines(document)),
        table("RESOURCE CAPACITY HEALTHY REGISTERED", resources),
        table("ALIAS OF CAPACITY HEALTHY REGISTERED", aliases) if aliases else "",
        _unoffered_aliases(document),
        table("GPU PRODUCT RESOURCE REPLICAS HEALTH STATE HOLDERS REASON", devices),
        table("CORDONED UUID REASON", cordons) if cordons else "",
        "\n".join(f"Warning: {one_line(text)}" for text in document["warnings"] if text not in shown),
    )


def changes_table(changes: list[Document]) -> str:
    def with_aliases(summary: str, aliases: list[str]) -> str:
        return f"{summary} (also as {', '.join(aliases)})" if aliases else summary

    def waits(holders: list[str] | None) -> str:
        return "any pod that holds it in its old form" if holders is None else ", ".join(holders) or "nothing"

    rows = [
        (
            change["index"],
            with_aliases(change["before"], change["aliasesBefore"]),
            with_aliases(change["after"], change["aliasesAfter"]),
            waits(change["waitsFor"]),
        )
        for change in changes
    ]
    return table("GPU BEFORE AFTER WAITS-FOR", rows) if rows else "No GPU changes."


def layouts_table(layouts: list[Document]) -> str:
    rows = [
        (layout["index"], when, _draw_layout(layout[when], layout["computeSlices"]))
        for layout in layouts
        for when in ("before", "after")
    ]
    return table("GPU MIG SLICES", rows)


def _paragraphs(*paragraphs: str) -> str:
    return "\n\n".join(filter(None, paragraphs))


def _headlines(document: Document) -> list[str]:
    config = document["config"]
    source = "/".join(filter(None, (config["path"], config["key"])))
    verdict = "in force" if config["inForce"] else "on disk is NOT in force"
    state = f"{source} {verdict}" if source else "none given, so the defaults apply"
    serving = f" (serving {config['hash']})" if config["hash"] else ""
    notes = {
        "Driver": document["driverProblem"],
        "Waiting for": document["waitingFor"],
        "Reset or reboot needed": ", ".join(document["resetNeeded"]),
    }
    if seconds := document.get("releasedSeconds"):
        notes["Released"] = f"the driver is closed for another {seconds} s, so health is not being watched"
    if fence := document.get("fence"):
        notes["Fence"] = f"holding {', '.join(fence['closed'])} at 0" if fence["closed"] else "on, and open"
    return [
        f"Config: {state}{serving}",
        *(f"  {problem}" for problem in config["problems"]),
        *(f"{title}: {note}" for title, note in notes.items() if note),
    ]


def _real_resources(document: Document) -> dict[str, Document]:
    return {name: resource for name, resource in document["resources"].items() if "aliasOf" not in resource}


def _aliases(document: Document) -> dict[str, Document]:
    return {name: resource for name, resource in document["resources"].items() if "aliasOf" in resource}


def _counts(resource: Document) -> tuple[int, int, str]:
    return resource["capacity"], resource["healthy"], "yes" if resource["registered"] else "no"


def _unoffered_aliases(document: Document) -> str:
    facts = [reason["facts"] for reason in document.get("unofferedAliases", ())]
    rows = [(alias["alias"], alias["base"], alias["why"]) for alias in facts]
    return table("ALIAS-NOT-OFFERED OF REASON", rows) if rows else ""


def _identity(device: Document) -> tuple[object, ...]:
    """The columns GPU, PRODUCT, RESOURCE and REPLICAS."""
    replicas = None
    if device.get("resource"):
        sharing = "" if device["sharing"] == "none" else f" ({device['sharing']})"
        replicas = f"{device['replicas']}{sharing}"
    return device["index"], device.get("product"), device.get("resource"), replicas


def _draw_layout(profiles: list[str] | None, compute_slices: int) -> str:
    """Each box is as wide as its share of the GPU's compute slices."""

    def box(text: str, slices: int) -> str:
        return f"[{text:^{slices * _SLICE_WIDTH - 2}}]"

    if not profiles:
        return box("whole GPU" if profiles is None else "MIG on, no slices", compute_slices)
    return "".join(box(profile, int(profile[0]) if profile[0].isdecimal() else 1) for profile in profiles)
