"""The rule that keeps a GPU from being booked twice.

The kubelet books by resource name and device ID alone. A unit that is renamed, shared or cut up
looks free to it while a pod still has it, so a new form is offered only once no pod holds an old one.
"""

import re
from collections import defaultdict
from typing import NamedTuple

from nvdp.model import DEFAULT_DOMAIN, Claim, Device, Node, Offer, State, Unit, uuid_of
from nvdp.planning.draft import Draft
from nvdp.planning.facts import Holders, OtherPlugins, ServedAs
from nvdp.planning.sharing import is_mps


class Held(NamedTuple):
    """A claim, placed on the hardware."""

    claim: Claim
    uuid: str
    gpu_instance: int | None
    unit: Unit | None  # None: it has vanished since


def place(holders: Holders, node: Node, offers: list[Offer]) -> dict[str, list[Held]]:
    """The claims on each GPU or channel, by its UUID. Claims on other plugins' devices drop out."""
    units = {unit.uuid: unit for unit in (*node.units(), *(offer.unit for offer in offers))}
    held: dict[str, list[Held]] = defaultdict(list)
    for claim in holders.claims:
        for uuid in (_hardware_id(claim.device_id), *(Unit.channel(n).uuid for n in claim.channels)):
            if unit := units.get(uuid):
                held[unit.parent].append(Held(claim, uuid, unit.gpu_instance, unit))
            elif form := holders.forms.get(uuid):
                held[form.parent].append(Held(claim, uuid, form.gpu_instance, None))
    return held


def _hardware_id(device_id: str) -> str:
    # Some plugins number replicas with "-3" where the stock one has "::3".
    found = re.match(r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(?=-\d+$)", device_id)
    return found[0] if found else uuid_of(device_id)


def _overlaps(held: Held, unit: Unit) -> bool:
    if unit.slice is None or held.uuid in (unit.uuid, unit.parent):
        return True
    # A new slice with a vanished one's instance number has its device nodes too.
    return held.unit is None and held.gpu_instance in (None, unit.gpu_instance)


def _fits(claim: Claim, offer: Offer) -> bool:
    same_device = claim.resource == offer.resource and offer.has(claim.device_id)
    return same_device and claim.mps in (None, is_mps(offer))


def attach_holders(draft: Draft, held: dict[str, list[Held]]) -> None:
    for position, offer in enumerate(draft.offers):
        claims = [each.claim for each in held.get(offer.unit.parent, ()) if _overlaps(each, offer.unit)]
        if claims:
            blockers = tuple(claim for claim in claims if not _fits(claim, offer))
            draft.offers[position] = offer._replace(holders=tuple(claims), blockers=blockers)


def wait_for_holders(draft: Draft, holders: Holders) -> None:
    if holders.unknown:
        draft.withhold(State.WAITING, lambda _: f"cannot tell if a pod holds it; {holders.blind_spot}")
    draft.withhold(State.WAITING, lambda offer: held_by(offer.blockers, holders) if offer.blockers else None)


def held_by(claims: tuple[Claim, ...], holders: Holders) -> str:
    who = sorted({f"{claim.holder} as {claim.resource}" for claim in claims})
    text = "held by " + ", ".join(who[:3]) + (f" and {len(who) - 3} more" if len(who) > 3 else "")
    return f"{text}; {holders.blind_spot}" if holders.blind_spot else text


def old_claims(offers: list[Offer], held: dict[str, list[Held]]) -> list[Held]:
    """The claims that no offer accounts for, and those on a GPU that waits for them to end."""
    current = {c for o in offers if o.state is not State.WAITING for c in o.holders if c not in o.blockers}
    return [each for claims in held.values() for each in claims if each.claim not in current]


def readmitted(old: list[Held], faults: dict[str, str]) -> dict[str, dict[str, Device]]:
    """Held devices by resource. A restarted kubelet fails a pod with a stopped container, such as a
    finished init container, unless that container's devices are listed as healthy."""
    devices: dict[str, dict[str, Device]] = defaultdict(dict)
    for claim, uuid, _, unit in old:
        if unit and uuid == uuid_of(claim.device_id) and not faults.keys() & {uuid, unit.parent}:
            devices[claim.resource][claim.device_id] = Device(claim.device_id, True, unit.numa)
    return devices


def forms_after(offers: tuple[Offer, ...], holders: Holders, *, complete: bool) -> dict[str, ServedAs]:
    """What to remember for the next plan. An old form is forgotten only once it is known to be idle."""
    claimed = {uuid_of(claim.device_id) for claim in holders.claims}
    forms = {uuid: form for uuid, form in holders.forms.items() if not complete or uuid in claimed}
    for offer in offers:
        if offer.resource and offer.state is State.OFFERED:
            unit, highest = offer.unit, offer.device_id(offer.replicas - 1)
            forms[unit.uuid] = ServedAs(
                offer.resource, highest, unit.parent, unit.gpu_instance, is_mps(offer)
            )
    return forms


class Conflicts(NamedTuple):
    names: frozenset[str]  # resource names that another plugin serves
    gpus: dict[str, str]  # the reason to wait, by UUID


def rivals(others: OtherPlugins, node: Node) -> Conflicts:
    stock = {
        DEFAULT_DOMAIN + found[1]: socket
        for socket in others.sockets
        if (found := re.fullmatch(r"nvidia-((?:gpu|mig-).*)\.sock", socket))
    }
    parents = {unit.uuid: unit.parent for unit in node.units()}
    serving = {
        parents[uuid]: name
        for name, device_ids in others.advertised.items()
        for uuid in map(_hardware_id, device_ids)
        if uuid in parents
    }
    # Where the kubelet does not say what the stock plugin serves, it serves everything.
    for name in stock.keys() - others.advertised.keys():
        serving = dict.fromkeys(parents.values(), name) | serving
    reasons = {uuid: serves_too(f"it as {name}") for uuid, name in serving.items()}
    return Conflicts(frozenset(stock.keys() | others.advertised.keys()), reasons)


def serves_too(what: str) -> str:
    return f"another device plugin still serves {what}; remove that plugin from this node"
