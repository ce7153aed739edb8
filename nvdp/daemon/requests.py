"""This module answers the requests that come over the control socket.

A request changes only an input of the reconciler, so that nothing but the next pass changes the plan.
"""

import logging
from typing import assert_never

from nvdp.config import selectors
from nvdp.config.fields import Invalid
from nvdp.daemon import control_socket
from nvdp.daemon.reconciler import Parts
from nvdp.model import Claim, Gpu, Node, Plan, Unit
from nvdp.planning.steps import handover
from nvdp.reporting import status_document
from nvdp.reporting.view import View
from nvdp.support.errors import InputError, MachineError, quoted

log = logging.getLogger(__name__)


def answer(
    request: control_socket.Request, parts: Parts, view: View, node_name: str | None = None
) -> control_socket.Reply:
    node = view.plan.node if view.plan else Node()
    match request:
        case control_socket.Status():
            return status_document.describe(view)
        case control_socket.Top():
            return view.use.measured
        case control_socket.Inspect():
            return _inspect(_gpus(request.gpu, node), view, node_name)
        case control_socket.Clear():
            return control_socket.ClearReply(
                parts.health.clear({unit.uuid for unit in _units(request.gpu, node)})
            )
        case control_socket.Cordon():
            return _cordon(request, parts, node)
        case control_socket.Uncordon():
            return _uncordon(request.gpu, parts, node)
        case control_socket.Handover():
            dropped, running = parts.plans.override({gpu.uuid for gpu in _gpus(request.gpu, node)})
            for holder in _holders(dropped):
                log.warning("no longer waiting for %s, by an operator's request", holder)
            return control_socket.HandoverReply(_holders(dropped), _holders(running))
        case control_socket.Release():
            parts.driver.release(request.seconds)
            return control_socket.ReleaseReply()
    assert_never(request)


def _inspect(gpus: list[Gpu], view: View, node_name: str | None) -> control_socket.InspectReply:
    plan = view.plan or Plan()
    held = handover.place(view.holders, plan.node, [])
    claims = {placed.claim for gpu in gpus for placed in held.get(gpu.uuid, ())}
    return control_socket.InspectReply(
        node=node_name,
        gpus={gpu.uuid: str(gpu) for gpu in gpus},
        is_cordoned=all(gpu.uuid in plan.cordons for gpu in gpus),
        pods=sorted({claim.pod_uid or claim.holder for claim in claims if claim.pod_uid or claim.listed}),
        healthy={
            name: resource.healthy for name, resource in plan.resources.items() if not resource.contested
        },
    )


def _cordon(request: control_socket.Cordon, parts: Parts, node: Node) -> control_socket.CordonReply:
    gpus = _gpus(request.gpu, node)
    for gpu in gpus:
        parts.cordons.cordon(gpu.uuid, request.reason)
    return control_socket.CordonReply({gpu.uuid: str(gpu) for gpu in gpus}, _saved(parts))


def _uncordon(target: str, parts: Parts, node: Node) -> control_socket.CordonReply:
    cordoned = parts.cordons.reasons
    # A card that has been taken out of the node can still be named by its UUID.
    uuids = [uuid for uuid in cordoned if target.lower() in (uuid.lower(), "all")]
    if not uuids and target != "all":
        uuids = [gpu.uuid for gpu in _gpus(target, node) if gpu.uuid in cordoned]
    names = {gpu.uuid: str(gpu) for gpu in node.gpus}
    for uuid in uuids:
        parts.cordons.uncordon(uuid)
        log.info("%s is no longer cordoned", names.get(uuid, uuid))
    return control_socket.CordonReply({uuid: names.get(uuid, uuid) for uuid in uuids}, _saved(parts))


def _holders(claims: list[Claim]) -> list[str]:
    return sorted({claim.holder for claim in claims})


def _gpus(target: str, node: Node) -> list[Gpu]:
    """A slice's address stands for its card."""
    return list({unit.parent: unit.gpu for unit in _units(target, node) if unit.gpu}.values())


def _units(target: str, node: Node) -> list[Unit]:
    try:
        address = None if target == "all" else selectors.address(target)
    except Invalid as problem:
        raise InputError(f'{problem}, nor "all"') from None
    if units := [unit for unit in node.units() if address is None or address.selects(unit)]:
        return units
    if target in node.unreadable:
        raise InputError(
            f"GPU {target} has never answered, so nvdp has no UUID for it; it is not offered anyway"
        )
    if not node.gpus:
        raise MachineError("nvdp sees no GPU on this node yet; `nvdp status` says what it waits for")
    raise InputError(f"this node has no GPU {quoted(target)}; `nvdp status` lists them")


def _saved(parts: Parts) -> str | None:
    """Why the cordons could not be stored, if so."""
    problem = parts.cordons.save()
    return problem.message if problem else None
