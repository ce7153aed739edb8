"""This module types the fields of Kubernetes objects that nvdp reads.

Every other field is skipped when an object is decoded, so these classes fit any Kubernetes release.
"""

from collections import Counter
from collections.abc import Callable
from datetime import datetime
from decimal import Decimal
from math import ceil
from typing import Any, Self

import msgspec

# A volume's label, and the node's that the scheduler compares it with.
_ZONE_LABELS = {
    f"{domain}.kubernetes.io/{key}": f"topology.kubernetes.io/{key}"
    for domain in ("topology", "failure-domain.beta")
    for key in ("zone", "region")
}


class Quantity(int):
    """A resource amount. The API client parses its text, in which 1000 may stand as "1k"."""

    milli: int  # in thousandths, since a CPU is asked for in fractions

    def __new__(cls, amount: Decimal | int | str) -> Self:
        quantity = super().__new__(cls, amount)
        quantity.milli = ceil(Decimal(amount) * 1000)
        return quantity


class _Part(msgspec.Struct, frozen=True, rename="camel"):
    pass


class Owner(_Part, frozen=True):
    kind: str
    name: str
    controller: bool = False
    api_version: str = ""
    uid: str = ""

    @property
    def group(self) -> str:
        return self.api_version.rpartition("/")[0]

    def is_builtin(self, *kinds: str) -> bool:
        """Whether it is one of these built-in kinds. Volcano has a Job too, and Kruise a StatefulSet."""
        return self.kind in kinds and self.group == CONTROLLER_GROUPS.get(self.kind, "")


class Metadata(_Part, frozen=True):
    name: str = ""
    namespace: str = ""
    uid: str = ""
    resource_version: str = ""
    creation_timestamp: str = ""
    deletion_timestamp: str | None = None
    labels: dict[str, str] = {}
    annotations: dict[str, str] = {}
    owner_references: tuple[Owner, ...] = ()
    finalizers: tuple[str, ...] = ()

    @property
    def path(self) -> str:
        return f"{self.namespace}/{self.name}"

    @property
    def controller(self) -> Owner | None:
        return next((owner for owner in self.owner_references if owner.controller), None)


class ApiCondition(_Part, frozen=True):
    type: str
    status: str
    reason: str = ""
    message: str = ""
    last_heartbeat_time: datetime | None = None
    last_transition_time: str | None = None


class Object(_Part, frozen=True):
    """Any object, and all that is read of an admission policy."""

    metadata: Metadata = Metadata()


class ManagedFields(_Part, frozen=True):
    manager: str = ""
    operation: str = ""
    time: datetime | None = None
    fields_v1: dict[str, Any] = {}


class ManagedMetadata(Metadata, frozen=True):
    managed_fields: tuple[ManagedFields, ...] = ()


class Namespace(Object, frozen=True):
    metadata: ManagedMetadata = ManagedMetadata()


class Taint(_Part, frozen=True):
    key: str
    effect: str
    value: str = ""

    def __str__(self) -> str:
        return f"{self.key}={self.value}:{self.effect}" if self.value else f"{self.key}:{self.effect}"


class NodeSpec(_Part, frozen=True):
    unschedulable: bool = False
    taints: tuple[Taint, ...] = ()


class NodeInfo(_Part, frozen=True):
    boot_id: str = msgspec.field(default="", name="bootID")


class NodeState(_Part, frozen=True):
    capacity: dict[str, Quantity] = {}
    allocatable: dict[str, Quantity] = {}
    conditions: tuple[ApiCondition, ...] = ()
    node_info: NodeInfo = NodeInfo()


class ApiNode(Object, frozen=True):
    spec: NodeSpec = NodeSpec()
    status: NodeState = NodeState()
    read_at: float = 0.0  # not the API's: when a command read it, in seconds since the epoch

    @property
    def name(self) -> str:
        return self.metadata.name

    @property
    def is_down(self) -> bool:
        conditions = self.status.conditions
        return any(condition.type == "Ready" and condition.status != "True" for condition in conditions)

    def condition(self, kind: str) -> ApiCondition | None:
        return next((condition for condition in self.status.conditions if condition.type == kind), None)

    @property
    def takes_pods(self) -> bool:
        return not (self.is_down or self.spec.unschedulable)


class Requirement(_Part, frozen=True):
    """One expression of a node selector or of a quota's scope selector."""

    operator: str
    key: str = ""
    scope_name: str = ""
    values: tuple[str, ...] = ()

    def __str__(self) -> str:
        subject = self.key or self.scope_name
        values = f" ({', '.join(self.values)})" if self.values else ""
        return f"{subject} {self.operator}{values}"


class SelectorTerm(_Part, frozen=True):
    match_expressions: tuple[Requirement, ...] = ()
    match_fields: tuple[Requirement, ...] = ()


class NodeSelector(_Part, frozen=True):
    node_selector_terms: tuple[SelectorTerm, ...] = ()


class Preference(_Part, frozen=True):
    weight: int = 0
    preference: SelectorTerm = SelectorTerm()


class NodeAffinity(_Part, frozen=True):
    preferred: tuple[Preference, ...] = msgspec.field(
        default=(), name="preferredDuringSchedulingIgnoredDuringExecution"
    )
    required: NodeSelector = msgspec.field(
        default=NodeSelector(), name="requiredDuringSchedulingIgnoredDuringExecution"
    )


class PodTerm(_Part, frozen=True):
    namespaces: tuple[str, ...] = ()
    namespace_selector: _Part | None = None


class WeightedPodTerm(_Part, frozen=True):
    pod_affinity_term: PodTerm = PodTerm()


class PodAffinity(_Part, frozen=True):
    required: tuple[PodTerm, ...] = msgspec.field(
        default=(), name="requiredDuringSchedulingIgnoredDuringExecution"
    )
    preferred: tuple[WeightedPodTerm, ...] = msgspec.field(
        default=(), name="preferredDuringSchedulingIgnoredDuringExecution"
    )

    @property
    def crosses_namespaces(self) -> bool:
        terms = (*self.required, *(each.pod_affinity_term for each in self.preferred))
        return any(term.namespaces or term.namespace_selector is not None for term in terms)


class Affinity(_Part, frozen=True):
    node_affinity: NodeAffinity = NodeAffinity()
    pod_affinity: PodAffinity = PodAffinity()
    pod_anti_affinity: PodAffinity = PodAffinity()


class Toleration(_Part, frozen=True):
    key: str = ""
    operator: str = "Equal"
    value: str = ""
    effect: str = ""


class Resources(_Part, frozen=True):
    limits: dict[str, Quantity] = {}
    requests: dict[str, Quantity] = {}

    def size(self) -> dict[str, int]:
        """Every resource, in thousandths. A limit stands for a request that is left out."""
        return {name: amount.milli for name, amount in (self.limits | self.requests).items() if amount.milli}


class Container(_Part, frozen=True):
    name: str = ""
    resources: Resources = Resources()
    restart_policy: str | None = None

    def requests(self) -> Counter[str]:
        """Its extended resources. In a template they may stand under limits alone."""
        amounts = self.resources.limits | self.resources.requests
        return Counter({name: int(amount) for name, amount in amounts.items() if "/" in name and amount})


class SchedulingGate(_Part, frozen=True):
    name: str


class ClaimSource(_Part, frozen=True):
    claim_name: str = ""


class Volume(_Part, frozen=True):
    persistent_volume_claim: ClaimSource | None = None


class PodSpec(_Part, frozen=True):
    containers: tuple[Container, ...] = ()
    init_containers: tuple[Container, ...] = ()
    node_name: str | None = None
    node_selector: dict[str, str] = {}
    affinity: Affinity = Affinity()
    tolerations: tuple[Toleration, ...] = ()
    scheduling_gates: tuple[SchedulingGate, ...] = ()
    priority_class_name: str = ""
    active_deadline_seconds: int | None = None
    volumes: tuple[Volume, ...] = ()
    overhead: dict[str, Quantity] = {}
    resources: Resources = Resources()  # CPU and memory for the pod as a whole

    @property
    def claim_names(self) -> list[str]:
        return [claim.claim_name for volume in self.volumes if (claim := volume.persistent_volume_claim)]

    @property
    def all_containers(self) -> tuple[Container, ...]:
        return self.init_containers + self.containers

    def requests(self) -> Counter[str]:
        """Its extended resources."""
        return self._total(Container.requests)

    def size(self) -> dict[str, int]:
        """All that it takes of a node, in thousandths."""
        size = self._total(lambda container: Counter(container.resources.size()))
        own = (
            Resources(limits=self.resources.limits).size() | size | Resources(self.resources.requests).size()
        )
        for name, amount in self.overhead.items():
            own[name] = own.get(name, 0) + amount.milli
        return own | {"pods": 1000}

    def _total(self, amounts: Callable[[Container], Counter[str]]) -> Counter[str]:
        """As the scheduler counts: an init container runs beside the sidecars that came before it."""
        running: Counter[str] = Counter()
        peak: Counter[str] = Counter()
        for container in self.init_containers:
            if container.restart_policy == "Always":
                running += amounts(container)
            else:
                peak |= running + amounts(container)
        for container in self.containers:
            running += amounts(container)
        return peak | running


class Waiting(_Part, frozen=True):
    reason: str = ""
    message: str = ""


class Run(_Part, frozen=True):
    """A container's run, present or past."""

    started_at: str | None = None
    exit_code: int = 0
    reason: str = ""


class ContainerState(_Part, frozen=True):
    waiting: Waiting | None = None
    running: Run | None = None
    terminated: Run | None = None


class ContainerStatus(_Part, frozen=True):
    name: str = ""
    state: ContainerState = ContainerState()
    last_state: ContainerState = ContainerState()


class PodStatus(_Part, frozen=True):
    phase: str = "Pending"
    nominated_node_name: str = ""
    start_time: str | None = None
    reason: str = ""
    message: str = ""
    conditions: tuple[ApiCondition, ...] = ()
    init_container_statuses: tuple[ContainerStatus, ...] = ()
    container_statuses: tuple[ContainerStatus, ...] = ()

    @property
    def all_containers(self) -> tuple[ContainerStatus, ...]:
        return self.init_container_statuses + self.container_statuses

    def condition(self, kind: str, status: str) -> ApiCondition | None:
        return next((each for each in self.conditions if (each.type, each.status) == (kind, status)), None)


class Pod(Object, frozen=True):
    spec: PodSpec = PodSpec()
    status: PodStatus = PodStatus()

    @property
    def has_ended(self) -> bool:
        return self.status.phase in ("Succeeded", "Failed")


class ManagedPod(Pod, frozen=True):
    """With the record of who wrote to it and when, which is too large to keep for every pod."""

    metadata: ManagedMetadata = ManagedMetadata()


class Reference(_Part, frozen=True):
    uid: str = ""


class ApiEvent(Object, frozen=True):
    involved_object: Reference = Reference()
    type: str = ""
    reason: str = ""
    message: str = ""
    last_timestamp: str | None = None
    event_time: str | None = None  # what the scheduler writes instead

    @property
    def time(self) -> str:
        """To the second, so that it compares as text with the API's other times."""
        return f"{(self.last_timestamp or self.event_time or '')[:19]}Z"


class QuotaSpec(_Part, frozen=True):
    hard: dict[str, Quantity] = {}
    scopes: tuple[str, ...] = ()
    scope_selector: SelectorTerm = SelectorTerm()


class QuotaStatus(_Part, frozen=True):
    used: dict[str, Quantity] = {}


class ResourceQuota(Object, frozen=True):
    spec: QuotaSpec = QuotaSpec()
    status: QuotaStatus = QuotaStatus()

    @property
    def scope(self) -> str:
        """Empty for a quota that binds every pod of its namespace."""
        return ", ".join([*self.spec.scopes, *map(str, self.spec.scope_selector.match_expressions)])

    @property
    def limits(self) -> dict[str, int]:
        """By extended resource. Kubernetes counts one only under a `requests.` key."""
        return {
            key.removeprefix("requests."): int(amount)
            for key, amount in self.spec.hard.items()
            if key.startswith("requests.") and "/" in key
        }

    def used(self, name: str) -> int:
        return int(self.status.used.get(f"requests.{name}", 0))


class LimitRangeItem(_Part, frozen=True):
    type: str = ""
    default: dict[str, Quantity] = {}
    default_request: dict[str, Quantity] = {}


class LimitRangeSpec(_Part, frozen=True):
    limits: tuple[LimitRangeItem, ...] = ()


class LimitRange(Object, frozen=True):
    spec: LimitRangeSpec = LimitRangeSpec()


class VolumeClaimSpec(_Part, frozen=True):
    volume_name: str = ""


class VolumeClaim(Object, frozen=True):
    spec: VolumeClaimSpec = VolumeClaimSpec()


class VolumeAffinity(_Part, frozen=True):
    required: NodeSelector = NodeSelector()


class PersistentVolumeSpec(_Part, frozen=True):
    node_affinity: VolumeAffinity = VolumeAffinity()


class PersistentVolume(Object, frozen=True):
    spec: PersistentVolumeSpec = PersistentVolumeSpec()

    @property
    def selector(self) -> NodeSelector:
        """The nodes that can mount it. With no terms, all can. An old volume has only labels to say so."""
        rules = tuple(
            Requirement("In", _ZONE_LABELS[key], values=tuple(map(str.strip, value.split("__"))))
            for key, value in self.metadata.labels.items()
            if key in _ZONE_LABELS
        )
        if self.spec.node_affinity.required.node_selector_terms or not rules:
            return self.spec.node_affinity.required
        in_no_zone = tuple(Requirement("DoesNotExist", key) for key in _ZONE_LABELS)
        return NodeSelector((SelectorTerm(rules), SelectorTerm(in_no_zone)))


class PodTemplate(_Part, frozen=True):
    metadata: Metadata = Metadata()
    spec: PodSpec = PodSpec()


class JobTemplate(_Part, frozen=True):
    spec: "ControllerSpec"


class ControllerSpec(_Part, frozen=True):
    template: PodTemplate = PodTemplate()
    replicas: int | None = None
    parallelism: int | None = None
    completions: int | None = None
    suspend: bool = False
    job_template: JobTemplate | None = None


class ControllerStatus(_Part, frozen=True):
    conditions: tuple[ApiCondition, ...] = ()


class Controller(Object, frozen=True):
    """Any built-in object that makes pods from a template."""

    spec: ControllerSpec = ControllerSpec()
    status: ControllerStatus = ControllerStatus()

    @property
    def _pods(self) -> ControllerSpec:
        return self.spec.job_template.spec if self.spec.job_template else self.spec

    @property
    def pod_spec(self) -> PodSpec:
        return self._pods.template.spec

    @property
    def pod_metadata(self) -> Metadata:
        return self._pods.template.metadata

    @property
    def wanted(self) -> int:
        """How many pods it runs at once. One that is scaled to 0 may be scaled up again."""
        pods = self._pods
        return pods.replicas or min(pods.parallelism or 1, pods.completions or pods.parallelism or 1)

    @property
    def has_ended(self) -> bool:
        conditions = self.status.conditions
        return any(state.type in ("Complete", "Failed") and state.status == "True" for state in conditions)


# The API group of each built-in controller.
CONTROLLER_GROUPS = {
    "Deployment": "apps",
    "StatefulSet": "apps",
    "DaemonSet": "apps",
    "ReplicaSet": "apps",
    "ReplicationController": "",
    "CronJob": "batch",
    "Job": "batch",
}
