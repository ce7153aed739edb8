"""This module makes the daemon's one decision: from everything that is known to everything that should be.

It is a pure function, so that `nvdp plan` can preview it and tests can explore it. Admission waits while
it runs, so its time must not grow with the number of replicas.
"""

from collections import defaultdict
from dataclasses import replace

from nvdp.config.settings import Settings
from nvdp.model import Delivery, Device, Gpu, MigChange, Node, Notice, Offer, Plan, Resource, State, Unit
from nvdp.planning import allocation
from nvdp.planning.facts import Facts
from nvdp.planning.faults.fault import faults_of
from nvdp.planning.steps import (
    aliases,
    handover,
    imex,
    list_limits,
    mps,
    naming,
    near_misses,
    partitioning,
    sharing,
)
from nvdp.planning.steps.draft import Draft
from nvdp.support.errors import InputError, one_line
from nvdp.support.reasons import Reason, ReasonType

GPU_FAULT = ReasonType(
    "GpuFault",
    "{fault}",
    "The driver reported a fault, so the GPU is not offered under any name. Running pods stay. "
    "Most faults need a reset: run `nvdp release`, `nvidia-smi --gpu-reset`, and then `nvdp health clear`.",
)
GPU_UNREADABLE = ReasonType(
    "GpuUnreadable",
    "{problem}",
    "The GPU has not answered the driver since the node booted. The other GPUs are served, and this one is "
    "offered as soon as it answers. Look for its XID in the kernel's log.",
)
GPU_SKIPPED = ReasonType(
    "GpuSkipped",
    "{problem}",
    "The driver lists the device, but nvdp cannot or should not offer it. The message says why.",
)
CORDONED = ReasonType(
    "Cordoned",
    "taken out of service: {text}",
    "An operator took the GPU out of service. Running pods stay. `nvdp uncordon` puts it back.",
)


def plan(facts: Facts) -> Plan:
    settings = facts.settings
    node = facts.node
    draft = Draft(notices=[Notice("warning", warning) for warning in settings.warnings])

    # What the config asks for.
    repartitioning = partitioning.assess(draft, facts)
    expected = _expected_offers(facts, draft.outgoing)
    naming.name_units(draft, settings, node, repartitioning.withdrawn, expected)
    near_misses.warn_of_near_misses(draft, settings, node)
    sharing_rules = sharing.share(draft, settings, node, expected)
    mps.check_rules(draft, sharing_rules, settings)
    imex.add_domains(draft, facts)
    list_limits.refuse_oversized_lists(draft, sharing_rules, settings)
    delivery = allocation.delivery_for(draft, facts)

    return _completed(draft, facts, delivery, repartitioning)


def kept(in_force: Plan, facts: Facts) -> Plan:
    """The plan to serve while the next one waits for the fence.

    It is the plan in force, less the devices that have become faulty, unusable or unsafe. It adds none, and
    begins no change of a MIG layout or an MPS daemon.
    """
    units = {unit.uuid: unit for unit in facts.node.units()}
    offers = []
    for offer in in_force.offers:
        unit = units.get(offer.unit.uuid) if offer.unit.gpu else offer.unit
        if unit and _shape(unit) == _shape(offer.unit):
            offers.append(offer._replace(unit=unit, holders=(), blockers=()))
    draft = Draft(offers, list(in_force.notices), list(in_force.errors))
    repartitioning = partitioning.Repartitioning(resets_needed=list(in_force.resets_needed))
    return _completed(draft, facts, in_force.delivery, repartitioning, in_force)


def _shape(unit: Unit) -> object:
    return unit.runs_work, unit.profile, unit.gpu_instance


def _completed(
    draft: Draft,
    facts: Facts,
    delivery: Delivery,
    repartitioning: partitioning.Repartitioning,
    in_force: Plan | None = None,
) -> Plan:
    """With `in_force`, the aliases and the MPS daemons stay those of that plan."""
    node = facts.node
    holders = facts.holders

    # What stands in the way of the offers, the weightiest reason first.
    held = handover.place(holders, node, draft.offers)
    conflicts = handover.conflicts(holders.others, node)
    handover.attach_holders(draft, held)
    draft.withhold(State.UNHEALTHY, lambda offer: _fault_of(offer.unit, facts))
    draft.withhold(State.CORDONED, lambda offer: _cordon_of(offer.unit, facts))
    draft.withhold(
        State.WAITING,
        lambda offer: conflicts.gpus.get(offer.unit.uuid) or conflicts.gpus.get(offer.unit.parent),
    )
    draft.withhold(
        State.WAITING,
        lambda offer: (
            handover.OTHER_PLUGIN(what=offer.resource) if offer.resource in conflicts.names else None
        ),
    )
    draft.withhold(State.WAITING, lambda offer: _repartition_of(offer.unit, repartitioning, held, facts))
    naming.withhold_cut_gpus(draft)
    handover.wait_for_holders(draft, holders)
    imex.require_channels(draft, facts)
    allocation.require_cdi(draft, facts)
    mps_daemons = in_force.mps_daemons if in_force else mps.order_daemons(draft, facts)
    mps.require_daemons(draft, mps_daemons, facts)
    if in_force is None:  # the cards are sound, so this withdrawal can wait for the fence
        mps.withhold_blocked(draft, facts)

    # What the kubelet is told.
    outdated = handover.old_claims(draft.offers, held)
    real = _real_resources(draft.offers, outdated, facts)
    chosen = aliases.of_plan(in_force, real) if in_force else aliases.choose(draft, real, facts.settings)
    aliased = aliases.add_tokens(chosen, real, facts)
    resources = {
        name: replace(resource, contested=name in conflicts.names)
        for name, resource in sorted(aliased.resources.items())
    }

    def may_start(change: MigChange) -> bool:
        uuid = change.gpu.uuid
        held_by_pod = any(claim.unit for claim in held.get(uuid, ()))
        in_use = held_by_pod or holders.unknown or uuid in conflicts.gpus or mps.daemon_on(uuid, facts)
        return not (in_use or uuid in facts.faults or uuid in facts.cordons)

    return Plan(
        node=node,
        offers=tuple(draft.offers),
        resources=resources,
        delivery=delivery,
        mig_changes=tuple(filter(may_start, repartitioning.due)),
        resets_needed=tuple(repartitioning.resets_needed),
        mps_daemons=mps_daemons,
        released=_wholly_faulty(facts) | {gpu.uuid for gpu in repartitioning.resets_needed},
        old_claims=(*(held.claim for held in outdated), *aliased.old_claims),
        notices=tuple(dict.fromkeys(draft.notices)),
        errors=tuple(dict.fromkeys(draft.errors)),
        token_claims=aliased.claims,
        taken=aliased.taken,
        unoffered_aliases=chosen.unoffered,
        cordons=facts.cordons,
        skipped={
            index: (GPU_UNREADABLE if index in node.unreadable else GPU_SKIPPED)(index=index, problem=problem)
            for index, problem in node.skipped.items()
        },
    )


def check(settings: Settings, node: Node) -> None:
    """Raises InputError if the config does not fit this node, once its MIG layouts are in place."""
    settled, _ = partitioning.foreseen(settings, node)
    if errors := plan(Facts(settings, settled)).errors:
        raise InputError(*errors)


def _expected_offers(facts: Facts, outgoing: frozenset[str]) -> list[Offer]:
    """What the GPUs that are unreadable, or not yet in their layout, would offer if all were well.

    Rules that count or compare GPUs take these in, so that one GPU's trouble renames no other.
    """
    node = facts.node
    gpus = [gpu for gpu in node.gpus if gpu.uuid in outgoing]
    if node.gpus:
        gpus += [_presumed_gpu(int(index), node) for index in node.unreadable if index.isdecimal()]
    settled, _ = partitioning.foreseen(facts.settings, Node(tuple(gpus)))
    return naming.offers_of(settled, facts.settings)


def _presumed_gpu(index: int, node: Node) -> Gpu:
    """An unreadable GPU is taken to be like its neighbour.

    Between two models it is the one of which an odd number is left, since cards are mostly fitted in pairs.
    """
    products = [gpu.product for gpu in node.gpus]
    neighbour = min(node.gpus, key=lambda gpu: (abs(gpu.index - index), products.count(gpu.product) % 2 == 0))
    uuid = f"unreadable-{index}"
    slices = tuple(replace(part, uuid=f"{uuid}-{part.index}") for part in neighbour.slices)
    return replace(neighbour, uuid=uuid, index=index, pci=None, slices=slices)


def _fault_of(unit: Unit, facts: Facts) -> Reason | None:
    return next((GPU_FAULT(fault=str(fault)) for fault in faults_of(unit, facts.faults)), None)


def _cordon_of(unit: Unit, facts: Facts) -> Reason | None:
    text = facts.cordons.get(unit.parent)
    return None if text is None else CORDONED(text=one_line(text))


def _wholly_faulty(facts: Facts) -> frozenset[str]:
    return frozenset(
        gpu.uuid
        for gpu in facts.node.gpus
        if all(_fault_of(unit, facts) for unit in Unit.slices(gpu) or [Unit.whole(gpu)])
    )


def _repartition_of(
    unit: Unit,
    repartitioning: partitioning.Repartitioning,
    held: dict[str, list[handover.Held]],
    facts: Facts,
) -> Reason | None:
    """The reason of a GPU that is withdrawn for a new layout, with whatever the change waits for."""
    reason = repartitioning.withdrawn.get(unit.parent)
    if reason is None:
        return None
    if claims := tuple(claim.claim for claim in held.get(unit.parent, ()) if claim.unit):
        wait = handover.held_by(claims, facts.holders)
    elif daemon := mps.daemon_on(unit.parent, facts):
        wait = mps.HELD_BY_MPS(resource=daemon)
    else:
        return reason
    return Reason(f"{reason}; {wait}", reason.code, {**reason.facts, "waitsFor": str(wait)})


def _real_resources(offers: list[Offer], outdated: list[handover.Held], facts: Facts) -> dict[str, Resource]:
    by_name: dict[str, list[Offer]] = defaultdict(list)
    for offer in offers:
        if offer.resource:
            by_name[offer.resource].append(offer)
    rechecked = [held for held in outdated if held.claim.key in facts.holders.readmitting]
    readmitted = handover.readmitted(rechecked, facts.faults.keys())
    # These keep new pods away, and must not make a restarted kubelet fail the ones that are there.
    for offer in offers:
        if offer.state is State.CORDONED or offer.reason.code in mps.BLOCKED_CODES:
            for claim in offer.holders:
                if claim.key in facts.holders.readmitting and offer.has(claim.device_id):
                    device = Device(claim.device_id, True, offer.unit.numa)
                    readmitted.setdefault(claim.resource, {})[device.id] = device
    # A held name stays registered: once the kubelet forgets it, its pods' containers cannot restart.
    names = by_name.keys() | {held.claim.resource for held in outdated}
    return {
        name: Resource(name, tuple(by_name[name]), tuple(readmitted.get(name, {}).values())) for name in names
    }
