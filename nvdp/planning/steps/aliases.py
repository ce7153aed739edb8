"""This module plans the aliases. An alias is a second name for the devices of a real resource, its base.

Two real names for one GPU would let the scheduler book it twice. So an alias only counts: it lists one token
for each device of the base, a container asks for both in equal numbers, and the base alone delivers the GPU.
The kubelet may pick any device of the base, so a node offers an alias only if it is true of all of them.
With `--mixed-aliases` nvdp steers that pick, and a partial alias has a token for each device that it fits.
"""

from collections import Counter, defaultdict
from dataclasses import replace
from typing import NamedTuple

from nvdp.config import names
from nvdp.config.name_table import SHARED, PossibleNames, unshared_templates
from nvdp.config.settings import AliasRule, Settings
from nvdp.model import (
    DEFAULT_DOMAIN,
    EMPTY,
    Claim,
    Device,
    Notice,
    Offer,
    Plan,
    Resource,
    State,
    Tokens,
    Unit,
    token_number,
    uuid_of,
)
from nvdp.planning.facts import Facts
from nvdp.planning.steps.draft import Draft
from nvdp.support.reasons import Reason, ReasonType

ALIAS_NOT_OFFERED = ReasonType(
    "AliasNotOffered",
    "the alias {alias} is not offered: {why}",
    "A node offers an alias only if it is true of the card that a pod gets. Its absence is normal on a node "
    "of another model. A node with two models needs `--mixed-aliases` (chart: `mixedAliases.enabled`), which "
    "by default steps back where the cards are on different NUMA nodes. There each card can carry only one "
    "alias that does not fit them all.",
)
ALIAS_CLASH = ReasonType(
    "AliasClash",
    "{where}: the alias {alias} is also {other}; a name is one thing on every node, so change one of the two",
    "A placeholder made the same name for an alias and for something else. Change one of the two rules.",
)


class ChosenAliases(NamedTuple):
    bases: dict[str, str]  # of each alias that this node offers
    unoffered: tuple[Reason, ...]  # why it does not offer the others
    carriers: dict[str, frozenset[str]] = EMPTY  # of the partial ones


class Aliased(NamedTuple):
    resources: dict[str, Resource]  # the real ones and the aliases
    claims: tuple[Claim, ...]  # on tokens
    old_claims: tuple[Claim, ...]  # those on aliases that are no longer offered
    taken: tuple[Claim, ...]  # on devices of a partial alias that their pods did not ask for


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
    taken: list[Claim] = []
    for alias, base in bases.items():
        numbers = set(held.get(alias, ()))
        capacity, healthy = real[base].capacity, real[base].healthy
        if carriers := chosen.carriers.get(alias, frozenset()):
            resources[base] = replace(real[base], is_steered=True)
            taken += (by_others := _taken(alias, real[base], carriers, facts))
            offers = [offer for offer in real[base].offers if offer.unit.uuid in carriers]
            capacity = sum(offer.replicas for offer in offers)
            healthy = sum(offer.replicas for offer in offers if offer.state is State.OFFERED) - len(by_others)
            if len(numbers) > healthy:
                numbers = _backed_tokens(held.get(alias, {}), healthy, real[base], facts)
            most_free = 0 if facts.pod_watch.is_blind else facts.pod_watch.awaited.get(alias, capacity)
            healthy = min(healthy, len(numbers) + most_free)
        # Pods may still hold GPUs under this name, from when it was a real one.
        resource = real.get(alias, Resource(alias))
        resources[alias] = replace(
            resource, base=base, tokens=_tokens(capacity, healthy, numbers), carriers=carriers
        )
    old_claims: list[Claim] = []
    for name, claims in held.items():
        if name not in bases:
            old_claims += claims.values()
            resources[name] = _retired(real.get(name, Resource(name)), list(claims.values()), facts)
    token_claims = tuple(claim for claims in held.values() for claim in claims.values())
    return Aliased(resources, token_claims, tuple(old_claims), tuple(taken))


def _taken(alias: str, base: Resource, carriers: frozenset[str], facts: Facts) -> list[Claim]:
    """One claim for each device on offer that the alias fits, and that a pod holds without its token."""
    claims = {
        claim.device_id: claim
        for claim in facts.holders.claims
        if claim.resource == base.name
        and uuid_of(claim.device_id) in carriers
        and base.offers_now(claim.device_id)
    }
    return [claim for claim in claims.values() if alias not in facts.holders.covered.get(claim.key, ())]


def _backed_tokens(held: dict[int, Claim], most: int, base: Resource, facts: Facts) -> set[int]:
    """Those of a partial alias's held tokens that stay healthy when it has fewer cards than that.

    A card is withdrawn, or another pod has the card of one that has just ended. A token beyond the cards
    would draw a pod to this node, to be rejected. A rejected pod takes the token too, so that would never
    end.
    """
    claims = facts.holders.claims
    served = {
        claim.holder for claim in claims if claim.resource == base.name and base.offers_now(claim.device_id)
    }
    ranked = sorted(held, key=lambda number: held[number].holder not in served)
    rechecked = [number for number, claim in held.items() if claim.key in facts.holders.readmitting]
    return {*ranked[: max(most, 0)], *rechecked}


def _tokens(capacity: int, wanted_healthy: int, held: set[int]) -> Tokens:
    """The held ones are always among the healthy.

    A restarted kubelet fails a pod whose token is unhealthy, and a token says nothing of the pod's GPU.
    """
    healthy = max(wanted_healthy, len(held))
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
    return Tokens(max(capacity, healthy), healthy_below, frozenset(healthy_above))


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
    offered = [alias for alias in in_force.resources.values() if alias.base in real and alias.tokens.capacity]
    return ChosenAliases(
        bases={alias.name: alias.base for alias in offered if alias.base},
        unoffered=in_force.unoffered_aliases,
        carriers={alias.name: alias.carriers for alias in offered if alias.carriers},
    )


def choose(draft: Draft, real: dict[str, Resource], settings: Settings) -> ChosenAliases:
    rules = settings.naming.aliases
    if not rules:
        return ChosenAliases({}, ())
    spelled_out = _spelled_out_names(settings)
    bases: dict[str, str] = {}
    carriers: dict[str, frozenset[str]] = {}
    unoffered: list[Reason] = []

    def decline(alias: str, rule: AliasRule, level: str, cause: str, why: str) -> None:
        reason = ALIAS_NOT_OFFERED(alias=alias, base=rule.of, cause=cause, why=why)
        unoffered.append(reason)
        draft.notices.append(Notice("info" if rule.is_default else level, reason))

    kinds = {base: _kinds(real.get(base), draft.outgoing) for base in {rule.of for rule in rules}}
    possible = PossibleNames(_real_templates(settings))
    for rule in rules:
        if kinds[rule.of]:
            continue
        shared = rule.of + SHARED
        if shared in real and shared not in kinds:
            why = f'this node shares its GPUs as {shared}; add an alias with "of: {shared}"'
            decline(rule.name, rule, "warning", "base-renamed", why)
        elif rule.of.removesuffix(SHARED) not in possible and rule.of not in possible:
            why = f'no GPU is ever named {rule.of}; set "of" to a name that the config gives'
            decline(rule.name, rule, "warning", "unknown-base", why)
        else:
            decline(rule.name, rule, "info", "no-base", f"this node has no {rule.of}")

    spelled_aliases = {(rule.name, rule.of) for rule in rules}
    for (alias, base), candidate in _candidates(rules, kinds).items():
        rule = candidate.rule
        lacking = [unit for unit in candidate.kinds if unit.uuid not in candidate.carriers]
        fitted = _fitted(real[base], candidate)
        is_real = alias in real and real[alias].offers
        if not candidate.carriers:
            why = "a MIG slice does not carry the default alias" if rule.is_default else ""
            decline(alias, rule, "info", "no-match", why or f"no device of {base} meets its conditions")
        elif alias in spelled_out and (alias, base) not in spelled_aliases:
            why = "another rule spells that name out, so a placeholder never gives it"
            decline(alias, rule, "warning", "spelled-out", why)
        elif is_real and rule.is_default:
            decline(alias, rule, "info", "spelled-out", "a resource of this node has that name")
        elif is_real:
            other = "the name of a resource of this node"
            draft.errors.append(ALIAS_CLASH(where=rule.where, alias=alias, other=other))
        elif lacking and not settings.flags.mixed_aliases:
            why = (
                f"a pod that asks for {base} may get {lacking[0]}, which does not carry it; to offer it on "
                "the devices that it fits, set --mixed-aliases (chart: mixedAliases.enabled), or name them "
                "with a rule under " + ("resources.mig" if lacking[0].slice else "resources.gpus")
            )
            decline(alias, rule, "warning", "mixed", why)
        elif lacking and settings.flags.mixed_aliases == "auto" and _spans_numa_nodes(real[base]):
            why = (
                f"it fits only some devices of {base}, and steering pods to them would hide their different "
                "NUMA nodes from the Topology Manager; to offer it all the same, set --mixed-aliases=true "
                "(chart: mixedAliases.enabled=true)"
            )
            decline(alias, rule, "warning", "mixed", why)
        elif lacking and (rival := next((name for name in carriers if carriers[name] & fitted), None)):
            why = f"it shares devices with {rival}, which is declared first and also fits only some"
            decline(alias, rule, "warning", "overlap", why)
        elif bases.setdefault(alias, base) != base:
            other = f"an alias of {bases[alias]}"
            draft.errors.append(ALIAS_CLASH(where=rule.where, alias=alias, other=other))
        elif lacking:
            carriers[alias] = fitted
    return ChosenAliases(bases, tuple(dict.fromkeys(unoffered)), carriers)


def tokens_by_base(draft: Draft, settings: Settings) -> Counter[str]:
    """How many tokens the config's own aliases would list for each base, if the offers stayed as they are."""
    if any(rule.is_default for rule in settings.naming.aliases):
        return Counter()
    offers: dict[str, list[Offer]] = defaultdict(list)
    for offer in draft.offers:
        if offer.resource:
            offers[offer.resource].append(offer)
    real = {name: Resource(name, tuple(own)) for name, own in offers.items()}
    chosen = choose(Draft(outgoing=draft.outgoing), real, settings)
    tokens: Counter[str] = Counter()
    for alias, base in chosen.bases.items():
        carriers = chosen.carriers.get(alias)
        fitted = (offer for offer in offers[base] if not carriers or offer.unit.uuid in carriers)
        tokens[base] += sum(offer.replicas for offer in fitted)
    return tokens


def _spans_numa_nodes(base: Resource) -> bool:
    return len({offer.unit.numa for offer in base.offers if offer.unit.numa}) > 1


def _fitted(base: Resource, candidate: _Candidate) -> frozenset[str]:
    kinds = {_kind(unit) for unit in candidate.kinds if unit.uuid in candidate.carriers}
    return frozenset(offer.unit.uuid for offer in base.offers if _kind(offer.unit) in kinds)


def _kind(unit: Unit) -> tuple[str, int | None]:
    return unit.product, unit.memory_mib


def _kinds(base: Resource | None, outgoing: frozenset[str]) -> list[Unit]:
    """One unit for each kind of device that the kubelet could come to pick for the base.

    A faulty or waiting device counts, so that no alias comes and goes with it. One that is about to be
    repartitioned counts only while there is no other.
    """
    units = [offer.unit for offer in base.offers if offer.unit.gpu] if base else []
    staying = [unit for unit in units if unit.parent not in outgoing]
    kinds: dict[tuple[str, int | None], Unit] = {}
    for unit in staying or units:
        kinds.setdefault(_kind(unit), unit)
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
    if rule.is_default:
        return not unit.slice  # under migStrategy single, a pod that names a model would get a seventh of one
    matches = (pattern.selects(unit) or pattern.selects_slice(unit) for pattern in rule.patterns)
    return (not rule.patterns or any(matches)) and (unit.memory_mib or 0) << 20 >= rule.min_memory_bytes


def _real_templates(settings: Settings) -> list[str]:
    renames = [rule.rename for rule in settings.sharing if rule.rename]
    return [*unshared_templates(settings), *renames]


def _spelled_out_names(settings: Settings) -> set[str]:
    rules = settings.naming.aliases
    return {
        *_real_templates(settings),
        *settings.naming.reserved,
        *(domain.name for domain in settings.domains),
        *(rule.name for rule in rules),
        *(rule.of for rule in rules),
    }
