"""This module says which pods a quota with scopes counts, as the API server does."""

from nvdp.kube import scheduling
from nvdp.kube.objects import PodSpec, Requirement, ResourceQuota

Scopes = tuple[tuple[str, str], ...]  # those that a pod is in, and the name of its priority class


def scopes_of(spec: PodSpec) -> Scopes:
    sizes = [spec.resources.size(), *(container.resources.size() for container in spec.all_containers)]
    is_best_effort = not any("cpu" in size or "memory" in size for size in sizes)
    scopes = {
        "NotTerminating" if spec.active_deadline_seconds is None else "Terminating": "",
        "BestEffort" if is_best_effort else "NotBestEffort": "",
    }
    if spec.priority_class_name:
        scopes["PriorityClass"] = spec.priority_class_name
    if spec.affinity.pod_affinity.crosses_namespaces or spec.affinity.pod_anti_affinity.crosses_namespaces:
        scopes["CrossNamespacePodAffinity"] = ""
    return tuple(scopes.items())


def counts(quota: ResourceQuota, scopes: Scopes) -> bool:
    rules = [Requirement("Exists", scope_name=scope) for scope in quota.spec.scopes]
    rules += quota.spec.scope_selector.match_expressions
    return all(
        rule.scope_name != "VolumeAttributesClass" and scheduling.matches(rule, dict(scopes))
        for rule in rules
    )


def binds(quota: ResourceQuota, spec: PodSpec) -> bool:
    return not quota.scope or counts(quota, scopes_of(spec))
