"""This module says which models a pod's selector and required affinity allow, as the chart's policies do.

A policy cannot read Nodes. So it goes by a model's name, and by the node labels that `nvdp quota --assign`
records on the quota. `_models.tpl` has the same rules in CEL.
"""

import re
from collections.abc import Collection, Iterable, Mapping
from typing import NamedTuple

from nvdp.config.name_table import SHARED
from nvdp.kube import scheduling
from nvdp.kube.objects import ApiNode, PodSpec, Requirement

# GPU Feature Discovery's, and those of GKE, EKS, AKS and Karpenter.
_MODEL_LABELS = r"^nvidia[.]com/.*[.](product|family|memory|compute[.](major|minor))$|(accelerator|gpu-name)$"
_PLACE_LABELS = r"(instance-type|pool|nodegroup|hostname)$"
_ABSENT = "-"  # no label can have this value
_OTHER_NODES = "other"
_MOST_VALUES = 32  # of one key, since the policy reads them for every pod


class AliasLabel(NamedTuple):
    name: str  # an alias that the node offers
    key: str
    value: str


def record(
    aliases: Mapping[str, str], nodes: Iterable[ApiNode], workloads: Iterable[PodSpec]
) -> tuple[str, ...]:
    """The labels of the GPU nodes that tell these aliases apart, as words for the quota's annotation.

    `aliases` has the base of each.
    """
    nodes = list(nodes)
    keys = {rule.key for spec in workloads for term in _terms(spec) for rule in term}
    present = {key for node in nodes for key in node.metadata.labels}
    keys.update(key for key in present if re.search(f"{_MODEL_LABELS}|{_PLACE_LABELS}", key))
    words: list[str] = []
    for key in keys & present:
        is_models = bool(re.search(_MODEL_LABELS, key))
        labels = {
            AliasLabel(name, key, node.metadata.labels.get(key, _ABSENT))
            for node in nodes
            for name in _described(node, aliases, by_model_label=is_models)
        }
        if len(labels) <= _MOST_VALUES and (is_models or len({label.value for label in labels}) > 1):
            words += map("=".join, labels)
    return tuple(sorted(words))


def _described(node: ApiNode, aliases: Mapping[str, str], *, by_model_label: bool) -> list[str]:
    """The aliases that a label of this node is true of. On a node with two models, a model's is of one."""
    capacity = node.status.capacity
    offered = [alias for alias in aliases if capacity.get(alias)]
    if by_model_label:
        return [alias for alias in offered if capacity[alias] >= capacity.get(aliases[alias], 0)]
    return offered or [_OTHER_NODES]


def recorded(annotation: str) -> list[AliasLabel]:
    return [AliasLabel(*word.split("=")) for word in annotation.split() if word.count("=") == 2]


def allows(spec: PodSpec, name: str, labels: Collection[AliasLabel] = ()) -> bool:
    return any(all(_rule_allows(rule, name, labels) for rule in term) for term in _terms(spec))


def _terms(spec: PodSpec) -> list[tuple[Requirement, ...]]:
    """A node must meet every rule of one."""
    selector = tuple(Requirement("In", key, values=(value,)) for key, value in spec.node_selector.items())
    terms = spec.affinity.node_affinity.required.node_selector_terms
    return [selector + term.match_expressions for term in terms] or [selector]


def _rule_allows(rule: Requirement, name: str, labels: Collection[AliasLabel]) -> bool:
    known = [label for label in labels if label.key == rule.key]
    fitting = {
        label.name
        for label in known
        if scheduling.matches(rule, {} if label.value == _ABSENT else {label.key: label.value})
    }
    is_known = any(label.name == name for label in known)
    if name in fitting:
        return True
    if not re.search(_MODEL_LABELS, rule.key):
        return not (fitting and is_known)
    if rule.operator in ("Exists", "DoesNotExist"):
        return True
    if any(_names_model(value, name) for value in rule.values):
        return rule.operator == "In"
    return rule.operator == "NotIn" and not is_known


def _names_model(value: str, name: str) -> bool:
    """NVIDIA-GeForce-RTX-3090 names gpu-rtx3090. An RTX-3090-Ti does not, nor does an A100 name gpu-a10."""
    words = name.partition("/")[2].replace(SHARED, "").split("-")
    letters = "".join(word for word in words if word not in ("gpu", "shared"))
    own = "(?i)(^|-)" + "-?".join(map(re.escape, letters))
    return bool(re.search(f"{own}(-|$)", value)) and not re.search(f"{own}-(ti|super|ada)(-|$)", value)
