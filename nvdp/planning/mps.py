"""Which MPS control daemons should run, and which replicas they make safe to offer."""

from collections import defaultdict

from nvdp.config.settings import SharingRule
from nvdp.model import MpsDaemon, Offer, Sharing, State
from nvdp.planning.draft import Draft
from nvdp.planning.facts import Facts
from nvdp.planning.sharing import is_mps


def check_rules(draft: Draft, rules: dict[str, SharingRule]) -> None:
    first_shared: dict[str | None, Offer] = {}
    for position, offer in enumerate(draft.offers):
        if offer.sharing is Sharing.NONE or offer.unit.gpu is None:
            continue
        first, where = first_shared.setdefault(offer.resource, offer), rules[offer.unit.uuid].where
        most = 16 if () < offer.unit.gpu.compute < (7, 5) else 48
        if is_mps(offer) and offer.unit.slice:
            draft.refuse(position, f"{where}: MPS cannot share the MIG device {offer.unit}; use timeSlicing")
        elif is_mps(offer) and offer.replicas > most:
            draft.refuse(position, f"{where}: MPS allows {offer.unit} at most {most} replicas; use fewer")
        elif (is_mps(offer) or is_mps(first)) and (
            (offer.sharing, offer.replicas) != (first.sharing, first.replicas)
        ):
            problem = f"{offer.resource} would mix MPS with another kind or number of replicas"
            draft.refuse(position, f'{where}: {problem}; give one rule a "rename"')


def order_daemons(draft: Draft, facts: Facts) -> dict[str, MpsDaemon]:
    """Runs last: a GPU goes to a daemon only when nothing else stands in its way."""
    ready: dict[str, list[Offer]] = defaultdict(list)
    for offer in draft.offers:
        if offer.resource and is_mps(offer) and offer.state is State.OFFERED:
            ready[offer.resource].append(offer)
    orders = {
        name: MpsDaemon(
            tuple(offer.unit.uuid for offer in offers),
            tuple(offer.unit.memory_mib or 0 for offer in offers),
            offers[0].replicas,
        )
        for name, offers in ready.items()
    }
    if (mps := facts.mps) is None:
        return orders
    # Other GPUs mean a restart, which a daemon with clients must not have.
    in_use = {claim.resource for claim in facts.holders.claims if claim.mps is not False}
    for name in in_use & mps.running.keys():
        kept = mps.running[name]
        orders[name] = MpsDaemon(kept.gpus, kept.memory_mib, orders.get(name, kept).replicas)
    owners = {uuid: name for name, daemon in mps.running.items() for uuid in daemon.gpus}

    def in_another_daemon(offer: Offer) -> str | None:
        owner = owners.get(offer.unit.parent)
        if owner and not (owner == offer.resource and is_mps(offer)):
            return f"the MPS daemon of {owner} has it until that daemon's last client ends"
        if is_mps(offer) and offer.unit.uuid not in orders[offer.resource or ""].gpus:
            return f"it joins the MPS daemon of {offer.resource} when that daemon's last client ends"
        return None

    def unanswered(offer: Offer) -> str | None:
        name = offer.resource or ""
        if not is_mps(offer) or (name in mps.answering and mps.running.get(name) == orders[name]):
            return None
        why = mps.problems.get(name, "is `nvdp mps-daemon` running (chart: mps.enabled)?")
        return f"its MPS daemon does not answer: {why}"

    draft.withhold(State.WAITING, in_another_daemon)
    draft.withhold(State.UNAVAILABLE, unanswered)
    return orders
