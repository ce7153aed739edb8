"""This module makes the changes to a pod's spec that admission makes: to its names and its tolerations."""

from collections import Counter
from collections.abc import Callable, Collection, Iterable

from msgspec.structs import replace

from nvdp.kube.objects import Container, LimitRange, PodSpec, Quantity, Resources, Toleration


def with_defaults(spec: PodSpec, ranges: Iterable[LimitRange]) -> PodSpec:
    """A template as the API server completes it, before any webhook sees the pod."""
    items = [item for each in ranges for item in each.spec.limits if item.type == "Container"]

    def completed(container: Container) -> Container:
        limits = container.resources.limits
        requests = limits | container.resources.requests
        for item in items:
            limits, requests = item.default | limits, item.default_request | requests
        return replace(container, resources=Resources(limits, requests))

    return _each_container(spec, completed) if items else spec


def with_alias(spec: PodSpec, alias: str, base: str, unless: Collection[str] = ()) -> PodSpec:
    """Each container that has the base gets as many of the alias, unless it has one of those names."""

    def change(counts: Counter[str]) -> Counter[str]:
        return counts if counts.keys() & {alias, *unless} else counts + Counter({alias: counts[base]})

    return with_counts(spec, change)


def renamed(spec: PodSpec, old: str, new: str) -> PodSpec:
    def change(counts: Counter[str]) -> Counter[str]:
        moved = Counter({new: counts.pop(old, 0)})
        return counts + moved

    return with_counts(spec, change)


def without(spec: PodSpec, name: str) -> PodSpec:
    return with_counts(spec, lambda counts: counts - Counter({name: counts[name]}))


def with_counts(spec: PodSpec, change: Callable[[Counter[str]], Counter[str]]) -> PodSpec:
    """Changes each container's extended resources."""

    def changed(container: Container) -> Container:
        before, after = container.requests(), change(container.requests())
        if before == after:
            return container
        new = {name: Quantity(count) for name, count in after.items()}
        limits, requests = (
            {name: amount for name, amount in old.items() if name not in before} | new
            for old in (container.resources.limits, container.resources.requests)
        )
        return replace(container, resources=Resources(limits, requests))

    return _each_container(spec, changed)


def toleration_for(name: str) -> Toleration:
    """As the admission plugin ExtendedResourceToleration writes it."""
    return Toleration(name, "Exists", effect="NoSchedule")


def tolerating(spec: PodSpec, name: str) -> PodSpec:
    if any(toleration.key == name for toleration in spec.tolerations):
        return spec
    return replace(spec, tolerations=(*spec.tolerations, toleration_for(name)))


def _each_container(spec: PodSpec, change: Callable[[Container], Container]) -> PodSpec:
    return replace(
        spec,
        containers=tuple(map(change, spec.containers)),
        init_containers=tuple(map(change, spec.init_containers)),
    )
