"""This module says which nodes a pod may use, by the scheduler's rules for selectors and taints.

Affinity between pods and topology spread are left to the scheduler.
"""

import re
from collections.abc import Mapping

from nvdp.kube.objects import ApiNode, PodSpec, Requirement, SelectorTerm, Taint, Toleration

SCHEDULER_SECONDS = 1.0  # by then the scheduler has seen a change of a Node
# These mirror a node's state, or an autoscaler's or a network plugin's work on it, and go by themselves.
_PASSING_TAINTS = re.compile(
    r"node\.(cloudprovider\.)?kubernetes\.io/.*|ToBeDeletedByClusterAutoscaler|karpenter\.sh/.*"
    r"|.*\.cluster-autoscaler\.kubernetes\.io/.*|.*/agent-not-ready"
)


def selects(spec: PodSpec, node: ApiNode) -> bool:
    """Whether the pod's node selector and required node affinity both allow this node."""
    if not spec.node_selector.items() <= node.metadata.labels.items():
        return False
    terms = spec.affinity.node_affinity.required.node_selector_terms
    return not terms or any(_term_matches(term, node) for term in terms)


def describe_selector(spec: PodSpec) -> str:
    parts = [f"{key}={value}" for key, value in spec.node_selector.items()]
    terms = spec.affinity.node_affinity.required.node_selector_terms
    alternatives = [", ".join(map(str, term.match_expressions + term.match_fields)) for term in terms]
    if alternatives:
        parts.append(" or ".join(alternatives))
    return "; ".join(parts)


def untolerated_taints(spec: PodSpec, node: ApiNode) -> list[Taint]:
    """The taints that keep the pod off for good."""
    return [taint for taint in node.spec.taints if keeps_off(taint, spec) and not is_passing(taint)]


def keeps_off(taint: Taint, spec: PodSpec) -> bool:
    return taint.effect != "PreferNoSchedule" and not any(
        _tolerates(each, taint) for each in spec.tolerations
    )


def is_passing(taint: Taint) -> bool:
    return bool(_PASSING_TAINTS.fullmatch(taint.key))


def matches(requirement: Requirement, values: Mapping[str, str]) -> bool:
    value = values.get(requirement.key or requirement.scope_name)
    match requirement.operator:
        case "In":
            return value in requirement.values
        case "NotIn":
            return value not in requirement.values
        case "Exists":
            return value is not None
        case "DoesNotExist":
            return value is None
    numbers = [int(text) for text in (value or "", *requirement.values) if re.fullmatch(r"[-+]?[0-9]+", text)]
    if len(numbers) != 2:
        return False
    actual, bound = numbers
    return actual > bound if requirement.operator == "Gt" else actual < bound


def _term_matches(term: SelectorTerm, node: ApiNode) -> bool:
    results = [matches(requirement, node.metadata.labels) for requirement in term.match_expressions]
    results += [matches(requirement, {"metadata.name": node.name}) for requirement in term.match_fields]
    return bool(results) and all(results)  # an empty term matches no node


def _tolerates(toleration: Toleration, taint: Taint) -> bool:
    if toleration.effect not in ("", taint.effect) or toleration.key not in ("", taint.key):
        return False
    return toleration.operator == "Exists" or toleration.value == taint.value
