"""What `nvdp plan` shows beyond one plan: the difference from another, and MIG layouts before and after."""

from nvdp.model import Gpu, Node, Offer, Plan, State
from nvdp.reporting.status import Document
from nvdp.reporting.tables import table


def describe_changes(before: Plan, after: Plan, busy: Plan | None) -> list[Document]:
    """`busy` is the new config's plan with the node's real holders, where those can be read."""
    old, new = _forms(before), _forms(after)
    waits: dict[str, list[Offer]] = {}
    for offer in busy.offers if busy else ():
        if offer.state is State.WAITING:
            waits.setdefault(offer.unit.parent, []).append(offer)
    changes = []
    for uuid, offers in (old | new).items():
        was, will_be = _summary(old.get(uuid, [])), _summary(new.get(uuid, []))
        holders = sorted({claim.holder for offer in waits.get(uuid, ()) for claim in offer.holders})
        if was != will_be or holders:
            unit = offers[0].unit
            index = str(unit.gpu.index) if unit.gpu else f"channel{unit.index}"
            change = {"index": index, "uuid": uuid, "before": was, "after": will_be}
            changes.append(change | {"waitsFor": holders if busy else None})
    return changes


def _forms(plan: Plan) -> dict[str, list[Offer]]:
    forms: dict[str, list[Offer]] = {}
    for offer in plan.offers:
        forms.setdefault(offer.unit.parent, []).append(offer)
    return forms


def _summary(offers: list[Offer]) -> str:
    counts: dict[str, int] = {}
    for offer in offers:
        if offer.resource:
            name = offer.resource + (f" ({offer.sharing})" if offer.sharing != "none" else "")
            counts[name] = counts.get(name, 0) + offer.replicas
    return ", ".join(f"{count} x {name}" for name, count in counts.items()) or "not offered"


def changes_table(changes: list[Document]) -> str:
    def waits(holders: list[str] | None) -> str:
        return "any pod that holds it in its old form" if holders is None else ", ".join(holders) or "nothing"

    rows = [(c["index"], c["before"], c["after"], waits(c["waitsFor"])) for c in changes]
    return table("GPU BEFORE AFTER WAITS-FOR", rows) if rows else "No GPU changes."


def describe_layouts(before: Node, after: Node) -> list[Document]:
    return [
        {"index": str(old.index), "uuid": old.uuid, "before": _profiles(old), "after": _profiles(new)}
        for old, new in zip(before.gpus, after.gpus, strict=True)
        if _profiles(old) != _profiles(new)
    ]


def _profiles(gpu: Gpu) -> list[str] | None:
    return [part.profile for part in gpu.slices] if gpu.mig else None


def layouts_table(layouts: list[Document]) -> str:
    rows = [
        (layout["index"], when, _draw(layout[when])) for layout in layouts for when in ("before", "after")
    ]
    return table("GPU MIG SLICES", rows)


def _draw(profiles: list[str] | None) -> str:
    """Each box is as wide as its share of the GPU's seven compute slices."""
    cell = 9
    if not profiles:
        return f"[{'whole GPU' if profiles is None else 'MIG on, no slices':^{7 * cell - 2}}]"
    widths = [int(profile[0]) if profile[0].isdecimal() else 1 for profile in profiles]
    return "".join(
        f"[{profile:^{width * cell - 2}}]" for profile, width in zip(profiles, widths, strict=True)
    )
