"""This module finds what a container's own settings do to its GPUs."""

from collections.abc import Iterator

from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.explain.findings import Finding, finding
from nvdp.kube.objects import PodSpec
from nvdp.support.reasons import ReasonType

ALIAS_WITHOUT_BASE = ReasonType(
    "AliasWithoutBase",
    "the container {container} asks for {count} of the alias {alias} and {base_count} of its base; "
    "write {base}: {count} in its limits",
    "Only the base delivers a GPU, so a container asks for both in equal numbers. The chart's "
    "`admission.aliases.enabled` adds the base to new pods.",
)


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
