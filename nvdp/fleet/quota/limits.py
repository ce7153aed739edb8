"""This module turns the counts of `nvdp quota` into a limit for every GPU name, and says what can pass it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import NamedTuple

from nvdp.config import names
from nvdp.fleet.census.resource_names import ResourceNames, nearest
from nvdp.model import DEFAULT_DOMAIN
from nvdp.support.errors import InputError, quoted
from nvdp.support.reasons import Reason, ReasonType

BASE_BELOW_ALIAS = ReasonType(
    "BaseBelowAlias",
    "{alias}={count} cannot be reached, because each also takes one of {base}={base_count}",
    "A pod asks for an alias and its base together. Raise the base's count, or leave it out.",
)
BASE_ALONE_ADMITTED = ReasonType(
    "BaseAloneAdmitted",
    "a pod that asks for {base} alone can take a GPU of any model within that name's limit; {cure}",
    "The base must have room for its aliases. Only a ResourceQuota from `nvdp quota`, with the chart value "
    "`admission.closedQuotas.enabled`, refuses a pod that uses this room without an alias.",
)
BASE_PASSES_LIMITS = ReasonType(
    "BasePassesLimits",
    "{base}={count} admits pods that name no model, and they can pass the limit of every model; "
    "to hold them to the models, use --assign",
    "A pod that asks for the base alone is charged to no alias, whichever GPU it gets. `nvdp quota --check` "
    "calls such a quota open.",
)
NOTHING_ASSIGNS = ReasonType(
    "NothingAssigns",
    "--assign gives a pod a model only {condition}. Until then {outcome}: add an alias beside it in each "
    "workload, or leave out --assign and give {base} a count, which pods can use on any model",
    "The assignment is a MutatingAdmissionPolicy, which the chart installs with "
    "`admission.closedQuotas.enabled` where the API server has that kind. The counts hold without it.",
)
KUEUE_SEES_ALIAS_ALONE = ReasonType(
    "KueueSeesAliasAlone",
    "Kueue counts a Job as it is written. It holds one that names an alias to that alias's count, and one "
    "that names no model only to {bases}, on any model",
    "To hold such a Job to the models, apply a ResourceQuota from `nvdp quota --assign` too. Give Kueue no "
    "transformation for an alias: it would count the base twice, and a quota of 1 would admit no Pod.",
)


class Limits(NamedTuple):
    counts: dict[str, int]
    aliases: dict[str, str]  # the base of each alias that has a count above 0
    implied: frozenset[str]  # the bases that are admitted only beside an alias
    assigned: tuple[str, ...] = ()  # the aliases that a pod is given, in order
    any_model: frozenset[str] = frozenset()  # the bases that have a count, while none of their aliases has


def parse(requests: Iterable[str]) -> dict[str, int]:
    wanted: dict[str, int] = {}
    problems = []
    for request in requests:
        parts = re.fullmatch(r"(?P<name>[^=]+)=(?P<count>[0-9]{1,9})", request)
        if not parts:
            problems.append(f"{quoted(request)} is not NAME=COUNT; write it like a100=1")
            continue
        name = names.with_domain(parts["name"].removeprefix("requests."))
        if problem := names.name_problem(name):
            problems.append(f"{quoted(parts['name'])} is not a resource name: {problem}")
        elif name in wanted:
            problems.append(f"{name} is given twice; keep one")
        else:
            wanted[name] = int(parts["count"])
    if problems:
        raise InputError(*problems)
    return wanted


def complete(
    wanted: dict[str, int],
    offered: Collection[str],
    base_of: Callable[[str], str | None],
    *,
    force: bool,
    assign: bool = False,
) -> Limits:
    unknown = [name for name in wanted if name not in offered]
    if unknown and not force:
        fix = "--force writes it anyway"
        raise InputError(*(f"nothing offers {name}; {_suggestion(name, offered)} {fix}" for name in unknown))
    if not wanted and not offered:
        raise InputError("no GPU name is offered, so there is nothing to limit; name one, with --force")
    aliases = {name: base for name, count in sorted(wanted.items()) if count and (base := base_of(name))}
    sums: Counter[str] = Counter()
    for alias, base in aliases.items():
        sums[base] += wanted[alias]
    counts = {**dict.fromkeys(offered, 0), **sums, **wanted}
    if assign and not aliases:
        raise InputError(
            "--assign needs a count above 0 for an alias, such as gpu-a100=1; `nvdp usage` lists them, "
            "and a default model gives a pod a real name"
        )
    unlimited_models = {base_of(name) for name in offered} - {base_of(name) for name in wanted}
    return Limits(
        dict(sorted(counts.items())),
        aliases,
        implied=frozenset(sums.keys() if assign else sums.keys() - wanted.keys()),
        assigned=tuple(name for name in wanted if assign and name in aliases),
        any_model=frozenset(name for name, count in wanted.items() if count and name in unlimited_models),
    )


def _suggestion(name: str, offered: Collection[str]) -> str:
    if guess := nearest(name, offered):
        return f"did you mean {guess.removeprefix(DEFAULT_DOMAIN)}?"
    listed = ", ".join(other.removeprefix(DEFAULT_DOMAIN) for other in sorted(offered))
    return f"the names are: {listed or 'none'}."


def caveats(limits: Limits, format_name: str, cluster: ResourceNames) -> list[Reason]:
    """Where the manifests hold a namespace to more or less than its counts suggest."""
    counts = limits.counts
    reasons = [
        BASE_BELOW_ALIAS(alias=alias, count=counts[alias], base=base, base_count=counts[base])
        for alias, base in limits.aliases.items()
        if counts[base] < counts[alias]
    ]
    if format_name != "resourcequota":
        cure = "to refuse it, apply --format resourcequota too, with admission.closedQuotas.enabled"
        reasons += [BASE_ALONE_ADMITTED(base=base, cure=cure) for base in sorted(limits.implied)]
    elif not cluster.closes_quotas:
        cure = "it is refused only where the chart has admission.closedQuotas.enabled"
        reasons += [BASE_ALONE_ADMITTED(base=base, cure=cure) for base in sorted(limits.implied)]
    bases = sorted(set(limits.aliases.values()))
    reasons += [
        BASE_PASSES_LIMITS(base=base, count=counts[base])
        for base in bases
        if counts[base] and base not in limits.implied
    ]
    if limits.assigned and not cluster.assigns:
        reasons.append(_why_nothing_assigns(bases[0], cluster))
    if format_name == "kueue" and bases:
        reasons.append(KUEUE_SEES_ALIAS_ALONE(bases=[f"{base}={counts[base]}" for base in bases]))
    return reasons


def _why_nothing_assigns(base: str, cluster: ResourceNames) -> Reason:
    if cluster.closes_quotas:
        condition = (
            "where the API server has MutatingAdmissionPolicy, and the installed chart has no such policy. "
            "Turn that kind on, and upgrade the release"
        )
        outcome = f"the models' limits hold, and a pod that asks for {base} alone is refused"
    else:
        condition = "with the chart's admission.closedQuotas.enabled and MutatingAdmissionPolicy, " + (
            "and the chart's is off" if cluster.has_seen_policies else "which nvdp could not look for"
        )
        outcome = f"a pod that asks for {base} alone gets none"
    return NOTHING_ASSIGNS(condition=condition, outcome=outcome, base=base)
