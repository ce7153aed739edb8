"""This module says which workload a pod belongs to, and what that workload's next pod will be like."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from nvdp.kube.objects import CONTROLLER_GROUPS, Controller, Object, Owner, Pod

_MIDDLE_OWNERS = {"Deployment": ("ReplicaSet", "-[a-z0-9]+"), "CronJob": ("Job", "-[0-9]+")}


def kind_of(owner: Owner) -> str:
    """With its API group where the kind alone would pass for a built-in one, as in Job.batch.volcano.sh."""
    is_lookalike = owner.kind in ("Pod", *CONTROLLER_GROUPS) and not owner.is_builtin(owner.kind)
    return f"{owner.kind}.{owner.group}" if is_lookalike else owner.kind


def is_live(pod: Pod) -> bool:
    return not (pod.has_ended or pod.metadata.deletion_timestamp)


def updater_of(pod: Pod) -> tuple[str, str] | None:
    """The kind and name of the controller whose rolling update may have made this pod."""
    owner, revision = pod.metadata.controller, pod.metadata.labels.get("pod-template-hash")
    if owner and owner.is_builtin("ReplicaSet") and revision:
        return "Deployment", owner.name.removesuffix(f"-{revision}")
    return (owner.kind, owner.name) if owner and owner.is_builtin("DaemonSet") else None


def pods_of(kind: str, controller: Controller, pods: Iterable[Pod]) -> list[Pod]:
    """The newest first. A Deployment's ReplicaSets and a CronJob's Jobs have its name and a suffix."""
    owner_kind, suffix = _MIDDLE_OWNERS.get(kind, (kind, ""))
    name = re.escape(controller.metadata.name) + suffix
    own = (
        pod
        for pod in pods
        if (owner := pod.metadata.controller)
        and owner.is_builtin(owner_kind)
        and re.fullmatch(name, owner.name)
    )
    return sorted(own, key=lambda pod: (pod.metadata.creation_timestamp, not pod.has_ended), reverse=True)


def next_pod(kind: str, controller: Controller) -> Pod:
    """As the controller sends it to the API server."""
    own = controller.metadata
    owner = Owner(_MIDDLE_OWNERS.get(kind, (kind,))[0], own.name, controller=True, uid=own.uid)
    metadata = replace(controller.pod_metadata, namespace=own.namespace, owner_references=(owner,))
    return Pod(metadata, controller.pod_spec)


def successor(pod: Pod) -> Pod:
    """The template of a kind that is not built in is not read, but its next pod will be like this one."""
    return Pod(pod.metadata, replace(pod.spec, node_name=None))


class Workload(NamedTuple):
    title: str
    pod: Pod  # its next
    wanted: int
    others: Counter[str]  # what the namespace's other pods ask for


def of_namespace(controllers: Mapping[str, Iterable[Controller]], pods: Iterable[Pod]) -> list[Workload]:
    """`controllers` are by kind. A ReplicaSet counts as its Deployment."""
    known = {(kind, each.metadata.name): each for kind, listed in controllers.items() for each in listed}

    def topmost(kind: str, item: Object) -> tuple[str, str]:
        key = kind, item.metadata.name
        for _ in range(2):  # a pod, its ReplicaSet or Job, and their Deployment or CronJob
            owner = item.metadata.controller
            if owner and (kind_of(owner) in CONTROLLER_GROUPS or key[0] == "Pod"):
                key = kind_of(owner), owner.name
                item = known.get(key, Object())
        return key

    templates = {
        key: (next_pod(key[0], controller), controller.wanted)
        for key, controller in known.items()
        if not controller.has_ended and topmost(key[0], controller) == key
    }
    total: Counter[str] = Counter()
    running: dict[tuple[str, str], list[Pod]] = defaultdict(list)
    for pod in pods:
        if not pod.has_ended:
            total += pod.spec.requests()
            running[topmost("Pod", pod)].append(pod)
    for key, own in running.items():
        if key[0] == "DaemonSet" and key in templates:
            templates[key] = templates[key][0], len(own)
        elif key[0] not in ("Pod", *CONTROLLER_GROUPS):
            templates[key] = successor(own[0]), 1
    found = []
    for (kind, name), (template, wanted) in sorted(templates.items()):
        replaced = running[kind, name][: None if kind in CONTROLLER_GROUPS else 1]
        others = total - sum((pod.spec.requests() for pod in replaced), Counter())
        found.append(Workload(f"{kind} {name}", template, wanted, others))
    return found
