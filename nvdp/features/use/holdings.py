"""This module says what each container holds of each GPU or slice, from the kubelet's claims."""

from collections import defaultdict
from typing import NamedTuple

from nvdp.features.use.attribution import Container
from nvdp.model import Claim, Offer, Plan, Sharing, Unit
from nvdp.planning.facts import Holders
from nvdp.planning.steps import handover

_MOST_MIG_SLICES = 7


class Holding(NamedTuple):
    pod: str  # "namespace/name", or empty where the kubelet gives only the UID
    container: Container
    is_live: bool  # the kubelet also keeps the claims of pods that have ended
    is_mps: bool
    cards: float | None  # None: it holds a replica of a form that the config no longer has
    share_mib: int | None = None  # None: its kind of sharing promises no size
    is_sized: bool = False  # the config gives the share as a size, so the container is held to it


def by_device(plan: Plan, holders: Holders) -> dict[str, list[Holding]]:
    """By the UUID of the GPU or slice that runs the work."""
    claims: dict[tuple[str, str, str], list[Claim]] = defaultdict(list)
    for placed in handover.place(holders, plan.node, []).values():
        for claim, _, _, held in placed:
            if held and held.gpu:
                # Without a MIG strategy, a card that is cut up is given out whole.
                for unit in [held] if held.runs_work else Unit.slices(held.gpu):
                    claims[unit.uuid, claim.pod_uid or claim.holder, claim.container].append(claim)
    units = {unit.uuid: unit for unit in plan.node.units()}
    offers = {offer.unit.uuid: offer for offer in plan.offers}
    holdings = defaultdict(list)
    for (uuid, _, _), own in claims.items():
        holdings[uuid].append(_holding(own, units[uuid], offers.get(uuid)))
    return holdings


def cards_of(unit: Unit) -> float:
    """A slice counts by its part of the card's compute slices."""
    if not (unit.slice and unit.gpu):
        return 1.0
    whole = max((profile.slices for profile in unit.gpu.profiles), default=_MOST_MIG_SLICES)
    return unit.slice.attributes.get("slices.ci", 1) / whole


def _holding(claims: list[Claim], unit: Unit, offer: Offer | None) -> Holding:
    first = claims[0]
    holding = Holding(
        pod=first.holder if "/" in first.holder else "",
        container=Container(first.pod_uid, first.container),
        is_live=first.listed,
        is_mps=bool(first.mps),
        cards=None,
    )
    if offer and all(claim.resource == offer.resource and offer.has(claim.device_id) for claim in claims):
        part = len(claims) / offer.replicas
        holding = holding._replace(cards=cards_of(unit) * part)
        if offer.replica_mib:
            return holding._replace(share_mib=offer.replica_mib * len(claims), is_sized=True)
        if offer.sharing is Sharing.TIME_SLICING or not unit.memory_mib:
            return holding
        return holding._replace(share_mib=int(unit.memory_mib * part))
    if "::" in first.device_id:
        return holding
    return holding._replace(cards=cards_of(unit), share_mib=unit.memory_mib)
