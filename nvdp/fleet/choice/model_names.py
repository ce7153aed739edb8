"""This module says whether a pod's selector allows a model, going by the model's name alone.

That is all that is known of a model which no node has now, and of the second model of a node.
"""

import re

from nvdp.config.name_table import SHARED
from nvdp.kube.objects import PodSpec, Requirement

# GPU Feature Discovery's, and those of GKE, EKS, AKS and Karpenter.
_MODEL_LABELS = r"^nvidia[.]com/.*[.](product|family|memory|compute[.](major|minor))$|(accelerator|gpu-name)$"
_HOST_KEYS = ("metadata.name", "kubernetes.io/hostname")


def allows(spec: PodSpec, name: str) -> bool:
    return any(all(_rule_allows(rule, name) for rule in term) for term in _terms(spec))


def names_hosts(spec: PodSpec) -> bool:
    """Whether the pod is held to certain nodes, so that no new one could run it."""
    return all(
        any(rule.key in _HOST_KEYS and rule.operator == "In" for rule in term) for term in _terms(spec)
    )


def _terms(spec: PodSpec) -> list[tuple[Requirement, ...]]:
    """A node must meet every rule of one."""
    selector = tuple(Requirement("In", key, values=(value,)) for key, value in spec.node_selector.items())
    terms = spec.affinity.node_affinity.required.node_selector_terms
    return [selector + term.match_expressions + term.match_fields for term in terms] or [selector]


def _rule_allows(rule: Requirement, name: str) -> bool:
    if rule.operator in ("Exists", "DoesNotExist") or not re.search(_MODEL_LABELS, rule.key):
        return True
    is_named = any(_names_model(value, name) for value in rule.values)
    return rule.operator == ("In" if is_named else "NotIn")


def _names_model(value: str, name: str) -> bool:
    """NVIDIA-GeForce-RTX-3090 names gpu-rtx3090. An RTX-3090-Ti does not, nor does an A100 name gpu-a10."""
    words = name.partition("/")[2].replace(SHARED, "").split("-")
    letters = "".join(word for word in words if word not in ("gpu", "shared"))
    own = "(?i)(^|-)" + "-?".join(map(re.escape, letters))
    return bool(re.search(f"{own}(-|$)", value)) and not re.search(f"{own}-(ti|super|ada)(-|$)", value)
