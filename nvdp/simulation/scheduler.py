"""This module stands in for the API server and the scheduler, so that the demo can steer pods."""

from nvdp.kube.objects import Container, Metadata, Pod, PodSpec, Quantity, Resources


class SimulatedScheduler:
    def __init__(self) -> None:
        self._pods: tuple[Pod, ...] = ()

    def bind(self, name: str, resources: list[str]) -> None:
        """A pod as the embedded kubelet knows it, whose container asks for one of each resource."""
        container = Container("main", Resources(limits=dict.fromkeys(resources, Quantity(1))))
        metadata = Metadata(name, "default", uid=f"uid-of-{name}")
        self._pods += (Pod(metadata, PodSpec(containers=(container,))),)

    def bound_pods(self) -> tuple[Pod, ...]:
        return self._pods

    def is_stopped(self, paused: frozenset[str]) -> bool:
        """It binds a pod only when it is told to, so none is ever on its way."""
        return True
