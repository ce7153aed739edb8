"""This module holds the rules for taking a pod off its GPU, which the controller and `nvdp drain` share."""

from collections.abc import Iterable, Mapping

from nvdp.kube.objects import Pod

RETRY_SECONDS = 5.0  # after a refused eviction, as for `kubectl drain`


def has_lower_counts(
    allocatable: Mapping[str, int], healthy: Mapping[str, int], names: Iterable[str]
) -> bool:
    """Whether the Node offers no more of these names than its daemon does.

    Until then the scheduler sends an evicted pod's replacement straight back, and the kubelet rejects it.
    """
    return all(allocatable.get(name, 0) <= healthy.get(name, 0) for name in names)


def is_static(pod: Pod) -> bool:
    """An eviction removes only the mirror of such a pod, and its containers run on."""
    controller = pod.metadata.controller
    return controller is not None and controller.is_builtin("Node")
