"""This module finds the cards that are known to be broken, and the claims that their faults hit.

It is stricter than the plan, which withdraws a GPU on any doubt. The controller evicts by what it finds, and
an eviction cannot be undone.
"""

from collections.abc import Iterator
from typing import NamedTuple

from nvdp.model import Claim, Node, Unit, uuid_of
from nvdp.planning.faults.fault import Cause, Kind, faults_of
from nvdp.reporting.view import View


class Breakage(NamedTuple):
    card: str  # its index, or the UUID of one that never answered
    device: str  # for people: the card, or its slice
    causes: tuple[Cause, ...]
    claims: list[Claim]


def breakages(node: Node, view: View) -> Iterator[Breakage]:
    claims: dict[str, list[Claim]] = {}
    for claim in view.holders.claims:
        claims.setdefault(uuid_of(claim.device_id), []).append(claim)
    units = {unit.uuid: unit for unit in node.units()}
    for uuid, unit in units.items():
        if unit.gpu and (causes := _confirmed(unit, view)):
            yield Breakage(str(unit.gpu.index), str(unit), causes, claims.get(uuid, []))

    is_watching = view.driver_problem is None and view.released_until is None
    is_one_lost = is_watching and node.unreadable and any(not each.lost for each in view.readings.values())
    for uuid in sorted(claims.keys() - units.keys()):
        last_form = view.holders.forms.get(uuid)
        if last_form and (card := units.get(last_form.parent)):
            # A slice that is no longer listed still shares the fate of its card.
            faults = filter(None, map(view.faults.get, (uuid, card.uuid)))
            if causes := tuple(cause for fault in faults for cause in fault.confirmed):
                yield Breakage(card.index, str(card), causes, claims[uuid])
        elif is_one_lost and uuid.startswith(("GPU-", "MIG-")):
            # It failed before nvdp's first poll of this boot, so nvdp never learned its UUID.
            yield Breakage(last_form.parent if last_form else uuid, uuid, (Cause(Kind.LOST),), claims[uuid])


def _confirmed(unit: Unit, view: View) -> tuple[Cause, ...]:
    return tuple(dict.fromkeys(cause for fault in faults_of(unit, view.faults) for cause in fault.confirmed))
