"""This module finds the nodes that a pod selects or tolerates, without trying each node.

Nodes are grouped by whichever of their properties a pod asks about, so a rule is judged once for each value
that the property has. A fleet has few such values, and the rest is arithmetic on sets of names.
"""

from collections.abc import Callable, Collection, Hashable, Iterable
from dataclasses import dataclass
from typing import Any, TypeVar

from nvdp.kube import scheduling
from nvdp.kube.objects import ApiNode, NodeSelector, PodSpec, Requirement, SelectorTerm, Taint

_MOST_GROUPINGS = 128  # a pod may name any label
_CORDON = Taint("node.kubernetes.io/unschedulable", "NoSchedule")
_NOT_READY = Taint("node.kubernetes.io/not-ready", "NoSchedule")

Value = TypeVar("Value", bound=Hashable)


@dataclass(frozen=True)
class _Label:
    key: str

    def __call__(self, node: ApiNode) -> str | None:
        return node.metadata.labels.get(self.key)


def _name(node: ApiNode) -> str:
    return node.name


def taints_of(node: ApiNode) -> tuple[Taint, ...]:
    """With those that its state is about to bring."""
    return node.spec.taints + (_CORDON,) * node.spec.unschedulable + (_NOT_READY,) * node.is_down


class NodeIndex:
    """The sets that it gives may be its own, and must not be changed."""

    def __init__(self, nodes: Iterable[ApiNode] = ()) -> None:
        self.nodes = {node.name: node for node in nodes}
        self._names = set(self.nodes)
        self._groupings: dict[Callable[[ApiNode], Any], dict[Any, set[str]]] = {}

    def put(self, node: ApiNode) -> None:
        self.remove(node.name)
        self.nodes[node.name] = node
        self._names.add(node.name)
        for value_of, groups in self._groupings.items():
            groups.setdefault(value_of(node), set()).add(node.name)

    def remove(self, name: str) -> None:
        if node := self.nodes.pop(name, None):
            self._names.remove(name)
            for value_of, groups in self._groupings.items():
                value = value_of(node)
                groups[value].remove(name)
                if not groups[value]:
                    del groups[value]

    def grouped(self, value_of: Callable[[ApiNode], Value]) -> dict[Value, set[str]]:
        """The nodes by a property. The grouping is kept for any function that is equal to this one."""
        if value_of not in self._groupings:
            if len(self._groupings) >= _MOST_GROUPINGS:
                del self._groupings[next(iter(self._groupings))]
            groups = self._groupings[value_of] = {}
            for name, node in self.nodes.items():
                groups.setdefault(value_of(node), set()).add(name)
        return self._groupings[value_of]

    def candidates(self, spec: PodSpec) -> set[str]:
        """The nodes that the pod's nodeName, node selector and required affinity allow."""
        bounds = [self.grouped(_Label(key)).get(value, set()) for key, value in spec.node_selector.items()]
        if spec.node_name:
            bounds.append(self._names & {spec.node_name})
        return self._common([*bounds, self.selected_by(spec.affinity.node_affinity.required)])

    def selected_by(self, selector: NodeSelector) -> set[str]:
        terms = selector.node_selector_terms
        return _union([self.matching(term) for term in terms]) if terms else self._names

    def matching(self, term: SelectorTerm) -> set[str]:
        bounds = [self._meeting(rule, _Label(rule.key)) for rule in term.match_expressions]
        bounds += [self._meeting(rule, _name) for rule in term.match_fields]
        return self._common(bounds) if bounds else set()  # an empty term matches no node

    def _meeting(self, rule: Requirement, value_of: Callable[[ApiNode], str | None]) -> set[str]:
        groups = self.grouped(value_of)
        if rule.operator in ("In", "NotIn"):
            listed = _union([groups[value] for value in rule.values if value in groups])
            return listed if rule.operator == "In" else self._names - listed
        if rule.operator in ("Exists", "DoesNotExist"):
            without = groups.get(None, set())
            return self._names - without if rule.operator == "Exists" else without
        return _union(
            [names for value, names in groups.items() if scheduling.matches(rule, {rule.key: value or ""})]
        )

    def _common(self, bounds: Iterable[set[str]]) -> set[str]:
        smallest, *others = sorted((each for each in bounds if each is not self._names), key=len) or [
            self._names
        ]
        return smallest.intersection(*others) if others else smallest


def _union(sets: Collection[set[str]]) -> set[str]:
    return next(iter(sets)) if len(sets) == 1 else set().union(*sets)
