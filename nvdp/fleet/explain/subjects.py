"""This module types the further fields that `nvdp explain` reads of the pod or controller in question.

They are too large to keep for every pod of a cluster, so the common objects leave them out.
"""

import msgspec

from nvdp.kube import objects


class _Part(msgspec.Struct, frozen=True, rename="camel"):
    pass


class Variable(_Part, frozen=True):
    name: str
    value: str = ""
    value_from: dict[str, object] | None = None


class Mount(_Part, frozen=True):
    mount_path: str


class Container(objects.Container, frozen=True):
    env: tuple[Variable, ...] = ()
    volume_mounts: tuple[Mount, ...] = ()


class PodSpec(objects.PodSpec, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()


class Pod(objects.ManagedPod, frozen=True):
    spec: PodSpec = PodSpec()


class PodTemplate(objects.PodTemplate, frozen=True):
    spec: PodSpec = PodSpec()


class JobTemplate(objects.JobTemplate, frozen=True):
    spec: "ControllerSpec"


class RollingUpdate(_Part, frozen=True):
    """Each is a count or a percentage."""

    max_surge: int | str = 0
    max_unavailable: int | str = 0


class Strategy(_Part, frozen=True):
    rolling_update: RollingUpdate = RollingUpdate()


class ControllerSpec(objects.ControllerSpec, frozen=True):
    template: PodTemplate = PodTemplate()
    job_template: JobTemplate | None = None
    paused: bool = False
    strategy: Strategy = Strategy()  # a Deployment's
    update_strategy: Strategy = Strategy()  # a DaemonSet's


class ControllerStatus(objects.ControllerStatus, frozen=True):
    succeeded: int = 0
    replicas: int = 0
    updated_replicas: int = 0
    # A DaemonSet counts nodes.
    desired_number_scheduled: int = 0
    current_number_scheduled: int = 0
    updated_number_scheduled: int = 0


class Controller(objects.Controller, frozen=True):
    spec: ControllerSpec = ControllerSpec()
    status: ControllerStatus = ControllerStatus()

    @property
    def wanted_now(self) -> int:
        if self.spec.completions:
            return min(self.wanted, self.spec.completions - self.status.succeeded)
        return self.status.desired_number_scheduled or self.wanted
