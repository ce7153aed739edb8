"""This module says which nodes a pod may use, by the scheduler's rules for selectors and taints.

Affinity between pods, topology spread and volumes are left to the scheduler.
"""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

from nvdp.kube.objects import ApiNode, PodSpec, Requirement, SelectorTerm, Taint, Toleration

SCHEDULER_SECONDS = 1.0  # by then the scheduler has seen a change of a Node
_CONDITION_TAINTS = ("node.kubernetes.io/not-ready", "node.kubernetes.io/un")


def selects(spec: PodSpec, node: ApiNode) -> bool:
    """Whether the pod's node selector and required node affinity both allow this node."""
    if not spec.node_selector.items() <= node.metadata.labels.items():
        return False
    terms = spec.affinity.node_affinity.required.node_selector_terms
    return not terms or any(_term_matches(term, node) for term in terms)


class NodeIndex:
    """Narrows down the nodes that a pod can select, so that one which is pinned to a host costs no search."""

    def __init__(self, nodes: Iterable[ApiNode]) -> None:
        self._all: set[str] = set()
        self._by_label: dict[tuple[str, str], set[str]] = defaultdict(set)
        for node in nodes:
            self._all.add(node.name)
            for label in node.metadata.labels.items():
                self._by_label[label].add(node.name)

    def candidates(self, spec: PodSpec) -> set[str]:
        """The names of every node that the pod selects, and perhaps of more."""
        bounds = [self._all, *(self._by_label[label] for label in spec.node_selector.items())]
        if spec.node_name:
            bounds.append(self._all & {spec.node_name})
        if terms := spec.affinity.node_affinity.required.node_selector_terms:
            bounds.append(set().union(*map(self._of_term, terms)))
        return min(bounds, key=len)

    def _of_term(self, term: SelectorTerm) -> set[str]:
        bounds = [self._all & set(field.values) for field in term.match_fields if field.operator == "In"]
        for label in term.match_expressions:
            if label.operator == "In":
                bounds.append(set().union(*(self._by_label[label.key, value] for value in label.values)))
        return min(bounds, key=len, default=self._all)


def describe_selector(spec: PodSpec) -> str:
    parts = [f"{key}={value}" for key, value in spec.node_selector.items()]
    terms = spec.affinity.node_affinity.required.node_selector_terms
    alternatives = [", ".join(map(str, term.match_expressions + term.match_fields)) for term in terms]
    if alternatives:
        parts.append(" or ".join(alternatives))
    return "; ".join(parts)


def untolerated_taints(spec: PodSpec, node: ApiNode) -> list[Taint]:
    """The taints that keep the pod off, apart from those that only mirror a cordoned or unready node."""
    return [
        taint
        for taint in node.spec.taints
        if taint.effect != "PreferNoSchedule"
        and not taint.key.startswith(_CONDITION_TAINTS)
        and not any(_tolerates(toleration, taint) for toleration in spec.tolerations)
    ]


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
    numbers = [int(text) for text in (value or "", *requirement.values) if re.fullmatch(r"-?[0-9]+", text)]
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
