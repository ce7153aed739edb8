"""This module plans the aliases. An alias is a second name for the devices of a real resource, its base.

Two real names for one GPU would let the scheduler book it twice. So an alias only counts: it lists one token
for each device of the base, a container asks for both in equal numbers, and the base alone delivers the GPU.
The kubelet may pick any device of the base, so a node offers an alias only if it is true of all of them.
"""

from collections import defaultdict
from dataclasses import replace
from typing import NamedTuple

from nvdp.config import names
from nvdp.config.settings import AliasRule, Settings
from nvdp.model import DEFAULT_DOMAIN, Claim, Device, Notice, Plan, Resource, Tokens, Unit, token_number
from nvdp.planning.facts import Facts
from nvdp.planning.steps import sharing
from nvdp.planning.steps.draft import Draft
from nvdp.support.reasons import Reason, ReasonType

ALIAS_NOT_OFFERED = ReasonType(
    "AliasNotOffered",
    "the alias {alias} is not offered: {why}",
    "A node offers an alias only if every device of its base carries it, because the kubelet may pick any "
    "of them. That is normal on a node of another model. Where one node has two models, give one of them a "
    "name of its own under `resources.gpus`.",
)
ALIAS_CLASH = ReasonType(
    "AliasClash",
    "{where}: the alias {alias} is also {other}; a name is one thing on every node, so change one of the two",
    "A placeholder made the same name for an alias and for something else. Change one of the two rules.",
)


class ChosenAliases(NamedTuple):
    bases: dict[str, str]  # of each alias that this node offers
    unoffered: tuple[Reason, ...]  # why it does not offer the others


class Aliased(NamedTuple):
    resources: dict[str, Resource]  # the real ones and the aliases
    claims: tuple[Claim, ...]  # on tokens
    old_claims: tuple[Claim, ...]  # those on aliases that are no longer offered


class _Candidate(NamedTuple):
    """A name that an alias rule gives to at least one kind of device here, or would if it matched."""

    rule: AliasRule  # the first that gives the name
    kinds: list[Unit]  # one unit for each kind of device of the base
    carriers: set[str]  # the UUIDs of those that carry the name


def add_tokens(chosen: ChosenAliases, real: dict[str, Resource], facts: Facts) -> Aliased:
    """Runs when every offer has its final state, since the tokens follow the health of the base."""
    bases = chosen.bases
    held: dict[str, dict[int, Claim]] = defaultdict(dict)
    for claim in facts.holders.claims:
        if (number := token_number(claim.device_id)) is not None:
            held[claim.resource].setdefault(number, claim)

    resources = dict(real)
    for alias, base in bases.items():
        # Pods may still hold GPUs under this name, from when it was a real one.
        resource = real.get(alias, Resource(alias))
        resources[alias] = replace(resource, base=base, tokens=_tokens(real[base], set(held.get(alias, ()))))
    old_claims: list[Claim] = []
    for name, claims in held.items():
        if name not in bases:
            old_claims += claims.values()
            resources[name] = _retired(real.get(name, Resource(name)), list(claims.values()), facts)
    token_claims = tuple(claim for claims in held.values() for claim in claims.values())
    return Aliased(resources, token_claims, tuple(old_claims))


def _tokens(base: Resource, held: set[int]) -> Tokens:
    """As many are healthy as the base has healthy devices, and the held ones always are.

    A restarted kubelet fails a pod whose token is unhealthy, and a token says nothing of the pod's GPU.
    """
    healthy = max(base.healthy, len(held))
    healthy_below = healthy
    healthy_above = set()
    for number in sorted(held, reverse=True):
        if number < healthy_below:
            break
        healthy_above.add(number)
        healthy_below -= 1
    # One list has one spelling, so that a pod that takes a healthy token causes no new list.
    while healthy_below in healthy_above:
        healthy_above.remove(healthy_below)
        healthy_below += 1
    return Tokens(max(base.capacity, healthy), healthy_below, frozenset(healthy_above))


def _retired(resource: Resource, claims: list[Claim], facts: Facts) -> Resource:
    """The name stays registered while a pod holds a token, or that pod's containers could not restart."""
    rechecked = [Device(claim.device_id, True) for claim in claims if claim.key in facts.holders.readmitting]
    resource = replace(resource, readmitted=(*resource.readmitted, *rechecked))
    if resource.offers:
        return resource  # it has become a real name
    return replace(
        resource, base=next((claim.base for claim in claims if claim.base), f"{DEFAULT_DOMAIN}gpu")
    )


def of_plan(in_force: Plan, real: dict[str, Resource]) -> ChosenAliases:
    resources = in_force.resources.values()
    bases = {alias.name: alias.base for alias in resources if alias.base in real and alias.tokens.capacity}
    return ChosenAliases({name: base for name, base in bases.items() if base}, in_force.unoffered_aliases)


def choose(draft: Draft, real: dict[str, Resource], settings: Settings) -> ChosenAliases:
    rules = settings.naming.aliases
    if not rules:
        return ChosenAliases({}, ())
    spelled_out = _spelled_out_names(settings)
    bases: dict[str, str] = {}
    unoffered: list[Reason] = []

    def decline(alias: str, rule: AliasRule, level: str, cause: str, why: str) -> None:
        reason = ALIAS_NOT_OFFERED(alias=alias, base=rule.of, cause=cause, why=why)
        unoffered.append(reason)
        draft.notices.append(Notice(level, reason))

    kinds = {base: _kinds(real.get(base), draft.outgoing) for base in {rule.of for rule in rules}}
    possible = sharing.PossibleNames(_real_templates(settings))
    for rule in rules:
        if kinds[rule.of]:
            continue
        shared = f"{rule.of}.shared"
        if shared in real and shared not in kinds:
            why = f'this node shares its GPUs as {shared}; add an alias with "of: {shared}"'
            decline(rule.name, rule, "warning", "base-renamed", why)
        elif rule.of.removesuffix(".shared") not in possible and rule.of not in possible:
            why = f'no GPU is ever named {rule.of}; set "of" to a name that the config gives'
            decline(rule.name, rule, "warning", "unknown-base", why)
        else:
            decline(rule.name, rule, "info", "no-base", f"this node has no {rule.of}")

    spelled_aliases = {(rule.name, rule.of) for rule in rules}
    for (alias, base), candidate in _candidates(rules, kinds).items():
        rule = candidate.rule
        lacking = [unit for unit in candidate.kinds if unit.uuid not in candidate.carriers]
        if not candidate.carriers:
            decline(alias, rule, "info", "no-match", f"no device of {base} meets its conditions")
        elif alias in spelled_out and (alias, base) not in spelled_aliases:
            why = "another rule spells that name out, so a placeholder never gives it"
            decline(alias, rule, "warning", "spelled-out", why)
        elif alias in real and real[alias].offers:
            other = "the name of a resource of this node"
            draft.errors.append(ALIAS_CLASH(where=rule.where, alias=alias, other=other))
        elif lacking:
            why = (
                f"a pod that asks for {base} may get {lacking[0]}, which does not carry it; "
                "to tell two kinds of device on one node apart, name them with a rule under "
                + ("resources.mig" if lacking[0].slice else "resources.gpus")
            )
            decline(alias, rule, "warning", "mixed", why)
        elif bases.setdefault(alias, base) != base:
            other = f"an alias of {bases[alias]}"
            draft.errors.append(ALIAS_CLASH(where=rule.where, alias=alias, other=other))
    return ChosenAliases(bases, tuple(dict.fromkeys(unoffered)))


def _kinds(base: Resource | None, outgoing: frozenset[str]) -> list[Unit]:
    """One unit for each kind of device that the kubelet could come to pick for the base.

    A faulty or waiting device counts, so that no alias comes and goes with it. One that is about to be
    repartitioned counts only while there is no other.
    """
    units = [offer.unit for offer in base.offers if offer.unit.gpu] if base else []
    staying = [unit for unit in units if unit.parent not in outgoing]
    kinds: dict[tuple[str, int | None], Unit] = {}
    for unit in staying or units:
        kinds.setdefault((unit.product, unit.memory_mib), unit)
    return list(kinds.values())


def _candidates(
    rules: tuple[AliasRule, ...], kinds: dict[str, list[Unit]]
) -> dict[tuple[str, str], _Candidate]:
    """By alias and base. Several rules may give one name, and a device carries it if it meets any of them."""
    candidates: dict[tuple[str, str], _Candidate] = {}
    spelled_out = {(rule.name, rule.of) for rule in rules}
    for rule in rules:
        for unit in kinds[rule.of]:
            assert unit.gpu
            lacks_profile = "{profile}" in rule.name and not unit.slice
            alias = rule.name if lacks_profile else names.render(rule.name, unit.gpu.product, unit.profile)
            if alias != rule.name and (alias, rule.of) in spelled_out:
                continue  # the conditions of the rule that spells it out decide alone
            candidate = candidates.setdefault((alias, rule.of), _Candidate(rule, kinds[rule.of], set()))
            if not lacks_profile and _meets(unit, rule):
                candidate.carriers.add(unit.uuid)
    return candidates


def _meets(unit: Unit, rule: AliasRule) -> bool:
    matches = (pattern.selects(unit) or pattern.selects_slice(unit) for pattern in rule.patterns)
    return (not rule.patterns or any(matches)) and (unit.memory_mib or 0) << 20 >= rule.min_memory_bytes


def _real_templates(settings: Settings) -> list[str]:
    renames = [rule.rename for rule in settings.sharing if rule.rename]
    return [*sharing.unshared_templates(settings), *renames]


def _spelled_out_names(settings: Settings) -> set[str]:
    rules = settings.naming.aliases
    return {
        *_real_templates(settings),
        *settings.naming.reserved,
        *(domain.name for domain in settings.domains),
        *(rule.name for rule in rules),
        *(rule.of for rule in rules),
    }
