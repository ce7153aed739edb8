"""This module decides which MPS control daemons should run, and which replicas they make safe to offer.

An MPS replica works only through such a daemon, which `nvdp mps-daemon` runs in another pod.
"""

from collections import defaultdict

from nvdp.config.settings import Settings, SharingRule
from nvdp.model import MpsDaemon, Offer, Sharing, State
from nvdp.planning.facts import Facts, Mps
from nvdp.planning.steps.draft import Draft, left_out
from nvdp.planning.steps.sharing import MOST_MPS_CLIENTS, is_mps
from nvdp.support.reasons import Reason, ReasonType

MPS_ON_A_SLICE = ReasonType(
    "MpsOnMigDevice",
    "{where}: MPS cannot share the MIG device {unit}; use timeSlicing",
    "nvdp shares a MIG slice only by time-slicing.",
)
TOO_MANY_REPLICAS = ReasonType(
    "MpsTooManyReplicas",
    "{where}: MPS allows {unit} at most {most} replicas; use fewer",
    "MPS serves 48 clients on a GPU.",
)
BEFORE_VOLTA = ReasonType(
    "MpsBeforeVolta",
    "{where}: {unit} is not offered, because MPS cannot limit a card before Volta; share it by timeSlicing",
    "Below compute capability 7.0, MPS holds a client to no share of memory or threads. Narrow the rule with "
    "`devices`, and offer this card whole or by time-slicing. The node's other cards are served.",
)
MIXED_REPLICAS = ReasonType(
    "MpsMixedReplicas",
    '{where}: {resource} would mix MPS with another kind or size of replicas; give one rule a "rename"',
    "One MPS daemon serves one resource name, with one set of limits. Give each kind its own name.",
)
ONE_REPLICA = ReasonType(
    "MpsOneReplica",
    "{where}: with 1 replica the GPU is offered whole and MPS is not used; set replicas to 2 or more",
    "One replica means no sharing, so no MPS daemon is started for this rule.",
)
HELD_BY_MPS = ReasonType(
    "HeldByMps",
    "the MPS daemon of {resource} has it until that daemon's last client ends",
    "An MPS daemon cannot let go of one GPU while it has clients. Let the pods of that resource end.",
)
JOINS_MPS_LATER = ReasonType(
    "MpsJoinPending",
    "it joins the MPS daemon of {resource} when that daemon's last client ends",
    "An MPS daemon must restart to take another GPU, which would end its clients. Let those pods end.",
)
MPS_NOT_ANSWERING = ReasonType(
    "MpsNotAnswering",
    "its MPS daemon does not answer: {problem}",
    "MPS replicas are offered only while their control daemon answers. Read the log of the MPS pod.",
)
SERVER_FAULT = ReasonType(
    "MpsServerFault",
    "the MPS server of {resource} has a fault, and takes no client until those that it hit have ended",
    "One client's fatal error fails every client on its GPU, and new ones would get CUDA error 807. Restart "
    "the pods of this resource whose CUDA calls fail. The replicas then return, and the GPU needs no reset.",
)
CLIENT_WAITS = ReasonType(
    "MpsClientWaits",
    "a process of user {users} hangs until the other clients of {resource} end, because this MPS serves "
    "one user ID at a time; give the pods one runAsUser, or use driver 555 or later",
    "The replicas are withheld meanwhile, since further pods would hang too. With driver 555 or later, nvdp "
    "starts MPS for all users at once. An MPS pod from before that, or from nvdp 0.2.0, must be restarted.",
)
BLOCKED_CODES = (SERVER_FAULT.code, CLIENT_WAITS.code)

_VOLTA = (7, 0)


def check_rules(draft: Draft, rules: dict[str, SharingRule], settings: Settings) -> None:
    for rule in settings.sharing:
        if rule.strategy is Sharing.MPS and rule.replicas == 1:
            draft.warn(ONE_REPLICA(where=rule.where))
    first_shared: dict[str | None, Offer] = {}
    for position, offer in enumerate(draft.offers):
        unit = offer.unit
        if offer.sharing is Sharing.NONE or unit.gpu is None:
            continue
        where = rules[unit.uuid].where
        if is_mps(offer) and () < unit.gpu.compute < _VOLTA:
            draft.warn(reason := BEFORE_VOLTA(where=where, unit=str(unit)))
            draft.offers[position] = left_out(unit, reason)
            continue
        first = offer if unit.parent in draft.outgoing else first_shared.setdefault(offer.resource, offer)
        alike = _share(offer) == _share(first)
        if is_mps(offer) and unit.slice:
            draft.refuse(position, MPS_ON_A_SLICE(where=where, unit=str(unit)))
        elif is_mps(offer) and offer.replicas > MOST_MPS_CLIENTS:
            draft.refuse(position, TOO_MANY_REPLICAS(where=where, unit=str(unit), most=MOST_MPS_CLIENTS))
        elif (is_mps(offer) or is_mps(first)) and not alike:
            draft.refuse(position, MIXED_REPLICAS(where=where, resource=offer.resource))


def _share(offer: Offer) -> object:
    return offer.sharing, offer.replica_mib, offer.replica_mib or offer.replicas, offer.threads


def daemon_on(uuid: str, facts: Facts) -> str | None:
    """The resource whose running MPS daemon has this GPU open."""
    report = facts.mps or Mps()
    gpus = [*((resource, daemon.gpus) for resource, daemon in report.running.items()), *report.moving.items()]
    return next((resource for resource, uuids in gpus if uuid in uuids), None)


def order_daemons(draft: Draft, facts: Facts) -> dict[str, MpsDaemon]:
    """Runs last: a GPU goes to a daemon only when nothing else stands in its way."""
    shared: dict[str, list[Offer]] = defaultdict(list)
    for offer in draft.offers:
        if offer.resource and is_mps(offer):
            shared[offer.resource].append(offer)
    orders = {}
    for resource, offers in shared.items():
        if ready := [offer.unit.uuid for offer in offers if offer.state is State.OFFERED]:
            orders[resource] = _order(offers, dict.fromkeys(ready, 0))
    # Other GPUs mean a restart, which a daemon with clients must not have.
    for resource, running in facts.mps.running.items() if facts.mps else ():
        if any(claim.resource == resource and claim.mps is not False for claim in facts.holders.claims):
            memory = dict(zip(running.gpus, running.memory_mib, strict=False))
            orders[resource] = _order(shared[resource], memory) if resource in orders else running
    return orders


def _order(offers: list[Offer], gpus: dict[str, int]) -> MpsDaemon:
    """`gpus` has the memory to keep for a GPU that has no offer. No limit depends on which GPUs are ready."""
    replicas = min(offer.replicas for offer in offers)
    memory = gpus | {
        offer.unit.uuid: offer.replica_mib * replicas if offer.replica_mib else offer.unit.usable_mib or 0
        for offer in offers
    }
    return MpsDaemon(tuple(gpus), tuple(memory[uuid] for uuid in gpus), replicas, offers[0].threads)


def require_daemons(draft: Draft, orders: dict[str, MpsDaemon], facts: Facts) -> None:
    """Each GPU is judged alone, so one that leaves or joins a daemon costs the others nothing."""
    report = facts.mps
    if report is None:
        return

    def in_another_daemon(offer: Offer) -> Reason | None:
        owner = daemon_on(offer.unit.parent, facts)
        if owner and not (owner == offer.resource and is_mps(offer)):
            return HELD_BY_MPS(resource=owner)
        if is_mps(offer) and offer.unit.uuid not in orders[offer.resource or ""].gpus:
            return JOINS_MPS_LATER(resource=offer.resource)
        return None

    def unanswered(offer: Offer) -> Reason | None:
        resource = offer.resource or ""
        if not is_mps(offer):
            return None
        running = report.running.get(resource)
        limits = running and running.limits_on(offer.unit.uuid)
        if resource in report.answering and limits == orders[resource].limits_on(offer.unit.uuid):
            return None
        problem = "is `nvdp mps-daemon` running (chart: mps.enabled)?"
        if running and resource in report.answering:
            problem = "it has yet to take this GPU or its limits"
            problem += "; if that lasts, its pod is too old for `threads`" if offer.threads else ""
        problem = report.problems.get(resource, problem)
        return MPS_NOT_ANSWERING(resource=resource, problem=problem)

    draft.withhold(State.WAITING, in_another_daemon)
    draft.withhold(State.UNAVAILABLE, unanswered)


def withhold_blocked(draft: Draft, facts: Facts) -> None:
    """Withholds the replicas of each daemon that answers, but would fail or stall a new client."""
    report = facts.mps or Mps()
    blocked = {name: CLIENT_WAITS(resource=name, users=list(users)) for name, users in report.waiting.items()}
    blocked |= {name: SERVER_FAULT(resource=name) for name in report.faulty}
    for reason in blocked.values():
        draft.warn(reason)
    draft.withhold(
        State.UNAVAILABLE, lambda offer: blocked.get(offer.resource or "") if is_mps(offer) else None
    )
