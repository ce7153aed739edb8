"""This module holds back a unit's new form while a pod has an old one, so that no GPU is booked twice.

The kubelet books by resource name and device ID alone. A unit that is renamed, shared or cut up looks free
to it while a pod still has it, so a new form is offered only once no pod holds an old one.
"""

import re
from collections import defaultdict
from collections.abc import Set
from typing import NamedTuple

from nvdp.model import DEFAULT_DOMAIN, Claim, Device, Node, Offer, State, Unit, uuid_of
from nvdp.planning.facts import Holders, OtherPlugins, ServedAs
from nvdp.planning.steps.draft import Draft
from nvdp.planning.steps.sharing import is_mps
from nvdp.support.reasons import Reason, ReasonType

HELD_BY_POD = ReasonType(
    "HeldByPod",
    "held by {holders}{note}",
    "A pod holds the GPU under an older name or kind of sharing. Wait for that pod, or end it. If the pod is "
    "already gone, `nvdp handover GPU` ends the wait.",
)
HELD_BY_PROCESS = ReasonType(
    "HeldByProcess",
    "last held by {holders}; that pod is gone, but the driver still lists the processes {pids}; "
    "if they are the host's, run `nvdp handover` for this GPU",
    "A pod that was force-deleted runs on until its grace period ends. nvdp waits for its processes, for an "
    "hour at most. `nvdp handover GPU` ends the wait at once.",
)
PROCESSES_UNKNOWN = ReasonType(
    "ProcessesUnknown",
    "last held by {holders}; that pod is gone, but the driver has not yet said if its processes are",
    "This lasts a moment after each pod. It lasts longer while `nvdp release` keeps the driver closed, or "
    "while the GPU does not answer. `nvdp handover GPU` ends the wait at once.",
)
HOLDERS_UNKNOWN = ReasonType(
    "HoldersUnknown",
    "cannot tell if a pod holds it; {cause}",
    "nvdp has no record of its own, and cannot read the kubelet's. The kubelet writes its checkpoint again "
    "within seconds. If this lasts, check that the pod has the kubelet's folders mounted.",
)
OTHER_PLUGIN = ReasonType(
    "OtherPlugin",
    "another device plugin still serves {what}; remove that plugin from this node",
    "Two plugins would give one GPU to two pods, so nvdp waits until the other has stopped.",
)
_MOST_NAMED_HOLDERS = 3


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
        channels = (Unit.channel(number).uuid for number in claim.channels)
        for uuid in (_hardware_id(claim.device_id), *channels):
            if unit := units.get(uuid):
                held[unit.parent].append(Held(claim, uuid, unit.gpu_instance, unit))
            elif last := holders.forms.get(uuid):
                held[last.parent].append(Held(claim, uuid, last.gpu_instance, None))
    return held


def _hardware_id(device_id: str) -> str:
    # Some plugins number replicas with "-3" where the stock one has "::3".
    match = re.match(r"(GPU|MIG)-[0-9a-f]{8}(-[0-9a-f]{4}){3}-[0-9a-f]{12}(?=-\d+$)", device_id)
    return match[0] if match else uuid_of(device_id)


def _overlaps(held: Held, unit: Unit) -> bool:
    if unit.slice is None or held.uuid in (unit.uuid, unit.parent):
        return True
    # A new slice with a vanished one's instance number has its device nodes too.
    return held.unit is None and held.gpu_instance in (None, unit.gpu_instance)


def _fits(claim: Claim, offer: Offer) -> bool:
    if claim.forgotten and offer.replicas == 1:
        return False  # the kubelet would give it to a second pod, even under the same name
    same_device = claim.resource == offer.resource and offer.has(claim.device_id)
    return same_device and claim.mps in (None, is_mps(offer))


def attach_holders(draft: Draft, held: dict[str, list[Held]]) -> None:
    for position, offer in enumerate(draft.offers):
        on_the_gpu = held.get(offer.unit.parent, ())
        claims = tuple(placed.claim for placed in on_the_gpu if _overlaps(placed, offer.unit))
        if claims:
            blockers = tuple(claim for claim in claims if not _fits(claim, offer))
            draft.offers[position] = offer._replace(holders=claims, blockers=blockers)


def wait_for_holders(draft: Draft, holders: Holders) -> None:
    if holders.unknown:
        draft.withhold(State.WAITING, lambda _: HOLDERS_UNKNOWN(cause=holders.blind_spot))
    draft.withhold(State.WAITING, lambda offer: held_by(offer.blockers, holders) if offer.blockers else None)


def held_by(claims: tuple[Claim, ...], holders: Holders) -> Reason:
    names = sorted({f"{claim.holder} as {claim.resource}" for claim in claims})
    if len(names) > _MOST_NAMED_HOLDERS:
        more = len(names) - _MOST_NAMED_HOLDERS
        names = names[:_MOST_NAMED_HOLDERS]
        names[-1] += f" and {more} more"
    if all(claim in holders.processes for claim in claims):
        pids = sorted({pid for claim in claims for pid in holders.processes[claim]})
        return HELD_BY_PROCESS(holders=names, pids=pids) if pids else PROCESSES_UNKNOWN(holders=names)
    note = holders.blind_spot
    if any(claim.forgotten for claim in claims):
        note = "the kubelet has lost its record of that"
    return HELD_BY_POD(holders=names, note=f"; {note}" if note else "")


def old_claims(offers: list[Offer], held: dict[str, list[Held]]) -> list[Held]:
    """The claims that no offer accounts for, and those on a GPU that waits for them to end."""
    current: set[Claim] = set()
    for offer in offers:
        if offer.state is not State.WAITING:
            current |= set(offer.holders).difference(offer.blockers)
    return [placed for on_a_gpu in held.values() for placed in on_a_gpu if placed.claim not in current]


def readmitted(old: list[Held], faulty: Set[str]) -> dict[str, dict[str, Device]]:
    """Held devices by resource, to be listed as healthy for a restarted kubelet.

    It would otherwise fail a pod with a stopped container that had them, such as a finished init container.
    """
    devices: dict[str, dict[str, Device]] = defaultdict(dict)
    for held in old:
        device_id = held.claim.device_id
        if held.unit and held.uuid == uuid_of(device_id) and not faulty & {held.uuid, held.unit.parent}:
            devices[held.claim.resource][device_id] = Device(device_id, True, held.unit.numa)
    return devices


def served_after(offers: tuple[Offer, ...], holders: Holders, *, complete: bool) -> dict[str, ServedAs]:
    """What to remember for the next plan. An old form is forgotten only once it is known to be idle."""
    claimed = {uuid_of(claim.device_id) for claim in holders.claims}
    served = {uuid: last for uuid, last in holders.forms.items() if not complete or uuid in claimed}
    for offer in offers:
        if offer.resource and offer.state is State.OFFERED:
            served[offer.unit.uuid] = ServedAs(
                resource=offer.resource,
                device_id=offer.device_id(offer.replicas - 1),
                parent=offer.unit.parent,
                gpu_instance=offer.unit.gpu_instance,
                mps=is_mps(offer),
            )
    return served


class Conflicts(NamedTuple):
    names: frozenset[str]  # resource names that another plugin serves
    gpus: dict[str, Reason]  # the reason to wait, by the UUID of a GPU, and of a slice that is itself served


def conflicts(others: OtherPlugins, node: Node) -> Conflicts:
    stock_names = {
        DEFAULT_DOMAIN + match[1]
        for socket in others.sockets
        if (match := re.fullmatch(r"nvidia-((?:gpu|mig-).*)\.sock", socket))
    }
    parents = {unit.uuid: unit.parent for unit in node.units()}
    served = {
        uuid: name
        for name, device_ids in others.advertised.items()
        for uuid in map(_hardware_id, device_ids)
        if uuid in parents
    }
    serving = {parents[uuid]: "another part of its GPU" for uuid in served}
    serving |= {uuid: f"it as {name}" for uuid, name in served.items()}
    # Where the kubelet does not say what the stock plugin serves, it serves everything.
    if unseen := sorted(stock_names - others.advertised.keys()):
        serving = dict.fromkeys(parents.values(), f"this node's GPUs as {', '.join(unseen)}") | serving
    reasons = {uuid: OTHER_PLUGIN(what=what) for uuid, what in serving.items()}
    return Conflicts(frozenset(stock_names | others.advertised.keys()), reasons)
