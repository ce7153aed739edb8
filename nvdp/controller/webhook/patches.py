"""This module writes the JSON patch that turns a new pod into the one that was decided on.

A patch that does not apply refuses the pod. So each operation is an `add` of a whole field, to an object
that the request itself has, and that applies whether or not the field is there.
"""

from collections.abc import Collection, Mapping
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
            if old.requests() != new.requests():
                fields[f"/spec/{key}/{index}/resources"] = _resources(given, old, new, defaulted)
            if gpu_names is not None:
                has_gpu = not new.requests().keys().isdisjoint(gpu_names)
                fields |= _confined(f"/spec/{key}/{index}", given, has_gpu=has_gpu)
    if added := after.tolerations[len(before.tolerations) :]:
        written = ({"key": each.key, "operator": each.operator, "effect": each.effect} for each in added)
        fields["/spec/tolerations"] = [*pod["spec"].get("tolerations", ()), *written]
    if annotations:
        fields["/metadata/annotations"] = pod["metadata"].get("annotations", {}) | dict(annotations)
    return _operations(fields)


def patch_debug_containers(pod: Json, old_pod: Json) -> list[Json]:
    """They can ask for no GPU. Only those that are being added may be changed."""
    earlier = {each["name"] for each in old_pod["spec"].get("ephemeralContainers", ())}
    fields: dict[str, object] = {}
    for index, given in enumerate(pod["spec"].get("ephemeralContainers", ())):
        if given["name"] not in earlier:
            fields |= _confined(f"/spec/ephemeralContainers/{index}", given, has_gpu=False)
    return _operations(fields)


def _operations(fields: Mapping[str, object]) -> list[Json]:
    return [{"op": "add", "path": path, "value": value} for path, value in fields.items()]


def _resources(given: Json, old: Container, new: Container, defaulted: Collection[str]) -> Json:
    had, has = old.requests(), new.requests()
    counts = {name: "0" for name in had if name in defaulted} | {name: str(n) for name, n in has.items()}
    resources = dict(given["resources"])
    for part in ("limits", "requests"):
        resources[part] = {name: n for name, n in resources.get(part, {}).items() if name not in had} | counts
    return resources


def _confined(path: str, given: Json, *, has_gpu: bool) -> dict[str, object]:
    """The container's variables by their path, if they must change for it to see only its own GPUs."""
    if (given.get("securityContext") or {}).get("privileged"):
        return {}
    variables = given.get("env") or []
    kept = [each for each in variables if each.get("name") != VARIABLE or each.get("value") in _SHOWS_NONE]
    # A CUDA image says "all". For a container with a GPU, the daemon's answer already overrides that.
    if not has_gpu and not any(each.get("name") == VARIABLE for each in kept):
        kept.append({"name": VARIABLE, "value": _SHOWS_NONE[0]})
    return {f"{path}/env": kept} if kept != variables else {}
