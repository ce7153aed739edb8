"""This module describes what `nvdp plan` shows beyond one plan.

That is the difference from another config's plan, and each GPU's MIG layout before and after.
"""

from collections import Counter, defaultdict

from nvdp.model import Gpu, Node, Offer, Plan, Sharing, State, Unit
from nvdp.planning.mig import geometry
from nvdp.reporting.json_formats import ChangeEntry, LayoutEntry
from nvdp.reporting.status_document import index_of


def describe_changes(before: Plan, after: Plan, busy: Plan | None) -> list[ChangeEntry]:
    """`busy` is the new config's plan with the node's real holders, where those can be read."""
    old = _offers_by_gpu(before)
    new = _offers_by_gpu(after)
    awaited: dict[str, set[str]] = defaultdict(set)
    for offer in busy.offers if busy else ():
        if offer.state is State.WAITING:
            awaited[offer.unit.parent].update(claim.holder for claim in offer.holders)
    changes = []
    for uuid, offers in (old | new).items():
        was = _summary(old.get(uuid, []))
        will_be = _summary(new.get(uuid, []))
        aliases_before = _aliases(old.get(uuid, []), before)
        aliases_after = _aliases(new.get(uuid, []), after)
        if was == will_be and aliases_before == aliases_after and not awaited[uuid]:
            continue
        unit = offers[0].unit
        # A change of aliases alone waits for no pod, whoever holds the GPU.
        knows_waits = busy is not None or was == will_be
        changes.append(
            ChangeEntry(
                index=index_of(Unit.whole(unit.gpu) if unit.gpu else unit),
                uuid=uuid,
                before=was,
                after=will_be,
                aliases_before=aliases_before,
                aliases_after=aliases_after,
                waits_for=sorted(awaited[uuid]) if knows_waits else None,
            )
        )
    return changes


def _offers_by_gpu(plan: Plan) -> dict[str, list[Offer]]:
    by_gpu: dict[str, list[Offer]] = {}
    for offer in plan.offers:
        by_gpu.setdefault(offer.unit.parent, []).append(offer)
    return by_gpu


def _summary(offers: list[Offer]) -> str:
    counts: Counter[str] = Counter()
    for offer in offers:
        if offer.resource:
            sharing = "" if offer.sharing is Sharing.NONE else f" ({offer.sharing})"
            counts[offer.resource + sharing] += offer.replicas
    return ", ".join(f"{count} x {name}" for name, count in counts.items()) or "not offered"


def _aliases(offers: list[Offer], plan: Plan) -> list[str]:
    return [
        name
        for name, alias in plan.resources.items()
        if alias.base and any(offer.resource == alias.base and alias.fits(offer.unit) for offer in offers)
    ]


def describe_layouts(before: Node, after: Node) -> list[LayoutEntry]:
    return [
        LayoutEntry(str(old.index), old.uuid, _profiles(old), _profiles(new), geometry.slice_count(new))
        for old, new in zip(before.gpus, after.gpus, strict=True)
        if _profiles(old) != _profiles(new)
    ]


def _profiles(gpu: Gpu) -> list[str] | None:
    return [part.profile for part in gpu.slices] if gpu.mig else None
