"""This module writes a namespace's GPU limits as manifests for Kubernetes, Kueue or YuniKorn.

Each of the three treats a name that is left out in its own way, so every name is written, most with 0.
"""

import json
import shlex
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from nvdp.fleet.census.quota_marks import ANY_MODEL, ASSIGN, CLOSED_LABEL, ONLY_WITH_ALIAS
from nvdp.fleet.quota.limits import Limits
from nvdp.kube.objects import Namespace, Quantity, ResourceQuota
from nvdp.support.errors import InputError
from nvdp.support.reasons import Reason, ReasonType

Manifest = dict[str, Any]
_YUNIKORN_QUOTA = "yunikorn.apache.org/namespace.quota"
_LAST_APPLIED = "kubectl.kubernetes.io/last-applied-configuration"
_NO_LIMIT = {"cpu": "1M", "memory": "1Ei", "ephemeral-storage": "1Ei"}
_KUEUE_API = "kueue.x-k8s.io/v1beta2"
_KUEUE_MOST_RESOURCES = 64

NAMESPACE_UNREAD = ReasonType(
    "NamespaceUnread",
    "cannot read the namespace {namespace} ({problem}), so `kubectl apply` of this manifest would remove the "
    "labels and annotations that were applied to it before. This is safe: {command}",
    "`kubectl apply` removes what an earlier apply of the same object set, such as a Pod Security level. Run "
    "the command that the warning gives, or add the annotation to the namespace's own manifest.",
)


class Target(NamedTuple):
    """A namespace."""

    name: str
    live: Namespace | None = None  # YuniKorn's manifest needs it


def resource_quota(target: Target, name: str, limits: Limits) -> list[Manifest]:
    metadata: Manifest = {"name": name, "namespace": target.name, "labels": {CLOSED_LABEL: "true"}}
    words = {
        ONLY_WITH_ALIAS: [
            f"{base}={alias}" for alias, base in limits.aliases.items() if base in limits.implied
        ],
        ASSIGN: limits.assigned,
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


def write(format_name: str, targets: Iterable[Target], name: str, limits: Limits) -> list[Manifest]:
    """An object that the namespaces share, such as Kueue's flavor, stands once."""
    made = (manifest for target in targets for manifest in FORMATS[format_name](target, name, limits))
    return list({json.dumps(manifest): manifest for manifest in made}.values())
