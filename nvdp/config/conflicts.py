"""This module finds rules that contradict one another, in one config or across a ConfigMap's keys.

These checks need no node. What depends on the hardware is checked when the plan is made.
"""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nvdp.config.name_table import names_of_known_products
from nvdp.config.settings import AliasRule, NamingRule, Settings, SharingRule
from nvdp.support.errors import quoted
from nvdp.support.reasons import Reason, ReasonType

UNREACHABLE_RULE = ReasonType(
    "UnreachableRule",
    "{where}: never reached, because {pattern} comes first and matches the same; move this rule up",
    "The first naming rule that matches a GPU wins. Put the narrow rule before the wide one.",
)
OVERLAPPING_RULES = ReasonType(
    "OverlappingSharingRules",
    '{where}: takes the same GPUs as {other}; give each rule its own "devices"',
    "Two sharing rules name one resource, and one of them takes all its devices.",
)
DOMAIN_CLASH = ReasonType(
    "ImexDomainClash",
    "{where}: {problem}",
    "Each IMEX domain needs a name and a channel of its own, and no channel of `imex.channelIDs`.",
)
XID_IN_BOTH = ReasonType(
    "XidInBothLists",
    "{where}: XID {xid} is in both ignoreXids and fatalXids; remove it from one",
    "An XID cannot be both ignored and fatal.",
)
ALIAS_IS_REAL_NAME = ReasonType(
    "AliasIsRealName",
    "{where}: {alias} is an alias here and a real name in {other}; a name must be one or the other on "
    "every node, so rename the alias or remove one of the two",
    "A pod that asks for an alias also asks for its base, and one that asks for a real name does not, so no "
    "pod could fit both kinds of node. All keys of a ConfigMap are checked together.",
)
ALIAS_HAS_TWO_BASES = ReasonType(
    "AliasHasTwoBases",
    "{where}: {alias} is an alias of {base} here and of {other_base} in {other}; give each base an alias "
    "with a name of its own",
    "A pod names an alias together with its base, so an alias has the same base on every node.",
)

_MOST_WIDE_RULES = 50  # later rules are compared with this many earlier ones, so that the time stays linear


def unreachable_rules(rules: tuple[NamingRule, ...]) -> Iterator[Reason]:
    earlier: list[NamingRule] = []
    for rule in rules:
        if wider := next((other for other in earlier if other.pattern.covers(rule.pattern)), None):
            yield UNREACHABLE_RULE(where=rule.where, pattern=quoted(wider.pattern.text))
        elif rule.devices is None and len(earlier) < _MOST_WIDE_RULES:
            earlier.append(rule)


def contradictions(settings: Settings, health_place: str) -> Iterator[Reason]:
    first_by_name: dict[str, SharingRule] = {}
    for rule in settings.sharing:
        first = first_by_name.setdefault(rule.name, rule)
        if first is not rule and None in (first.devices, rule.devices):
            yield OVERLAPPING_RULES(where=rule.where, other=first.where)
    yield from _domain_clashes(settings)
    for xid in sorted(set(settings.ignore_xids) & set(settings.fatal_xids)):
        yield XID_IN_BOTH(where=health_place, xid=xid)


def _domain_clashes(settings: Settings) -> Iterator[Reason]:
    owners = dict.fromkeys(settings.flags.imex_channels, "channelIDs gives it to every GPU pod")
    taken_names = set()
    for domain in settings.domains:
        if domain.channel in owners:
            problem = f"channel {domain.channel} is taken: {owners[domain.channel]}; choose another"
            yield DOMAIN_CLASH(where=domain.where, problem=problem)
        elif domain.name in taken_names:
            problem = f"there is already a domain {domain.name}; choose another name"
            yield DOMAIN_CLASH(where=domain.where, problem=problem)
        else:
            owners[domain.channel] = f"the domain {domain.name} has it"
            taken_names.add(domain.name)


class AliasClash(NamedTuple):
    reason: Reason
    keys: frozenset[str | None]  # the configs that take part


class _Declared(NamedTuple):
    key: str | None
    where: str


def alias_clashes(
    configs: Mapping[str | None, Settings], real: Mapping[str | None, dict[str, str]]
) -> Iterator[AliasClash]:
    """`real` has each config's `real_names`."""
    declared: dict[str, list[_Declared]] = {}
    for key, places in real.items():
        for name, where in places.items():
            declared.setdefault(name, []).append(_Declared(key, where))
    rules_by_name: dict[str, dict[str | None, list[AliasRule]]] = {}
    for key, settings in configs.items():
        for rule in settings.naming.aliases:
            rules_by_name.setdefault(rule.name, {}).setdefault(key, []).append(rule)

    possible = names_of_known_products(declared)
    for alias, rules_by_key in rules_by_name.items():
        first, *others = (rule for rules in rules_by_key.values() for rule in rules)
        if rivals := [place for name in possible.giving(alias) for place in declared[name]]:
            reason = ALIAS_IS_REAL_NAME(where=first.where, alias=alias, other=rivals[0].where)
            yield AliasClash(reason, frozenset({*rules_by_key, *(place.key for place in rivals)}))
        elif other := next((rule for rule in others if rule.of != first.of), None):
            reason = ALIAS_HAS_TWO_BASES(
                where=other.where, alias=alias, base=other.of, other_base=first.of, other=first.where
            )
            yield AliasClash(reason, frozenset(rules_by_key))
