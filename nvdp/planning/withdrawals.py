"""This module compares the plan that the kubelet has with the next one, and says which names lose devices.

It does not ask why, so no cause of a withdrawal can be forgotten. Only what `kept` drops, a device that is
faulty or would be booked twice, goes without the fence.
"""

from typing import NamedTuple

from nvdp.model import Plan, Resource, State
from nvdp.planning.facts import Facts
from nvdp.planning.plan import kept, plan


class Gate(NamedTuple):
    """Keeps back a plan that withdraws devices."""

    facts: Facts  # the latest, but with the settings and cordons of the plan in force
    is_stopping: bool = False  # then everything is about to be withdrawn


class Decision(NamedTuple):
    plan: Plan
    losing: frozenset[str] = frozenset()  # the names that the fence must drain before the next plan


def decide(in_force: Plan, facts: Facts, gate: Gate | None) -> Decision:
    wanted = Plan() if gate and gate.is_stopping else plan(facts)
    if gate is None or not (gate.is_stopping or losing_devices(in_force, wanted)):
        return Decision(wanted)
    meanwhile = kept(in_force, gate.facts._replace(holders=facts.holders))
    losing = losing_devices(meanwhile, wanted)
    return Decision(meanwhile, losing) if losing or gate.is_stopping else Decision(wanted)


def losing_devices(before: Plan, after: Plan) -> frozenset[str]:
    """The names under which a pod that the scheduler sends now could fail after this change."""
    return frozenset(
        name
        for name, resource in before.resources.items()
        if resource.healthy and not _is_covered(resource, after.resources.get(name) or Resource(name))
    )


def _is_covered(before: Resource, after: Resource) -> bool:
    last_ids = (
        offer.device_id(offer.replicas - 1) for offer in before.offers if offer.state is State.OFFERED
    )
    # Any token serves any pod, so only their number matters.
    is_same_alias = before.base == after.base and (before.carriers <= after.carriers or not after.carriers)
    has_tokens = is_same_alias and before.tokens.healthy <= after.tokens.healthy
    return has_tokens and all(map(after.offers_now, last_ids))
