"""This module writes the JSON patch that turns a new pod into the one that was decided on.

A patch that does not apply refuses the pod. So each operation is an `add` of a whole field, to an object
that the request itself has, and that applies whether or not the field is there.
"""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

from nvdp.kube.objects import Container, PodSpec

VARIABLE = "NVIDIA_VISIBLE_DEVICES"
_SHOWS_NONE = ("void", "none")

Json = dict[str, Any]


def patch(
    pod: Json,
    before: PodSpec,
    after: PodSpec,
    annotations: Mapping[str, str],
    *,
    gpu_names: Collection[str] | None = None,
    defaulted: Collection[str] = (),
) -> list[Json]:
    """With `gpu_names`, each container is kept to the GPUs that it is given under those.

    `defaulted` are the names that a LimitRange would put back if they were removed.
    """
    fields: dict[str, object] = {}
    for key, olds, news in (
        ("initContainers", before.init_containers, after.init_containers),
        ("containers", before.containers, after.containers),
    ):
        for index, (old, new) in enumerate(zip(olds, news, strict=True)):
            given = pod["spec"][key][index]
            changes = dict(_container_fields(given, old, new, gpu_names, defaulted))
            fields |= {f"/spec/{key}/{index}/{field}": value for field, value in changes.items()}
    if added := after.tolerations[len(before.tolerations) :]:
        written = ({"key": each.key, "operator": each.operator, "effect": each.effect} for each in added)
        fields["/spec/tolerations"] = [*pod["spec"].get("tolerations", ()), *written]
    if annotations:
        fields["/metadata/annotations"] = pod["metadata"].get("annotations", {}) | dict(annotations)
    return [{"op": "add", "path": path, "value": value} for path, value in fields.items()]


def _container_fields(
    given: Json, old: Container, new: Container, gpu_names: Collection[str] | None, defaulted: Collection[str]
) -> Iterator[tuple[str, object]]:
    had, has = old.requests(), new.requests()
    if had != has:
        counts = {name: "0" for name in had if name in defaulted} | {name: str(n) for name, n in has.items()}
        resources = dict(given["resources"])
        for part in ("limits", "requests"):
            resources[part] = {
                name: n for name, n in resources.get(part, {}).items() if name not in had
            } | counts
        yield "resources", resources
    if gpu_names is None or (given.get("securityContext") or {}).get("privileged"):
        return
    variables = given.get("env") or []
    kept = [each for each in variables if each.get("name") != VARIABLE or each.get("value") in _SHOWS_NONE]
    # A CUDA image says "all". For a container with a GPU, the daemon's answer already overrides that.
    if has.keys().isdisjoint(gpu_names) and not any(each.get("name") == VARIABLE for each in kept):
        kept.append({"name": VARIABLE, "value": _SHOWS_NONE[0]})
    if kept != variables:
        yield "env", kept
