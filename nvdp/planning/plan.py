"""The one decision: from everything that is known to everything that should be."""

from collections import defaultdict

from nvdp.config.settings import Settings, SharingRule
from nvdp.model import MigChange, Node, Notice, Offer, Plan, Resource, State, Unit
from nvdp.planning import delivery, handover, imex, mps, naming, partitioning, sharing
from nvdp.planning.draft import Draft
from nvdp.planning.facts import Facts
from nvdp.support.errors import InputError

_KUBELET_MESSAGE_BYTES = 4 << 20
_VALIDATED_PREFIXES = ("nvidia.com/gpu", "nvidia.com/mig-")


def plan(facts: Facts) -> Plan:
    settings, node, holders = facts.settings, facts.node, facts.holders
    draft = Draft(notices=[Notice("warning", warning) for warning in settings.warnings])

    # What the config asks for.
    work = partitioning.survey(draft, facts)
    naming.name_units(draft, settings, node, work.withdrawn)
    rules = sharing.share(draft, settings)
    sharing.warn_of_unknown_names(draft, settings)
    mps.check_rules(draft, rules)
    imex.add_domains(draft, facts)
    _refuse_oversized_lists(draft, rules, facts)
    _warn_of_validator(draft)
    how = delivery.delivery_for(draft, facts)

    # What stands in its way.
    held = handover.place(holders, node, draft.offers)
    rivals = handover.rivals(holders.others, node)
    handover.attach_holders(draft, held)
    draft.withhold(State.UNHEALTHY, lambda offer: _fault_of(offer.unit, facts.faults))
    draft.withhold(State.WAITING, lambda offer: rivals.gpus.get(offer.unit.parent))
    draft.withhold(
        State.WAITING, lambda o: handover.serves_too(o.resource) if o.resource in rivals.names else None
    )
    draft.withhold(State.WAITING, lambda offer: _repartition_of(offer, work, held, facts))
    handover.wait_for_holders(draft, holders)
    imex.require_channels(draft, facts)
    delivery.require_cdi(draft, facts)
    daemons = mps.order_daemons(draft, facts)

    def is_idle(change: MigChange) -> bool:
        uuid = change.gpu.uuid
        in_use = any(each.unit for each in held.get(uuid, ())) or uuid in rivals.gpus
        return not (in_use or holders.unknown or uuid in facts.faults)

    old = handover.old_claims(draft.offers, held)
    return Plan(
        node=node,
        offers=tuple(draft.offers),
        resources=_resources(draft.offers, old, rivals, facts),
        delivery=how,
        mig_changes=tuple(filter(is_idle, work.due)),
        resets_needed=tuple(work.resets_needed),
        mps_daemons=daemons,
        released=_released(facts) | {gpu.uuid for gpu in work.resets_needed},
        old_claims=tuple(each.claim for each in old),
        notices=tuple(dict.fromkeys(draft.notices)),
        errors=tuple(dict.fromkeys(draft.errors)),
    )


def check(settings: Settings, node: Node) -> None:
    """Raises InputError if the config does not fit this node, once its MIG layouts are in place."""
    if errors := plan(Facts(settings, partitioning.foreseen(settings, node)[0])).errors:
        raise InputError(*errors)


def _fault_of(unit: Unit, faults: dict[str, str]) -> str | None:
    inner = unit.gpu.slices if unit.gpu and not unit.slice else ()
    uuids = (unit.parent, unit.uuid, *(part.uuid for part in inner))
    return next((faults[uuid] for uuid in uuids if uuid in faults), None)


def _released(facts: Facts) -> frozenset[str]:
    """A GPU cannot be reset while anything has it open, so let go of one that has nothing left to offer."""
    return frozenset(
        gpu.uuid
        for gpu in facts.node.gpus
        if all(_fault_of(unit, facts.faults) for unit in Unit.slices(gpu) or [Unit.whole(gpu)])
    )


def _repartition_of(
    offer: Offer, work: partitioning.Work, held: dict[str, list[handover.Held]], facts: Facts
) -> str | None:
    reason = work.withdrawn.get(offer.unit.parent)
    claims = tuple(each.claim for each in held.get(offer.unit.parent, ()) if each.unit) if reason else ()
    return f"{reason}; {handover.held_by(claims, facts.holders)}" if claims else reason


def _resources(
    offers: list[Offer], old: list[handover.Held], rivals: handover.Conflicts, facts: Facts
) -> dict[str, Resource]:
    by_name: dict[str, list[Offer]] = defaultdict(list)
    for offer in offers:
        if offer.resource:
            by_name[offer.resource].append(offer)
    # A held name stays registered: once the kubelet forgets it, its pods' containers cannot restart.
    names = sorted(by_name.keys() | {each.claim.resource for each in old})
    kept = handover.readmitted([e for e in old if e.claim[:2] in facts.holders.readmitting], facts.faults)
    return {
        name: Resource(name, tuple(by_name[name]), tuple(kept.get(name, {}).values()), name in rivals.names)
        for name in names
    }


def _refuse_oversized_lists(draft: Draft, rules: dict[str, SharingRule], facts: Facts) -> None:
    sizes: dict[str | None, int] = defaultdict(int)
    for offer in draft.offers:
        framing = 2 + 2 + 2 + len("Unhealthy") + (2 + 5 * len(offer.unit.numa) if offer.unit.numa else 0)
        sizes[offer.resource] += offer.replicas * (framing + len(offer.device_id(offer.replicas - 1)))
    places = {uuid: rule.where for uuid, rule in rules.items()}
    places |= {Unit.channel(domain.channel).uuid: domain.where for domain in facts.settings.domains}
    for position, offer in enumerate(draft.offers):
        if offer.replicas > 1 and sizes[offer.resource] > _KUBELET_MESSAGE_BYTES:
            fits = offer.replicas * _KUBELET_MESSAGE_BYTES // sizes[offer.resource]
            problem = f"the device list of {offer.resource} would pass the kubelet's limit of 4 MiB"
            draft.refuse(position, f"{places[offer.unit.uuid]}: {problem}; use at most {fits} replicas")


def _warn_of_validator(draft: Draft) -> None:
    names = {offer.resource for offer in draft.offers if offer.resource and offer.unit.gpu}
    if names and not any(name.startswith(_VALIDATED_PREFIXES) for name in names):
        draft.warn(
            "no name starts with nvidia.com/gpu or nvidia.com/mig-, so the GPU Operator's validator would "
            'fail on this node; if you run the Operator, use names such as "gpu-{model}"'
        )
