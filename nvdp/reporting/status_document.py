"""This module describes a plan, and the daemon's state, in the formats of `nvdp plan` and `nvdp status`.

The tables for people are drawn from the same documents as the JSON, so the two cannot disagree.
"""

import time
from math import ceil

from msgspec import UNSET
from msgspec.structs import asdict

from nvdp import __version__
from nvdp.model import FailedCheck, Offer, Plan, Resource, State, Unit, uuid_of
from nvdp.planning.faults.checks import LINK_CHECKS
from nvdp.reporting.json_formats import (
    ConfigEntry,
    CordonEntry,
    DeviceEntry,
    FenceEntry,
    PlanDocument,
    ReasonEntry,
    ResourceEntry,
    StatusDocument,
)
from nvdp.reporting.view import View
from nvdp.support.reasons import Reason


def describe_plan(plan: Plan, other_warnings: tuple[Reason, ...] = ()) -> PlanDocument:
    skipped = [_describe_skipped(index, reason) for index, reason in plan.skipped.items()]
    warnings = warnings_of(View(plan, warnings=other_warnings))
    return PlanDocument(
        resources={name: _describe_resource(resource, plan) for name, resource in plan.resources.items()},
        devices=[*map(_describe_offer, plan.offers), *skipped],
        unoffered_aliases=list(map(ReasonEntry.of, plan.unoffered_aliases)),
        pass_device_specs=plan.delivery.device_specs,
        warnings=list(map(str, warnings)),
        warning_details=list(map(ReasonEntry.of, warnings)),
    )


def describe(view: View) -> StatusDocument:
    plan = view.plan or Plan()
    planned = describe_plan(plan, view.warnings)
    for name, resource in planned.resources.items():
        resource.registered = name in view.registered
    for offer, device in zip(plan.offers, planned.devices, strict=False):
        device.health = _health(offer, view)
    config = view.config
    in_force = bool(config.hash) and not config.problems
    indices = {gpu.uuid: str(gpu.index) for gpu in plan.node.gpus}
    return StatusDocument(
        **asdict(planned),
        version=__version__,
        config=ConfigEntry(config.path, config.key, config.hash, in_force, config.problems),
        driver_problem=view.driver_problem,
        waiting_for=view.waiting_for,
        reset_needed=[gpu.uuid for gpu in plan.resets_needed],
        released_seconds=released_seconds(view),
        cordons=[CordonEntry(indices.get(uuid), uuid, text) for uuid, text in plan.cordons.items()],
        fence=FenceEntry(sorted(view.fence.closed), dict(view.fence.outcomes)) if view.fence else None,
    )


def warnings_of(view: View) -> list[Reason]:
    """The plan's warnings and errors, and then the daemon's own."""
    plan = view.plan or Plan()
    planned = [notice.text for notice in plan.notices if notice.level == "warning"]
    return list(dict.fromkeys([*planned, *plan.errors, *view.warnings]))


def faults_of_checks(view: View) -> list[FailedCheck]:
    """The failed checks that are faults of the node, though they withdraw nothing."""
    return [failed for failed in view.failed_checks if not (failed.withdraws or failed.check in LINK_CHECKS)]


def released_seconds(view: View) -> int:
    """For how long yet `nvdp release` keeps the driver closed; 0 while it is open."""
    if view.released_until is None:
        return 0
    return max(ceil(view.released_until - time.monotonic()), 1)


def index_of(unit: Unit) -> str:
    return unit.index if unit.gpu else f"channel{unit.index}"


def _describe_resource(resource: Resource, plan: Plan) -> ResourceEntry:
    uuids = [offer.unit.uuid for offer in resource.offers]
    carriers = sorted(resource.carriers) or UNSET
    taken = _taken(resource, plan)
    healthy = resource.healthy + taken
    return ResourceEntry(resource.capacity, healthy, uuids, resource.base or UNSET, carriers, taken or UNSET)


def _taken(alias: Resource, plan: Plan) -> int:
    """The kubelet is told that the token of a taken card is unhealthy, though the card is well."""
    if not (alias.base and alias.carriers):
        return 0
    offers = (offer for offer in plan.resources[alias.base].offers if offer.unit.uuid in alias.carriers)
    offered = sum(offer.replicas for offer in offers if offer.state is State.OFFERED)
    taken = {claim.device_id for claim in plan.taken if uuid_of(claim.device_id) in alias.carriers}
    return max(min(len(taken), offered - alias.healthy), 0)


def _describe_skipped(index: str, reason: Reason) -> DeviceEntry:
    why = ReasonEntry.of(reason)
    return DeviceEntry(index=index, state=State.LEFT_OUT, reason=why.message, code=why.code, facts=why.facts)


def _describe_offer(offer: Offer) -> DeviceEntry:
    unit = offer.unit
    why = ReasonEntry.of(offer.reason)
    # The kubelet keeps records of dead pods; those matter only where something waits on them.
    holders = {claim.holder for claim in offer.holders if claim.listed or offer.state is State.WAITING}
    return DeviceEntry(
        index=index_of(unit),
        uuid=unit.uuid,
        product=unit.product,
        numa=unit.numa,
        resource=offer.resource,
        replicas=offer.replicas if offer.resource else 0,
        sharing=offer.sharing,
        state=offer.state,
        reason=why.message,
        code=why.code,
        facts=why.facts,
        holders=sorted(holders),
    )


def _health(offer: Offer, view: View) -> str:
    has_failed = any(failed.uuid == offer.unit.parent for failed in faults_of_checks(view))
    if offer.state is State.UNHEALTHY or offer.unit.uuid in view.faults or has_failed:
        return "unhealthy"
    released = view.released_until is not None and offer.unit.gpu
    return "unmonitored" if released or offer.unit.parent in view.unmonitored else "healthy"
