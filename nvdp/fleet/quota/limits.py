"""This module turns the counts of `nvdp quota` into a limit for every GPU name, and says what can pass it."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from typing import NamedTuple

from nvdp.config import names
from nvdp.config.name_table import STOCK_NAME
from nvdp.fleet.census.resource_names import ResourceNames, nearest
from nvdp.model import DEFAULT_DOMAIN
from nvdp.support.errors import InputError, one_line, quoted
from nvdp.support.reasons import Reason, ReasonType

BASE_BELOW_ALIAS = ReasonType(
    "BaseBelowAlias",
    "{alias}={count} cannot be reached, because each also takes one of {base}={base_count}",
    "A pod asks for an alias and its base together. Raise the base's count, or leave it out.",
)
BASE_ALONE_ADMITTED = ReasonType(
    "BaseAloneAdmitted",
    "a pod that asks for {base} alone can take a GPU of any model within that name's limit; {cure}",
    "The base must have room for its aliases. Only a ResourceQuota from `nvdp quota` refuses a pod that "
    "uses this room without an alias. That takes Kubernetes 1.30, and `admission.closedQuotas` left on.",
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
    "--assign needs nvdp's controller, and no installed chart has it assign models, so a pod "
    "that names no model {outcome}",
    "The chart installs the controller, unless `controller.enabled`, `admission.closedQuotas.enabled` or "
    "`admission.closedQuotas.assign` is off. The counts hold without it, for pods that name a model.",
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
    assigned: tuple[str, ...] = ()  # the names that a pod may be given, in order
    any_model: frozenset[str] = frozenset()  # the bases that have a count, while none of their aliases has


class OnOffer(NamedTuple):
    """What a cluster offers, or a config would."""

    names: Collection[str]
    base_of: Callable[[str], str | None]
    unoffered: Mapping[str, str]  # why an alias is missing where there are cards for it


def parse(requests: Iterable[str]) -> dict[str, int]:
    wanted: dict[str, int] = {}
    problems = []
    for request in requests:
        parts = re.fullmatch(r"(?P<name>[^=]+)=(?P<count>[0-9]{1,9})", request)
        if not parts:
            problems.append(f"{quoted(request)} is not NAME=COUNT; write it like gpu-a100=1")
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


def complete(wanted: dict[str, int], on_offer: OnOffer, *, force: bool, assign: bool = False) -> Limits:
    offered, base_of, _ = on_offer
    if not force and (unknown := [name for name in wanted if name not in offered]):
        raise InputError(*(_why_unknown(name, on_offer) for name in unknown))
    if not wanted and not offered:
        raise InputError("no GPU name is offered, so there is nothing to limit; name one, with --force")
    aliases = {name: base for name, count in sorted(wanted.items()) if count and (base := base_of(name))}
    sums: Counter[str] = Counter()
    for alias, base in aliases.items():
        sums[base] += wanted[alias]
    counts = {**dict.fromkeys(offered, 0), **sums, **wanted}
    assigned = tuple(name for name in wanted if assign and wanted[name] and name not in (STOCK_NAME, *sums))
    if assign and not assigned:
        raise InputError(
            f"--assign needs a count above 0 for a name other than {STOCK_NAME}, such as gpu-a100=1; "
            "`nvdp usage` lists the names"
        )
    if assign and counts.get(STOCK_NAME) and STOCK_NAME not in sums:
        raise InputError(
            f"with --assign no pod keeps {STOCK_NAME} alone, so its count would go unused; leave it out, "
            "or give counts to its aliases"
        )
    unlimited_models = {base_of(name) for name in offered} - {base_of(name) for name in wanted}
    return Limits(
        dict(sorted(counts.items())),
        aliases,
        implied=frozenset(sums.keys() if assign else sums.keys() - wanted.keys()),
        assigned=assigned,
        any_model=frozenset(name for name, count in wanted.items() if count and name in unlimited_models),
    )


def _why_unknown(name: str, on_offer: OnOffer) -> str:
    if why := on_offer.unoffered.get(name):
        return one_line(why)
    if guess := nearest(name, on_offer.names):
        hint = f"did you mean {guess.removeprefix(DEFAULT_DOMAIN)}?"
    else:
        listed = ", ".join(other.removeprefix(DEFAULT_DOMAIN) for other in sorted(on_offer.names))
        hint = f"the names are: {listed or 'none'}."
    return f"nothing offers {name}; {hint} --force writes it anyway"


def caveats(limits: Limits, format_name: str, cluster: ResourceNames) -> list[Reason]:
    """Where the manifests hold a namespace to more or less than its counts suggest.

    A cluster whose policies were not seen is taken to have those of a plain install.
    """
    counts = limits.counts
    reasons = [
        BASE_BELOW_ALIAS(alias=alias, count=counts[alias], base=base, base_count=counts[base])
        for alias, base in limits.aliases.items()
        if counts[base] < counts[alias]
    ]
    if format_name != "resourcequota":
        cure = "to refuse it, apply --format resourcequota too"
        reasons += [BASE_ALONE_ADMITTED(base=base, cure=cure) for base in sorted(limits.implied)]
    elif cluster.has_seen_policies and not cluster.closes_quotas:
        cure = "it is refused only by the chart's policy admission.closedQuotas, which this cluster lacks"
        reasons += [BASE_ALONE_ADMITTED(base=base, cure=cure) for base in sorted(limits.implied)]
    bases = sorted(set(limits.aliases.values()))
    reasons += [
        BASE_PASSES_LIMITS(base=base, count=counts[base])
        for base in bases
        if counts[base] and base not in limits.implied
    ]
    if limits.assigned and cluster.has_seen_policies and not cluster.assigns:
        reasons.append(NOTHING_ASSIGNS(outcome="is refused" if cluster.closes_quotas else "is given none"))
    if format_name == "kueue" and bases:
        reasons.append(KUEUE_SEES_ALIAS_ALONE(bases=[f"{base}={counts[base]}" for base in bases]))
    return reasons
