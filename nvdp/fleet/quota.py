"""This module writes a namespace's GPU limits as manifests for Kubernetes, Kueue or YuniKorn.

Each of the three treats a name that is left out in its own way, so every name is written, most with 0.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from nvdp.config import names
from nvdp.fleet.resource_names import nearest
from nvdp.model import DEFAULT_DOMAIN
from nvdp.support.errors import InputError, quoted
from nvdp.support.reasons import Reason, ReasonType

Manifest = dict[str, Any]
CLOSED_LABEL = "nvdp.local/closed"
ONLY_WITH_ALIAS = "nvdp.local/only-with-alias"
_NO_LIMIT = {"cpu": "1M", "memory": "1Ei", "ephemeral-storage": "1Ei"}
_KUEUE_API = "kueue.x-k8s.io/v1beta2"
_KUEUE_MOST_RESOURCES = 64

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
KUEUE_SEES_ALIAS_ALONE = ReasonType(
    "KueueSeesAliasAlone",
    "Kueue counts a job's template, before admission adds the base. If jobs name an alias alone, "
    "put this in Kueue's Configuration: resources: {{transformations: {transformations}}}",
    "Without the transformation, such a job does not count against the base's quota. With it, jobs must "
    "name the alias alone, or Kueue may count the base twice.",
)


class Limits(NamedTuple):
    counts: dict[str, int]
    aliases: dict[str, str]  # the base of each alias that has a count above 0
    implied: frozenset[str]  # the bases whose count is only the sum of their aliases'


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


def limits(
    wanted: dict[str, int], offered: Collection[str], base_of: Callable[[str], str | None], *, force: bool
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
    return Limits(dict(sorted(counts.items())), aliases, frozenset(sums.keys() - wanted.keys()))


def _suggestion(name: str, offered: Collection[str]) -> str:
    if guess := nearest(name, offered):
        return f"did you mean {guess.removeprefix(DEFAULT_DOMAIN)}?"
    listed = ", ".join(other.removeprefix(DEFAULT_DOMAIN) for other in sorted(offered))
    return f"the names are: {listed or 'none'}."


def caveats(limits: Limits, format_name: str, *, closes_quotas: bool) -> list[Reason]:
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
    elif not closes_quotas:
        cure = "it is refused only where the chart has admission.closedQuotas.enabled"
        reasons += [BASE_ALONE_ADMITTED(base=base, cure=cure) for base in sorted(limits.implied)]
    if format_name == "kueue" and limits.aliases:
        transformations = [
            {"input": alias, "strategy": "Retain", "outputs": {base: 1}}
            for alias, base in limits.aliases.items()
        ]
        reasons.append(KUEUE_SEES_ALIAS_ALONE(transformations=json.dumps(transformations)))
    return reasons


def resource_quota(namespace: str, name: str, limits: Limits) -> list[Manifest]:
    metadata: Manifest = {"name": name, "namespace": namespace, "labels": {CLOSED_LABEL: "true"}}
    pairs = [f"{base}={alias}" for alias, base in limits.aliases.items() if base in limits.implied]
    if pairs:
        metadata["annotations"] = {ONLY_WITH_ALIAS: " ".join(pairs)}
    hard = {f"requests.{resource}": str(count) for resource, count in limits.counts.items()}
    return [_manifest("v1", "ResourceQuota", metadata, spec={"hard": hard})]


def kueue(namespace: str, name: str, limits: Limits) -> list[Manifest]:
    # Kueue never admits a job that asks for a resource which its queue does not cover.
    covered: dict[str, object] = {**_NO_LIMIT, **limits.counts}
    if len(covered) > _KUEUE_MOST_RESOURCES:
        raise InputError(f"Kueue takes at most {_KUEUE_MOST_RESOURCES} resources in a group; use fewer names")
    queue = f"{namespace}-{name}"
    quotas = [{"name": resource, "nominalQuota": count} for resource, count in covered.items()]
    spec = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "resourceGroups": [
            {"coveredResources": list(covered), "flavors": [{"name": "nvdp", "resources": quotas}]}
        ],
    }
    return [
        _manifest(_KUEUE_API, "ResourceFlavor", {"name": "nvdp"}),
        _manifest(_KUEUE_API, "ClusterQueue", {"name": queue}, spec=spec),
        _manifest(
            _KUEUE_API, "LocalQueue", {"name": name, "namespace": namespace}, spec={"clusterQueue": queue}
        ),
    ]


def yunikorn(namespace: str, _name: str, limits: Limits) -> list[Manifest]:
    quota = {resource: str(count) for resource, count in limits.counts.items()}
    if not any(limits.counts.values()):
        quota["memory"] = _NO_LIMIT["memory"]  # YuniKorn drops a quota of zeros alone, and so limits nothing
    annotations = {"yunikorn.apache.org/namespace.quota": json.dumps(quota)}
    return [_manifest("v1", "Namespace", {"name": namespace, "annotations": annotations})]


def _manifest(api_version: str, kind: str, metadata: Manifest, **fields: object) -> Manifest:
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


FORMATS = {"resourcequota": resource_quota, "kueue": kueue, "yunikorn": yunikorn}


def manifests(format_name: str, namespaces: Iterable[str], name: str, limits: Limits) -> list[Manifest]:
    """An object that the namespaces share, such as Kueue's flavor, stands once."""
    made = (
        manifest for namespace in namespaces for manifest in FORMATS[format_name](namespace, name, limits)
    )
    return list({json.dumps(manifest): manifest for manifest in made}.values())
