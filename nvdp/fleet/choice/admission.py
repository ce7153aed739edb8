"""This module foresees what the chart's policies and a namespace's quotas make of a new pod.

A pod that is refused never exists, and a template shows none of the names that admission adds. So the
commands work both out here. tests/e2e/test_admission.py holds the answers to the real API server's.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from nvdp.config.name_table import STOCK_NAME
from nvdp.fleet.census import node_gpus, quota_marks
from nvdp.fleet.census.quota_marks import assigned_aliases
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.choice import model_choice
from nvdp.fleet.quota import audit
from nvdp.fleet.quota.manifests import NODE_LABELS
from nvdp.kube.objects import Container, Object, PodSpec, Quantity, ResourceQuota, Resources
from nvdp.model import DEFAULT_DOMAIN
from nvdp.support.reasons import Reason, ReasonType

QUOTA_EXCEEDED = ReasonType(
    "QuotaExceeded",
    "the quota {quota} refuses {subject}: it needs {count} of {name}, and {used} of {limit} are used",
    "End another pod of the namespace, or have the quota raised with `nvdp quota`.",
)
QUOTA_CLOSED = ReasonType(
    "QuotaClosed",
    "the quota {quota} is closed, and admits {name} {condition}",
    "Ask for a name that the quota lists, or have it written again with `nvdp quota --assign`.",
)
QUOTA_LACKS_MODEL = ReasonType(
    "QuotaLacksModel",
    "its node selector or affinity allows none of the models of the quota {quota}: {aliases}",
    "Loosen the selector, or have that model added to the quota. If one of the quota's models does fit, add "
    "its alias to the pod's limits, or have the quota written again, so that it knows the nodes' labels.",
)
QUOTA_REFUSES_NODE_NAME = ReasonType(
    "QuotaRefusesNodeName",
    "it sets nodeName, which the quota {quota} refuses; use the node selector kubernetes.io/hostname={node}",
    "Only the scheduler checks that a node has the model that a pod is charged for, and `nodeName` skips it.",
)
REFUSALS = {
    kind.code: kind for kind in (QUOTA_EXCEEDED, QUOTA_CLOSED, QUOTA_LACKS_MODEL, QUOTA_REFUSES_NODE_NAME)
}


def default_model(namespace: Object | None, names: ResourceNames) -> str | None:
    label = namespace.metadata.labels.get(names.default_model_label) if namespace else None
    return DEFAULT_DOMAIN + label if label and label != "gpu" else None


class Admission(NamedTuple):
    """That of one namespace."""

    names: ResourceNames
    quotas: Sequence[ResourceQuota]
    default_model: str | None = None

    def completed(self, spec: PodSpec) -> PodSpec:
        """The pod with the names that it is given. A quota's assignment outranks the default model."""
        spec = self._assigned(self._with_default(self._assigned(spec)))
        return _changed(spec, self._with_bases) if self.names.adds_base else spec

    def outcomes(self, spec: PodSpec) -> list[PodSpec]:
        """What the pod may become, as one assigned model after another fills."""
        specs = [
            self.completed(_with_alias(spec, alias, self._base_of(alias, quota)))
            for quota in self.quotas
            for alias in self._candidates(spec, quota)
            if self._asks_alone(spec, self._base_of(alias, quota), quota)
        ]
        return specs or [self.completed(spec)]

    def refusals(self, spec: PodSpec) -> list[Reason]:
        """Why the quotas turn a new pod from this template away."""
        if not any(self._refusals(self.completed(spec))):
            return []
        return list(dict.fromkeys(reason for each in self.outcomes(spec) for reason in self._refusals(each)))

    def charged(self, requests: Counter[str]) -> "Admission":
        """As it is once a pod with these requests exists."""

        def with_pod(quota: ResourceQuota) -> ResourceQuota:
            more = {f"requests.{name}": Quantity(quota.used(name) + n) for name, n in requests.items()}
            return replace(quota, status=replace(quota.status, used=quota.status.used | more))

        return self._replace(quotas=[with_pod(quota) for quota in self.quotas])

    def _refusals(self, spec: PodSpec) -> Iterator[Reason]:
        requests = spec.requests()
        for quota in self.quotas:
            is_closed = self.names.closes_quotas and quota_marks.is_labelled_closed(quota)
            if is_closed and (reasons := list(self._closed_to(spec, quota))):
                yield from reasons
            elif audit.binds(quota, spec):
                for name, count in requests.items():
                    if name in quota.limits and quota.used(name) + count > quota.limits[name]:
                        yield exceeded(quota, name, count, "its next pod")

    def _closed_to(self, spec: PodSpec, quota: ResourceQuota) -> Iterator[Reason]:
        required = quota_marks.required_aliases(quota)
        title = quota.metadata.name
        requests = spec.requests()
        if unlisted := [name for name in requests if name not in quota.limits and self.names.is_gpu(name)]:
            yield from (QUOTA_CLOSED(quota=title, name=name, condition="not at all") for name in unlisted)
            return
        if spec.node_name and any(name in required or self._base_of(name, quota) for name in requests):
            yield QUOTA_REFUSES_NODE_NAME(quota=title, node=spec.node_name)
            return
        for base, aliases in required.items():
            counts = (container.requests() for container in spec.all_containers)
            if all(not each[base] or each[base] in map(each.get, aliases) for each in counts):
                continue
            if self.names.assigns and assigned_aliases(quota) and self._asks_alone(spec, base, quota):
                yield QUOTA_LACKS_MODEL(quota=title, aliases=aliases)
            else:
                yield QUOTA_CLOSED(quota=title, name=base, condition=f"only beside {' or '.join(aliases)}")

    def _base_of(self, name: str, quota: ResourceQuota) -> str:
        """Empty unless it is an alias. The quota says so even to someone who may read nothing else."""
        bases = (base for base, aliases in quota_marks.required_aliases(quota).items() if name in aliases)
        return next(bases, self.names.base_of(name) or "")

    def _asks_alone(self, spec: PodSpec, base: str, quota: ResourceQuota) -> bool:
        requests = spec.requests()
        return base in requests and all(self._base_of(name, quota) != base for name in requests)

    def _assigns(self, spec: PodSpec) -> bool:
        return (self.names.assigns or not self.names.has_seen_policies) and not spec.node_name

    def _candidates(self, spec: PodSpec, quota: ResourceQuota) -> list[str]:
        labels = model_choice.recorded(quota.metadata.annotations.get(NODE_LABELS, ""))
        aliases = assigned_aliases(quota) if self._assigns(spec) else []
        return [alias for alias in aliases if model_choice.allows(spec, alias, labels)]

    def _assigned(self, spec: PodSpec) -> PodSpec:
        for quota in self.quotas if self._assigns(spec) else ():
            requests = spec.requests()
            candidates = self._candidates(spec, quota)
            with_room = [
                alias
                for alias in candidates
                if quota.used(alias) + requests[self._base_of(alias, quota)] <= quota.limits.get(alias, 0)
            ]
            for base in {self._base_of(alias, quota) for alias in assigned_aliases(quota)} & requests.keys():
                named = [name for name in requests if self._base_of(name, quota) == base]
                choices = [name for name in with_room + candidates if self._base_of(name, quota) == base]
                if named or choices:
                    spec = _with_alias(spec, (named or choices)[0], base, unless=named)
        return spec

    def _with_default(self, spec: PodSpec) -> PodSpec:
        model = self.default_model
        if not model:
            return spec
        base = self.names.base_of(model)
        device = base or model
        requests = spec.requests()
        others = (name for name in requests if name not in (STOCK_NAME, device) and self.names.is_gpu(name))
        chose_by_name = model not in requests and any(not node_gpus.is_channel(name, None) for name in others)
        if chose_by_name or (base and spec.node_name) or not model_choice.allows(spec, model):
            return spec

        def renamed(counts: Counter[str]) -> Counter[str]:
            moved = Counter({device: counts.pop(STOCK_NAME, 0)})
            return counts + moved

        spec = _changed(spec, renamed)
        return _with_alias(spec, model, base) if base else spec

    def _with_bases(self, counts: Counter[str]) -> Counter[str]:
        bases = {base: count for name, count in counts.items() if (base := self.names.base_of(name))}
        return Counter(bases | dict(counts))


def exceeded(quota: ResourceQuota, name: str, count: int, subject: str) -> Reason:
    facts = {"count": count, "used": quota.used(name), "limit": quota.limits[name]}
    return QUOTA_EXCEEDED(quota=quota.metadata.name, name=name, subject=subject, **facts)


def _with_alias(spec: PodSpec, alias: str, base: str, unless: Sequence[str] = ()) -> PodSpec:
    """Each container that has the base gets as many of the alias, unless it has one of those names."""

    def with_alias(counts: Counter[str]) -> Counter[str]:
        return counts if counts.keys() & {alias, *unless} else counts + Counter({alias: counts[base]})

    return _changed(spec, with_alias)


def _changed(spec: PodSpec, change: Callable[[Counter[str]], Counter[str]]) -> PodSpec:
    def changed(container: Container) -> Container:
        limits = {name: Quantity(count) for name, count in change(container.requests()).items()}
        return replace(container, resources=Resources(limits))

    return replace(
        spec,
        containers=tuple(map(changed, spec.containers)),
        init_containers=tuple(map(changed, spec.init_containers)),
    )
