"""This module decides which units each sharing rule takes, and turns each into several replicas.

It also gives the names that result.
"""

import re
from collections import defaultdict
from collections.abc import Callable

from nvdp.config import names
from nvdp.config.name_table import DEFAULT_MIG_NAMES, SHARED, STOCK_NAME, PossibleNames, unshared_templates
from nvdp.config.selectors import Pattern
from nvdp.config.settings import NamingRule, Settings, SharingRule
from nvdp.model import Node, Notice, Offer, Sharing, Unit
from nvdp.planning.steps.draft import Draft
from nvdp.planning.steps.naming import refuse_names_of_aliases
from nvdp.support.errors import closest
from nvdp.support.reasons import ReasonType

SHARED_TWICE = ReasonType(
    "SharedTwice",
    '{where}: {unit} is also taken by {other}; give each rule its own "devices"',
    "Two sharing rules select one GPU, which can have only one number of replicas.",
)
SHARED_NAME_INVALID = ReasonType(
    "SharedNameInvalid",
    '{where}: {resource} is no name: {problem}, or set "rename"',
    "The name that sharing would give is not one that Kubernetes accepts. Shorten it, or set `rename`.",
)
TOO_FEW_DEVICES = ReasonType(
    "TooFewDevices",
    "{where}: asks for {wanted} devices, and this node has {present} for it",
    "A sharing rule counts on more GPUs than the node has left for it. It shares those that there are.",
)
SHARES_NOTHING = ReasonType(
    "SharesNothing",
    "{where}: shares nothing, because no GPU is ever named {resource}; {fix}",
    "A sharing rule refers to a resource name that no naming rule gives on any node. Correct the name.",
)
TOO_SMALL_TO_SHARE = ReasonType(
    "TooSmallToShare",
    "{where}: does not share {unit}, {why}",
    "A rule with `memory` shares only the devices on which one replica fits. The others keep their name, so "
    "give the rule a `rename` if the replicas' name should mean one size.",
)

MOST_MPS_CLIENTS = 48
_MOST_GUESSES = 10  # each compares one name with every other


def is_mps(offer: Offer) -> bool:
    return offer.sharing is Sharing.MPS


def share(draft: Draft, settings: Settings, node: Node, expected: list[Offer]) -> dict[str, SharingRule]:
    """Apply the rules. Returns the rule behind each shared unit, by UUID.

    Counts are taken over the node as it should be, with the `expected` offers in place of the outgoing ones.
    """
    staying = [offer for offer in draft.offers if offer.unit.parent not in draft.outgoing]
    takers = _takers(settings, [*staying, *expected], draft)
    names_here = {offer.resource for offer in (*draft.offers, *expected) if offer.resource}
    if draft.outgoing:
        as_it_is = _takers(settings, draft.offers, Draft())
        for unit in node.units():
            if unit.parent in draft.outgoing:
                takers[unit.uuid] = as_it_is[unit.uuid]

    rules: dict[str, SharingRule] = {}
    for position, offer in enumerate(draft.offers):
        if not takers[offer.unit.uuid]:
            continue
        rule, *others = takers[offer.unit.uuid]
        rules[offer.unit.uuid] = rule
        shared = _shared(offer, rule)
        if others:
            draft.refuse(
                position, SHARED_TWICE(where=others[0].where, unit=str(offer.unit), other=rule.where)
            )
        elif problem := names.name_problem(shared.resource or ""):
            error = SHARED_NAME_INVALID(where=rule.where, resource=shared.resource, problem=problem)
            draft.refuse(position, error)
        else:
            draft.offers[position] = shared
    refuse_names_of_aliases(draft, settings)
    _warn_of_unknown_names(draft, settings, names_here)
    return rules


def _takers(settings: Settings, offers: list[Offer], draft: Draft) -> dict[str, list[SharingRule]]:
    """The rules that take each unit, by UUID."""
    takers: dict[str, list[SharingRule]] = defaultdict(list)
    named = sorted((offer for offer in offers if offer.resource), key=lambda offer: _order(offer.unit))
    resources = {offer.resource for offer in named if offer.resource}
    # A count takes the lowest indices that no other rule asks for by name.
    for rule in sorted(settings.sharing, key=lambda rule: isinstance(rule.devices, int)):
        matching = {resource for resource in resources if refers_to(rule, resource)}
        if not matching:
            continue
        units = [offer.unit for offer in named if offer.resource in matching]
        if isinstance(rule.devices, tuple):
            units = [unit for unit in units if any(device.selects(unit) for device in rule.devices)]
        units = [unit for unit in units if _is_large_enough(unit, rule, draft)]
        if isinstance(rule.devices, int):
            units = _counted(rule, rule.devices, units, takers, draft)
        for unit in units:
            takers[unit.uuid].append(rule)
    return takers


def _replicas(unit: Unit, rule: SharingRule) -> int:
    if rule.memory_bytes is None:
        return rule.replicas or 1
    fitting = ((unit.usable_mib or 0) << 20) // rule.memory_bytes
    return min(fitting, MOST_MPS_CLIENTS) if rule.strategy is Sharing.MPS else fitting


def _is_large_enough(unit: Unit, rule: SharingRule, draft: Draft) -> bool:
    if _replicas(unit, rule):
        return True
    why = (
        f"which has only {unit.usable_mib} MiB for processes"
        if unit.memory_mib
        else "whose memory the driver does not give"
    )
    is_expected = unit.memory_mib and (rule.rename or rule.rename_by_default)
    reason = TOO_SMALL_TO_SHARE(where=rule.where, unit=str(unit), why=why)
    draft.notices.append(Notice("info" if is_expected else "warning", reason))
    return False


def _order(unit: Unit) -> list[int]:
    return [int(number) for number in unit.index.split(":")]


def _counted(
    rule: SharingRule, count: int, units: list[Unit], takers: dict[str, list[SharingRule]], draft: Draft
) -> list[Unit]:
    free = [unit for unit in units if not takers[unit.uuid]]
    # A rule for all devices leaves none on any node, which is a clash. A shortage may be a dead GPU.
    if units and not free and all(takers[unit.uuid][0].devices is None for unit in units):
        return units[:count]
    if len(free) < count:
        draft.warn(TOO_FEW_DEVICES(where=rule.where, wanted=count, present=len(free)))
    return free[:count]


def refers_to(rule: SharingRule, resource: str) -> bool:
    return Pattern(rule.name).matches(resource) if "*" in rule.name else rule.name == resource


def _shared(offer: Offer, rule: SharingRule) -> Offer:
    resource = offer.resource
    if rule.rename and offer.unit.gpu:
        resource = names.render(rule.rename, offer.unit.gpu.product)
    elif rule.rename_by_default and rule.shares:
        resource = f"{resource}{SHARED}"
    if not rule.shares:
        return offer._replace(resource=resource)
    return offer._replace(
        resource=resource,
        replicas=_replicas(offer.unit, rule),
        replica_mib=rule.memory_bytes and rule.memory_bytes >> 20,
        threads=rule.threads,
        sharing=rule.strategy,
        one_per_request=rule.one_per_request,
        renamed=resource != offer.resource,
    )


def _warn_of_unknown_names(draft: Draft, settings: Settings, names_here: set[str]) -> None:
    """A rule that matches nothing here is normal. One that can match on no node is a slip."""
    templates = _reachable_templates(settings)
    can_match = _matcher([*templates, *names_here])
    slips = [rule for rule in settings.sharing if not can_match(rule)]
    for number, rule in enumerate(slips):
        is_advised = number < _MOST_GUESSES
        rules = settings.naming.mig if "/mig-" in rule.name else settings.naming.gpus
        guess = closest(rule.name, templates) if is_advised else None
        if is_advised and (catch_all := _catch_all(rules)) and _matcher(unshared_templates(settings))(rule):
            shared = re.sub(r"\{\w+\}", "*", catch_all.name)
            fix = f"the rule at {catch_all.where} names all that are left, so share {shared}"
        else:
            fix = f"did you mean {guess}?" if guess else "add a rule under resources.gpus"
        draft.warn(SHARES_NOTHING(where=rule.where, resource=rule.name, fix=fix))


def _reachable_templates(settings: Settings) -> list[str]:
    """A rule for every GPU, or for every slice, leaves nothing to later rules or to the default name."""
    naming = settings.naming
    # Under `single` slices have the stock name. It counts where the config cuts some, or this node has some.
    strategy = "single" if settings.flags.mig_strategy == "single" and settings.partitions else "mixed"
    defaults = settings.flags.default_gpu_name, naming.default_mig or DEFAULT_MIG_NAMES[strategy]
    templates = []
    for rules, default in zip((naming.gpus, naming.mig), defaults, strict=True):
        last = _catch_all(rules)
        templates += [rule.name for rule in (rules[: rules.index(last) + 1] if last else rules)]
        templates += [] if last else [default]
    return templates


def _catch_all(rules: tuple[NamingRule, ...]) -> NamingRule | None:
    return next((rule for rule in rules if rule.devices is None and rule.pattern.covers(Pattern("*"))), None)


def _matcher(templates: list[str]) -> Callable[[SharingRule], bool]:
    """Says whether a rule could refer to a name that one of the templates gives."""
    possible = PossibleNames(templates)
    folded = [template.lower().replace("_", "-") for template in templates]
    before_placeholders = tuple(template.partition("{")[0] for template in folded if "{" in template)

    def can_match(rule: SharingRule) -> bool:
        if "*" not in rule.name:
            # "{model}" would fit the stock name, but no model is called "gpu".
            return rule.name in (templates if rule.name == STOCK_NAME else possible)
        fixed = re.sub("[ _]", "-", rule.name.partition("*")[0].lower())
        return fixed.startswith(before_placeholders) or any(name.startswith(fixed) for name in folded)

    return can_match
