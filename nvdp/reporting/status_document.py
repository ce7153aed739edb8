"""This module describes a plan, and the daemon's state, as the JSON of `nvdp plan` and `nvdp status`.

Scripts read these documents, so keys may be added but never changed. The tables for people are drawn
from the same documents, so the two cannot disagree.
"""

import time
from collections.abc import Iterable
from math import ceil
from typing import Any

from nvdp import __version__
from nvdp.model import Offer, Plan, Resource, State, Unit
from nvdp.reporting.view import View
from nvdp.support.reasons import Reason

Document = dict[str, Any]


def describe_plan(plan: Plan) -> Document:
    skipped = [
        {"index": index, "state": State.LEFT_OUT, **_describe_reason(reason)}
        for index, reason in plan.skipped.items()
    ]
    return {
        "resources": {name: _describe_resource(resource) for name, resource in plan.resources.items()},
        "devices": [*map(_describe_offer, plan.offers), *skipped],
        "unofferedAliases": [reason.as_dict() for reason in plan.unoffered_aliases],
        "passDeviceSpecs": plan.delivery.device_specs,
        **_describe_warnings(warnings_of(View(plan))),
    }


def describe(view: View) -> Document:
    plan = view.plan or Plan()
    document = describe_plan(plan)
    for name, resource in document["resources"].items():
        resource["registered"] = name in view.registered
    for offer, device in zip(plan.offers, document["devices"], strict=False):
        device["health"] = _health(offer, view)
    config = view.config
    indices = {gpu.uuid: str(gpu.index) for gpu in plan.node.gpus}
    fence = view.fence
    return document | {
        **_describe_warnings(warnings_of(view)),
        "version": __version__,
        "config": {
            "path": config.path,
            "key": config.key,
            "hash": config.hash,
            "inForce": bool(config.hash) and not config.problems,
            "problems": config.problems,
        },
        "driverProblem": view.driver_problem,
        "waitingFor": view.waiting_for,
        "resetNeeded": [gpu.uuid for gpu in plan.resets_needed],
        "releasedSeconds": released_seconds(view),
        "cordons": [
            {"index": indices.get(uuid), "uuid": uuid, "reason": text} for uuid, text in plan.cordons.items()
        ],
        "fence": fence and {"closed": sorted(fence.closed), "outcomes": dict(fence.outcomes)},
    }


def warnings_of(view: View) -> list[Reason]:
    """The plan's warnings and errors, and then the daemon's own."""
    plan = view.plan or Plan()
    planned = [notice.text for notice in plan.notices if notice.level == "warning"]
    return list(map(_as_reason, dict.fromkeys([*planned, *plan.errors, *view.warnings])))


def released_seconds(view: View) -> int:
    """For how long yet `nvdp release` keeps the driver closed; 0 while it is open."""
    if view.released_until is None:
        return 0
    return max(ceil(view.released_until - time.monotonic()), 1)


def index_of(unit: Unit) -> str:
    return unit.index if unit.gpu else f"channel{unit.index}"


def _as_reason(text: str) -> Reason:
    """Callers of the released Python surface may have put plain text where a reason belongs."""
    return text if isinstance(text, Reason) else Reason(text)


def _describe_reason(text: str) -> Document:
    reason = _as_reason(text)
    return {"reason": str(reason), "code": reason.code, "facts": dict(reason.facts)}


def _describe_warnings(warnings: Iterable[Reason]) -> Document:
    details = [warning.as_dict() for warning in warnings]
    return {"warnings": [detail["message"] for detail in details], "warningDetails": details}


def _describe_resource(resource: Resource) -> Document:
    """An alias lists no devices, so that no total counts a GPU twice."""
    document: Document = {
        "capacity": resource.capacity,
        "healthy": resource.healthy,
        "devices": [offer.unit.uuid for offer in resource.offers],
    }
    if resource.base:
        document["aliasOf"] = resource.base
    return document


def _describe_offer(offer: Offer) -> Document:
    unit = offer.unit
    # The kubelet keeps records of dead pods; those matter only where something waits on them.
    holders = {claim.holder for claim in offer.holders if claim.listed or offer.state is State.WAITING}
    return {
        "index": index_of(unit),
        "uuid": unit.uuid,
        "product": unit.product,
        "numa": unit.numa,
        "resource": offer.resource,
        "replicas": offer.replicas if offer.resource else 0,
        "sharing": offer.sharing,
        "state": offer.state,
        **_describe_reason(offer.reason),
        "holders": sorted(holders),
    }


def _health(offer: Offer, view: View) -> str:
    if offer.state is State.UNHEALTHY or offer.unit.uuid in view.faults:
        return "unhealthy"
    released = view.released_until is not None and offer.unit.gpu
    return "unmonitored" if released or offer.unit.parent in view.unmonitored else "healthy"
