"""This module reads the label and the annotations that `nvdp quota` puts on a ResourceQuota.

They are a stored format: the chart's policy and the controller read them from quotas of any release.
"""

from collections import defaultdict

from nvdp.kube.objects import ResourceQuota

CLOSED_LABEL = "nvdp.local/closed"
# Each annotation is a list of words.
ONLY_WITH_ALIAS = "nvdp.local/only-with-alias"  # BASE=ALIAS: the base is admitted only beside such an alias
ASSIGN = "nvdp.local/assign"  # the aliases to give a pod that names none, in order
ANY_MODEL = "nvdp.local/any-model"  # the bases whose count is meant for whichever model


def is_labelled_closed(quota: ResourceQuota) -> bool:
    return quota.metadata.labels.get(CLOSED_LABEL) == "true"


def required_aliases(quota: ResourceQuota) -> dict[str, list[str]]:
    """For each base that a closed quota admits only beside an alias, those aliases."""
    aliases = defaultdict(list)
    for pair in quota.metadata.annotations.get(ONLY_WITH_ALIAS, "").split():
        base, _, alias = pair.partition("=")
        aliases[base].append(alias)
    return aliases


def assigned_aliases(quota: ResourceQuota) -> list[str]:
    return quota.metadata.annotations.get(ASSIGN, "").split() if is_labelled_closed(quota) else []
