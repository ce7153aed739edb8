"""This module finds what a container's own settings do to its GPUs."""

import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.explain import subjects
from nvdp.fleet.explain.findings import Finding, finding
from nvdp.kube import annotation
from nvdp.kube.objects import ApiNode, Pod, PodSpec
from nvdp.support.errors import quoted
from nvdp.support.reasons import ReasonType

ALIAS_WITHOUT_BASE = ReasonType(
    "AliasWithoutBase",
    "the container {container} asks for {count} of the alias {alias} and {base_count} of its base; "
    "write {base}: {count} in its limits",
    "Only the base delivers a GPU, so a container asks for both in equal numbers. nvdp's controller "
    "adds the base to a new pod that leaves it out, unless it is down or the chart has that off.",
)
OWN_DEVICE_VARIABLE = ReasonType(
    "OwnDeviceVariable",
    "the container {container} sets NVIDIA_VISIBLE_DEVICES itself, to {value}, so it may {outcome}",
    "Take the variable out of the container's `env`. It outranks the plugin's, which lists the GPUs that the "
    "container was given.",
)
OWN_SHARED_MEMORY = ReasonType(
    "OwnSharedMemory",
    "the container {container} mounts its own /dev/shm, and {name} is shared through MPS",
    "Take that volume mount out. An MPS client reaches its server through the /dev/shm that nvdp mounts.",
)
GPU_FROM_LIMIT_RANGE = ReasonType(
    "GpuFromLimitRange",
    "a LimitRange of its namespace gives {name} to {containers}, which did not ask for it",
    "Each container that leaves that name out gets the default, sidecars too. Give it 0 in the limits of a "
    "container that needs none. `kubectl describe limitrange` shows the default.",
)
_DEVICES_VARIABLE = "NVIDIA_VISIBLE_DEVICES"
_NO_DEVICES = ("", "void", "none")
# LimitRanger's record of what it set, as in "nvidia.com/gpu limit for init container fetch".
_LIMIT_RANGER = "kubernetes.io/limit-ranger"
_DEFAULTED = re.compile(r"([^ ,]+)(?=(?:, [^ ,]+)* limit for (?:init )?container ([-a-z0-9]+))")


def unpaired_aliases(spec: PodSpec, names: ResourceNames) -> Iterator[Finding]:
    for container in spec.all_containers:
        requests = container.requests()
        for alias, count in requests.items():
            if (base := names.base_of(alias)) and requests[base] != count:
                yield finding(
                    ALIAS_WITHOUT_BASE,
                    container=container.name,
                    alias=alias,
                    count=count,
                    base=base,
                    base_count=requests[base],
                )


def overrides(spec: PodSpec, nodes: Iterable[ApiNode], names: ResourceNames) -> Iterator[Finding]:
    """The settings that outrank what the plugin gives a container on one of these nodes."""
    statuses = filter(None, (annotation.read(node).current for node in nodes))
    through_mps: dict[str, set[bool]] = defaultdict(set)
    for kind in (kind for status in statuses for kind in status.devices):
        through_mps[kind.resource].add(kind.mps)
    for container in spec.all_containers:
        if not isinstance(container, subjects.Container):
            continue
        asked = list(filter(names.is_gpu, container.requests()))
        for variable in [each for each in container.env if each.name == _DEVICES_VARIABLE][-1:]:
            sees_none = variable.value in _NO_DEVICES and not variable.value_from
            if asked or not sees_none:
                yield finding(
                    OWN_DEVICE_VARIABLE,
                    container=container.name,
                    value="another object's value" if variable.value_from else quoted(variable.value),
                    outcome="see no GPU" if sees_none else "be on GPUs that it was not given",
                )
        if any(mount.mount_path.rstrip("/") == "/dev/shm" for mount in container.volume_mounts):
            for name in (name for name in asked if through_mps[name] == {True}):
                yield finding(OWN_SHARED_MEMORY, container=container.name, name=name)


def to_be_defaulted(template: PodSpec, completed: PodSpec, names: ResourceNames) -> Iterator[Finding]:
    pairs = zip(template.all_containers, completed.all_containers, strict=True)
    added = ((name, old.name) for old, new in pairs for name in new.requests() - old.requests())
    return _by_name(added, names)


def defaulted(pod: Pod, names: ResourceNames) -> Iterator[Finding]:
    added = _DEFAULTED.findall(pod.metadata.annotations.get(_LIMIT_RANGER, ""))
    return _by_name((pair for pair in added if pair[0] in pod.spec.requests()), names)


def _by_name(added: Iterable[tuple[str, str]], names: ResourceNames) -> Iterator[Finding]:
    containers = defaultdict(list)
    for name, container in added:
        containers[name].append(container)
    for name in filter(names.is_gpu, containers):
        yield finding(GPU_FROM_LIMIT_RANGE, name=name, containers=containers[name])
