"""One set of limits for a namespace, as manifests for Kubernetes, Kueue or YuniKorn."""

import json
import re
from collections.abc import Collection, Iterable
from typing import Any

from nvdp.config import names
from nvdp.model import DEFAULT_DOMAIN
from nvdp.support.errors import InputError, closest, quoted

Manifest = dict[str, Any]
_NO_LIMIT = {"cpu": "1M", "memory": "1Ei", "ephemeral-storage": "1Ei"}
_KUEUE_MOST_RESOURCES = 64


def parse(requests: Iterable[str]) -> dict[str, int]:
    wanted: dict[str, int] = {}
    problems = []
    for request in requests:
        found = re.fullmatch(r"([^=]+)=([0-9]{1,9})", request)
        name = names.with_domain(found[1].removeprefix("requests.")) if found else ""
        if not found:
            problems.append(f"{quoted(request)} is not NAME=COUNT; write it like a100=1")
        elif problem := names.name_problem(name):
            problems.append(f"{quoted(found[1])} is not a resource name: {problem}")
        elif name in wanted:
            problems.append(f"{name} is given twice; keep one")
        else:
            wanted[name] = int(found[2])
    if problems:
        raise InputError(*problems)
    return wanted


def limits(wanted: dict[str, int], offered: Collection[str], *, force: bool) -> dict[str, int]:
    """Every other name gets 0, because a name that a quota leaves out is unlimited."""
    if unknown := [name for name in wanted if name not in offered and not force]:
        fix = "--force writes it anyway"
        raise InputError(*(f"nothing offers {name}; {_suggestion(name, offered)} {fix}" for name in unknown))
    if not wanted and not offered:
        raise InputError("no GPU name is offered, so there is nothing to limit; name one, with --force")
    return dict(sorted((dict.fromkeys(offered, 0) | wanted).items()))


def _suggestion(name: str, offered: Collection[str]) -> str:
    short = [each.removeprefix(DEFAULT_DOMAIN) for each in sorted(offered)]
    part = name.partition("/")[2]
    guess = next((each for each in short if part.lower() in each.lower()), None) or closest(part, short)
    return f"did you mean {guess}?" if guess else f"the names are: {', '.join(short) or 'none'}."


def resource_quota(namespace: str, name: str, counts: dict[str, int]) -> list[Manifest]:
    hard = {f"requests.{resource}": str(count) for resource, count in counts.items()}
    return [_object("v1", "ResourceQuota", {"name": name, "namespace": namespace}, spec={"hard": hard})]


def kueue(namespace: str, name: str, counts: dict[str, int]) -> list[Manifest]:
    # Kueue never admits a job that asks for a resource which its queue does not cover.
    covered: dict[str, object] = {**_NO_LIMIT, **counts}
    if len(covered) > _KUEUE_MOST_RESOURCES:
        raise InputError(f"Kueue takes at most {_KUEUE_MOST_RESOURCES} resources in a group; use fewer names")
    api, queue = "kueue.x-k8s.io/v1beta2", f"{namespace}-{name}"
    flavor = {"name": "nvdp", "resources": [{"name": r, "nominalQuota": n} for r, n in covered.items()]}
    spec = {
        "namespaceSelector": {"matchLabels": {"kubernetes.io/metadata.name": namespace}},
        "resourceGroups": [{"coveredResources": list(covered), "flavors": [flavor]}],
    }
    return [
        _object(api, "ResourceFlavor", {"name": "nvdp"}),
        _object(api, "ClusterQueue", {"name": queue}, spec=spec),
        _object(api, "LocalQueue", {"name": name, "namespace": namespace}, spec={"clusterQueue": queue}),
    ]


def yunikorn(namespace: str, _: str, counts: dict[str, int]) -> list[Manifest]:
    quota = {resource: str(count) for resource, count in counts.items()}
    if not any(counts.values()):
        quota["memory"] = _NO_LIMIT["memory"]  # YuniKorn drops a quota of zeros alone, and so limits nothing
    annotations = {"yunikorn.apache.org/namespace.quota": json.dumps(quota)}
    return [_object("v1", "Namespace", {"name": namespace, "annotations": annotations})]


def _object(api: str, kind: str, metadata: Manifest, **rest: object) -> Manifest:
    return {"apiVersion": api, "kind": kind, "metadata": metadata, **rest}


FORMATS = {"resourcequota": resource_quota, "kueue": kueue, "yunikorn": yunikorn}
