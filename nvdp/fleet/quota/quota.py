"""This module writes a namespace's GPU limits as manifests for Kubernetes, Kueue or YuniKorn.

Each of the three treats a name that is left out in its own way, so every name is written, most with 0.
"""

import json
import re
import shlex
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from nvdp.config import names
from nvdp.fleet.census.resource_names import ResourceNames, nearest
from nvdp.kube.objects import Namespace, Quantity, ResourceQuota
from nvdp.model import DEFAULT_DOMAIN
from nvdp.support.errors import InputError, quoted
from nvdp.support.reasons import Reason, ReasonType

Manifest = dict[str, Any]
CLOSED_LABEL = "nvdp.local/closed"
# The annotations of a ResourceQuota. Each is a list of words.
ONLY_WITH_ALIAS = "nvdp.local/only-with-alias"  # BASE=ALIAS: the base is admitted only beside such an alias
ASSIGN = "nvdp.local/assign"  # the aliases to give a pod that names none, in order
NODE_LABELS = "nvdp.local/node-labels"  # ALIAS=KEY=VALUE: a node with that alias has this label
ANY_MODEL = "nvdp.local/any-model"  # the bases whose count is meant for whichever model
_YUNIKORN_QUOTA = "yunikorn.apache.org/namespace.quota"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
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
ALIAS_PASSES_LIMIT = ReasonType(
    "AliasPassesLimit",
    "through {other}={other_count} a namespace can hold more than {alias}={count}, since they share GPUs",
    "A pod is charged only to the aliases that it names. Give counts to aliases that share no GPU.",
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
NAMESPACE_UNREAD = ReasonType(
    "NamespaceUnread",
    "cannot read the namespace {namespace} ({problem}), so `kubectl apply` of this manifest would remove the "
    "labels and annotations that were applied to it before. This is safe: {command}",
    "`kubectl apply` removes what an earlier apply of the same object set, such as a Pod Security level. Run "
    "the command that the warning gives, or add the annotation to the namespace's own manifest.",
)


class Limits(NamedTuple):
    counts: dict[str, int]
    aliases: dict[str, str]  # the base of each alias that has a count above 0
    implied: frozenset[str]  # the bases that are admitted only beside an alias
    assigned: tuple[str, ...] = ()  # the aliases that a pod is given, in order
    any_model: frozenset[str] = frozenset()  # the bases that have a count, while none of their aliases has


class Target(NamedTuple):
    """A namespace, and what the cluster says that its manifest needs."""

    name: str
    live: Namespace | None = None
    node_labels: tuple[str, ...] = ()  # the words of NODE_LABELS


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


def resource_quota(target: Target, name: str, limits: Limits) -> list[Manifest]:
    metadata: Manifest = {"name": name, "namespace": target.name, "labels": {CLOSED_LABEL: "true"}}
    words = {
        ONLY_WITH_ALIAS: [
            f"{base}={alias}" for alias, base in limits.aliases.items() if base in limits.implied
        ],
        ASSIGN: limits.assigned,
        NODE_LABELS: target.node_labels,
        ANY_MODEL: sorted(limits.any_model),
    }
    if annotations := {key: " ".join(listed) for key, listed in words.items() if listed}:
        metadata["annotations"] = annotations
    hard = {f"requests.{resource}": str(count) for resource, count in limits.counts.items()}
    return [_manifest("v1", "ResourceQuota", metadata, spec={"hard": hard})]


def as_applied(target: Target, name: str, limits: Limits) -> ResourceQuota:
    (manifest,) = resource_quota(target, name, limits)
    return msgspec.convert(manifest, ResourceQuota, dec_hook=lambda _, count: Quantity(count))


def kueue(target: Target, name: str, limits: Limits) -> list[Manifest]:
    namespace = target.name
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


def yunikorn(target: Target, _name: str, limits: Limits) -> list[Manifest]:
    metadata: Manifest = {"name": target.name, **(_applied_before(target.live) if target.live else {})}
    annotations = metadata.get("annotations", {}) | {_YUNIKORN_QUOTA: _yunikorn_quota(limits)}
    return [_manifest("v1", "Namespace", metadata | {"annotations": annotations})]


def unread_namespace(namespace: str, problem: str, limits: Limits) -> Reason:
    annotation = f"{_YUNIKORN_QUOTA}={_yunikorn_quota(limits)}"
    command = shlex.join(["kubectl", "annotate", "--overwrite", "namespace", namespace, annotation])
    return NAMESPACE_UNREAD(namespace=namespace, problem=problem, command=command)


def _yunikorn_quota(limits: Limits) -> str:
    quota = {resource: str(count) for resource, count in limits.counts.items()}
    if not any(limits.counts.values()):
        quota["memory"] = _NO_LIMIT["memory"]  # YuniKorn drops a quota of zeros alone, and so limits nothing
    return json.dumps(quota)


class _Applied(msgspec.Struct):
    metadata: dict[str, Any] = {}


def _applied_before(namespace: Namespace) -> Manifest:
    """What `kubectl apply`, on the client or the server, would remove if the next manifest left it out."""
    live = namespace.metadata
    last: Manifest = {}
    with suppress(ValueError):  # kubectl cannot apply over a record that it cannot read
        last = msgspec.json.decode(live.annotations.get(_LAST_APPLIED, "{}"), type=_Applied).metadata
    on_server = [
        entry.fields_v1.get("f:metadata", {})
        for entry in live.managed_fields
        if (entry.manager, entry.operation) == ("kubectl", "Apply")
    ]
    kept = {part: last.get(part) for part in ("finalizers", "ownerReferences")}
    for part, values in (("labels", live.labels), ("annotations", live.annotations)):
        keys = {key.removeprefix("f:") for fields in on_server for key in fields.get(f"f:{part}", ())}
        keys.update(last.get(part) or ())
        kept[part] = {key: value for key, value in values.items() if key in keys and key != _LAST_APPLIED}
    return {part: value for part, value in kept.items() if value}


def _manifest(api_version: str, kind: str, metadata: Manifest, **fields: object) -> Manifest:
    return {"apiVersion": api_version, "kind": kind, "metadata": metadata, **fields}


FORMATS = {"resourcequota": resource_quota, "kueue": kueue, "yunikorn": yunikorn}


def manifests(format_name: str, targets: Iterable[Target], name: str, limits: Limits) -> list[Manifest]:
    """An object that the namespaces share, such as Kueue's flavor, stands once."""
    made = (manifest for target in targets for manifest in FORMATS[format_name](target, name, limits))
    return list({json.dumps(manifest): manifest for manifest in made}.values())
