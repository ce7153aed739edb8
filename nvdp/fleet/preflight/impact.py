"""This module finds what a config would do to a fleet's names, workloads, quotas and running pods.

Equal nodes are planned once. Pods and controllers are judged as they are read, and only those that the
change touches are kept.
"""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

import msgspec

from nvdp.config import reader
from nvdp.config.files.envelope import Choices, Selection
from nvdp.config.name_table import STOCK_NAME
from nvdp.config.reader import Overrides
from nvdp.config.settings import Settings
from nvdp.fleet.census import neighbours, node_gpus, workloads
from nvdp.fleet.census.node_gpus import Inventory, UnknownHardware
from nvdp.fleet.census.quota_marks import assigned_aliases
from nvdp.fleet.census.quotas import Quotas
from nvdp.fleet.census.resource_names import ResourceNames
from nvdp.fleet.choice import edits, pod_marks
from nvdp.fleet.choice.admission import Admission, default_model
from nvdp.fleet.preflight.document import (
    AwaitedPod,
    EqualNodes,
    ForecastResource,
    GroupGpus,
    NodesReason,
    OpenedQuota,
    PreflightDocument,
    PresentResource,
    StrandedWorkload,
)
from nvdp.fleet.preflight.forecast import Forecast, forecast
from nvdp.fleet.quota.effects import room_for
from nvdp.kube import annotation, scheduling
from nvdp.kube.node_index import NodeIndex
from nvdp.kube.objects import (
    CONTROLLER_GROUPS,
    ApiNode,
    Controller,
    LimitRange,
    Metadata,
    Object,
    Pod,
    PodSpec,
    ResourceQuota,
)
from nvdp.kube.published import VERSION, NodeStatus
from nvdp.support.errors import InputError
from nvdp.support.reasons import Reason, ReasonType

CONFIG_WOULD_BE_REFUSED = ReasonType(
    "ConfigWouldBeRefused",
    "{problem}",
    "The daemon on these nodes would reject the config, and go on with its last good one if it has one. Mend "
    "the config, or the nodes' config label.",
)
NAME_WOULD_GO = ReasonType(
    "NameWouldGo",
    "no node would offer {name}{successors}",
    "Edit the workload, or keep the name: an alias stands beside it, and a naming rule replaces it.",
)
NO_NODE_WOULD_FIT = ReasonType(
    "NoNodeWouldFit",
    "none of the nodes that it may use would have {request}",
    "Its selector, its tolerations or its size leave it no node. Edit the workload or the config.",
)
FEWER_PODS_WOULD_FIT = ReasonType(
    "FewerPodsWouldFit",
    "only {after} of its {wanted} pods would fit",
    "The nodes that it may use would offer less. Scale it down, or keep more of the name.",
)
ONE_REPLICA_PER_CONTAINER = ReasonType(
    "OneReplicaPerContainer",
    "it asks for several of {name} in one container, which would be refused",
    "Ask for one replica, or turn `failRequestsGreaterThanOne` off.",
)
NAME_WOULD_BECOME_ALIAS = ReasonType(
    "NameWouldBecomeAlias",
    "{name} would be an alias, and it does not ask for as many {base}",
    "Add the base to the workload, or first install the chart with nvdp's controller, which adds it.",
)
QUOTA_WOULD_NOT_LIMIT = ReasonType(
    "QuotaWouldNotLimit",
    "it limits {name}, and those GPUs would be on offer as {successors}, which nothing limits there",
    "Before the change, add the new names to the quota: `nvdp quota --config-file FILE --node NODE`.",
)
QUOTA_WOULD_COUNT_REPLICAS = ReasonType(
    "QuotaWouldCountReplicas",
    "{name} would count replicas, {replicas} to a GPU, and the quotas of {namespaces} count it as whole GPUs",
    "The same count would then buy a share of a GPU. Give the replicas a name of their own, with "
    "`renameByDefault` or `rename`, or write those quotas again.",
)
ASSUMED_DEFAULT_MODEL = ReasonType(
    "AssumedDefaultModel",
    "the namespace {namespace} has a default GPU; "
    "this assumes that admission.defaultModel gives its pods {name}",
    "Turn that chart value on before the change, or its workloads are stranded.",
)


class Candidate(NamedTuple):
    """The config that is tried, and what picks each node's key."""

    choices: Choices
    selection: Selection
    overrides: Overrides
    label: str


@dataclass
class _NodeGroup:
    key: str | None
    inventory: Inventory
    forecast: Forecast
    nodes: list[ApiNode] = field(default_factory=list)


class _Offering(NamedTuple):
    """What one node offers, now and with the config."""

    node: ApiNode
    before: dict[str, int]
    after: dict[str, int]
    one_per_request: Collection[str] = ()
    waits: dict[str, bool] = {}  # noqa: RUF012
    is_unknown: bool = False

    @property
    def likeness(self) -> Hashable:
        return tuple(self.before.items()), tuple(self.after.items()), frozenset(self.one_per_request)


class _Fit(NamedTuple):
    """How many pods of one shape the nodes hold, now and with the config."""

    before: int
    after: int
    obstacle: Reason | None = None  # why none would run


class Preflight:
    def __init__(
        self, candidate: Candidate, nodes: Iterable[ApiNode], names: ResourceNames, targets: Collection[str]
    ) -> None:
        """Nodes that are no target keep what they offer now, and workloads may move to them."""
        self._candidate = candidate
        self._depends_on_label = candidate.choices.depends_on_label(candidate.selection)
        self._names = names
        self._settings: dict[Hashable, Settings | InputError] = {}
        self._groups: dict[Hashable, _NodeGroup] = {}
        self._refused: dict[Reason, list[str]] = defaultdict(list)
        self._unjudged: dict[Reason, list[str]] = defaultdict(list)
        self._offerings = {
            node.name: self._foresee(node) if node.name in targets else self._unchanged(node)
            for node in sorted(nodes, key=lambda node: node.name)
            if node_gpus.has_gpus(node, names)
        }

        self._index = NodeIndex(offering.node for offering in self._offerings.values())
        self._aliases: dict[str, str] = {}
        self._successors: dict[str, set[str]] = defaultdict(set)
        for group in self._groups.values():
            resources = group.forecast.plan.resources
            self._aliases |= {name: resource.base for name, resource in resources.items() if resource.base}
            for name, successors in group.forecast.successors.items():
                self._successors[name] |= successors
        self._offered_after = {name for offering in self._offerings.values() for name in offering.after}
        self._offered_by_unknown = {
            name for offering in self._offerings.values() if offering.is_unknown for name in offering.before
        }
        self._at_risk = {name for name in self._aliases if not names.base_of(name)}
        for offering in self._offerings.values():
            shrunk = (name for name, count in offering.before.items() if offering.after.get(name, 0) < count)
            self._at_risk.update(() if offering.is_unknown else shrunk, offering.one_per_request)

        self._default_names: dict[str, str] = {}  # by namespace
        self._default_aliases: dict[str, str] = {}
        self._in_force = Quotas((), names)
        self._limit_ranges: dict[str, list[LimitRange]] = defaultdict(list)
        self._quota_warnings: list[NodesReason] = []
        self._usable: dict[bytes, list[tuple[_Offering, int]]] = {}
        self._stranded: dict[tuple[str, str, str], Reason] = {}  # by namespace, kind and name
        self._assumptions: set[Reason] = set()
        self._waits: list[AwaitedPod] = []
        self._quotas: list[OpenedQuota] = []

    def _unchanged(self, node: ApiNode) -> _Offering:
        offered = node_gpus.offered(node, self._names)
        return _Offering(node, before=offered, after=offered)

    def _foresee(self, node: ApiNode) -> _Offering:
        before = node_gpus.offered(node, self._names)
        try:
            group = self._group_of(node, before)
            if group.forecast.plan.errors:
                raise InputError(*group.forecast.plan.errors)
        except InputError as error:
            for problem in error.reasons:
                self._refused[CONFIG_WOULD_BE_REFUSED(problem=str(problem))].append(node.name)
            has_last_good_config = annotation.read(node).current is not None
            return (
                self._unchanged(node)
                if has_last_good_config
                else _Offering(node, before, {}, is_unknown=True)
            )
        except UnknownHardware as unknown:
            self._unjudged[unknown.reason].append(node.name)
            return _Offering(node, before, after={}, is_unknown=True)
        group.nodes.append(node)
        plan = group.forecast.plan
        # A card in MIG mode keeps its name under migStrategy none, but no pod can have it.
        has_unusable = not all(offer.unit.runs_work for offer in plan.offers if offer.resource)
        counts = {
            name: each.healthy if has_unusable else each.capacity for name, each in plan.resources.items()
        }
        return _Offering(
            node,
            before,
            after={name: count for name, count in counts.items() if count},
            one_per_request={
                o.resource for o in plan.offers if o.resource and o.one_per_request and o.replicas > 1
            },
            waits=group.forecast.waits,
        )

    def _group_of(self, node: ApiNode, before: dict[str, int]) -> _NodeGroup:
        candidate = self._candidate
        label = node.metadata.labels.get(candidate.label) if self._depends_on_label else None
        key = candidate.choices.pick(candidate.selection._replace(label=label))
        # A config alone does not change the flags that the chart has given the daemon.
        status = annotation.read(node).current or NodeStatus(VERSION, "")
        flags = {"default_alias": status.default_alias, "mixed_aliases": status.mixed_aliases}
        source = (key, *flags.values())
        if source not in self._settings:
            try:
                choices = candidate.choices.beneath("the node's daemon", **flags)
                self._settings[source] = reader.read(choices, key, candidate.overrides)
            except InputError as error:
                self._settings[source] = error
        settings = self._settings[source]
        if isinstance(settings, InputError):
            raise InputError(*settings.reasons)
        hardware = node_gpus.read(node, self._names)
        likeness = (source, hardware, *before.items())
        if likeness not in self._groups:
            self._groups[likeness] = _NodeGroup(key, hardware, forecast(hardware, settings))
        return self._groups[likeness]

    def add_namespace(self, namespace: Object) -> None:
        """Give it the namespaces before the workloads."""
        name = default_model(namespace, self._names)
        title = namespace.metadata.name
        if name and self._names.base_of(name):
            self._default_aliases[title] = name
            self._require(title, "Namespace", title, name)
        elif name in self._offered_after and name not in self._aliases:
            self._default_names[title] = name

    def _require(self, namespace: str, kind: str, name: str, alias: str) -> None:
        """An alias that admission gives to pods is needed, even while no workload asks for it."""
        if reason := self._why_gone(alias):
            self._stranded[namespace, kind, name] = reason

    def add_controller(self, kind: str, controller: Controller) -> None:
        owner = controller.metadata.controller
        if controller.has_ended or (owner and owner.is_builtin(*CONTROLLER_GROUPS)):
            return  # a ReplicaSet is judged as its Deployment, and a Job as its CronJob
        wanted = None if kind == "DaemonSet" else controller.wanted
        self._judge(kind, controller.metadata.name, workloads.next_pod(kind, controller), wanted)

    def add_pod(self, pod: Pod) -> None:
        if pod.has_ended:
            return
        owner = pod.metadata.controller
        if owner and not owner.is_builtin(*CONTROLLER_GROUPS):
            self._judge(workloads.kind_of(owner), owner.name, workloads.successor(pod), wanted=1)
        elif not owner and not pod.spec.node_name:
            self._judge(
                "Pod", pod.metadata.name, Pod(Metadata(namespace=pod.metadata.namespace), pod.spec), 1
            )
        offering = self._offerings.get(pod.spec.node_name or "")
        if offering and (held := sorted(pod.spec.requests().keys() & offering.waits.keys())):
            certain = any(offering.waits[name] for name in held)
            place = pod.metadata
            self._waits.append(AwaitedPod(offering.node.name, place.namespace, place.name, held, certain))

    def add_limit_ranges(self, limit_ranges: Iterable[LimitRange]) -> None:
        """Give it these before the workloads."""
        for each in limit_ranges:
            self._limit_ranges[each.metadata.namespace].append(each)

    def add_quotas(self, quotas: Quotas) -> None:
        """Give it the quotas before the workloads."""
        self._in_force = quotas
        self._quota_warnings = list(self._cards_to_replicas(quotas))
        for quota in quotas:
            for alias in assigned_aliases(quota):
                self._require(quota.metadata.namespace, "ResourceQuota", quota.metadata.name, alias)
            for name in quotas.gpu_limits(quota):
                # A limit on an alias was a limit on its base's GPUs, unless the alias stays.
                source = name if name in self._aliases else self._names.base_of(name) or name
                successors = self._successors.get(source, set()) - quota.limits.keys() - {source}
                unlimited = [new for new in successors if quotas.limit(quota.metadata.namespace, new) is None]
                if unlimited:
                    reason = QUOTA_WOULD_NOT_LIMIT(name=name, successors=sorted(unlimited))
                    place = quota.metadata
                    self._quotas.append(OpenedQuota(place.namespace, place.name, **reason.as_dict()))

    def _cards_to_replicas(self, quotas: Quotas) -> Iterator[NodesReason]:
        nodes: dict[tuple[str, int], list[str]] = defaultdict(list)
        for group in self._groups.values():
            plan = group.forecast.plan
            whole = {each.resource for each in group.inventory.groups if each.replicas == 1}
            replicas = {o.resource: o.replicas for o in plan.offers if o.resource in whole and o.replicas > 1}
            for name, resource in plan.resources.items():
                if count := replicas.get(resource.base or name):
                    nodes[name, count] += [node.name for node in group.nodes]
        for (name, count), affected in sorted(nodes.items()):
            counting = sorted({quota.metadata.namespace for quota in quotas if quota.limits.get(name)})
            if counting and affected:
                reason = QUOTA_WOULD_COUNT_REPLICAS(name=name, replicas=count, namespaces=counting)
                yield NodesReason(sorted(affected), **reason.as_dict())

    def _judge(self, kind: str, name: str, pod: Pod, wanted: int | None) -> None:
        """`wanted` is how many such pods it runs, or None for one on every node."""
        namespace = pod.metadata.namespace
        spec = edits.with_defaults(pod.spec, self._limit_ranges[namespace])
        quotas = [_unused(quota) for quota in self._in_force.of(namespace) if assigned_aliases(quota)]
        default = self._default_aliases.get(namespace)
        outcomes = [spec]
        if spec.requests() and (quotas or default or pod_marks.listed_models(pod.metadata)):
            admission = Admission(self._names, quotas, default)
            outcomes = admission.outcomes(admission.as_asked(Pod(pod.metadata, spec)), pod.metadata)
        if not any(self._at_risk & outcome.requests().keys() for outcome in outcomes):
            return
        default_name = self._default_names.get(namespace) if STOCK_NAME in outcomes[0].requests() else None
        if default_name:
            self._assumptions.add(ASSUMED_DEFAULT_MODEL(namespace=namespace, name=default_name))
        fits = [self._fit(outcome, default_name, one_per_node=wanted is None) for outcome in outcomes]
        if len(fits) > 1:  # its pods take another of their models, as far as the quotas have room
            rooms = [room_for(outcome, quotas, sys.maxsize) for outcome in outcomes]
            fits = [
                _Fit(min(f.before, n), min(f.after, n), f.obstacle) for f, n in zip(fits, rooms, strict=True)
            ]
        before, after = sum(fit.before for fit in fits), sum(fit.after for fit in fits)
        if not after and (obstacle := next((fit.obstacle for fit in fits if fit.obstacle), None)):
            self._stranded[namespace, kind, name] = obstacle
        elif after < min(wanted or before, before):
            self._stranded[namespace, kind, name] = FEWER_PODS_WOULD_FIT(after=after, wanted=wanted or before)

    def _why_gone(self, name: str) -> Reason | None:
        if name not in self._at_risk or name in self._offered_after:
            return None
        successors = ", ".join(sorted(self._successors.get(name, ())))
        hint = f" (it becomes {successors})" if successors else ""
        if name in self._offered_by_unknown:
            hint += ", unless a node that is refused or not judged keeps it"
        return NAME_WOULD_GO(name=name, successors=hint)

    def _fit(self, spec: PodSpec, default_name: str | None, *, one_per_node: bool) -> _Fit:
        requests = {name: count for name, count in spec.requests().items() if self._names.is_gpu(name)}
        future = {default_name if default_name and n == STOCK_NAME else n: c for n, c in requests.items()}
        several = {name for c in spec.all_containers for name, count in c.requests().items() if count > 1}
        before: Counter[int] = Counter()  # how many nodes have room for so many of its pods
        after: Counter[int] = Counter()
        too_many: set[str] = set()
        for offering, nodes in self._usable_by(spec, requests):
            refused = several.intersection(offering.one_per_request)
            too_many |= refused
            before[_room(offering.before, requests)] += nodes
            after[0 if refused else _room(offering.after, future)] += nodes
        fitted, fitting = (_pods_that_fit(each, one_per_node=one_per_node) for each in (before, after))

        if gone := next(filter(None, map(self._why_gone, sorted(future))), None):
            return _Fit(fitted, 0, gone)
        for counts in (container.requests() for container in spec.all_containers):
            for name in sorted(counts.keys() & self._aliases.keys()):
                if counts[self._aliases[name]] != counts[name] and not self._names.adds_base:
                    return _Fit(fitted, 0, NAME_WOULD_BECOME_ALIAS(name=name, base=self._aliases[name]))
        if fitting or not fitted:
            return _Fit(fitted, fitting)
        if too_many:
            return _Fit(fitted, 0, ONE_REPLICA_PER_CONTAINER(name=min(too_many)))
        return _Fit(fitted, 0, NO_NODE_WOULD_FIT(request=[f"{n} of {name}" for name, n in future.items()]))

    def _usable_by(self, spec: PodSpec, requests: dict[str, int]) -> list[tuple[_Offering, int]]:
        """Each kind of offering that the pod may use, with its number of nodes.

        This may walk every node, so the answer is kept for the many workloads that are placed alike.
        """
        placement = (spec.node_name, spec.node_selector, spec.affinity, spec.tolerations, sorted(requests))
        key = msgspec.json.encode(placement)
        if key not in self._usable:
            alike = defaultdict(list)
            for offering in map(self._offerings.__getitem__, sorted(self._index.candidates(spec))):
                if not offering.is_unknown and _may_use(spec, offering.node, requests):
                    alike[offering.likeness].append(offering)
            self._usable[key] = [(members[0], len(members)) for members in alike.values()]
        return self._usable[key]

    def describe(
        self, not_seen: Iterable[str] = (), karpenter_nodes: Collection[str] = ()
    ) -> PreflightDocument:
        groups = [group for group in self._groups.values() if group.nodes]
        before: Counter[str] = Counter()
        resources: dict[str, ForecastResource] = defaultdict(ForecastResource)
        for group in groups:
            for node in group.nodes:
                before.update(self._offerings[node.name].before)
            for name, resource in group.forecast.plan.resources.items():
                entry = resources[name]
                entry.capacity += resource.capacity * len(group.nodes)
                entry.healthy += resource.healthy * len(group.nodes)
                entry.devices += [f"{n.name}/{o.unit.index}" for n in group.nodes for o in resource.offers]
                if resource.base:
                    entry.alias_of = resource.base
        warnings = _by_reason(groups, _warnings) + self._quota_warnings
        warnings += self._neighbour_warnings(groups, before.keys(), karpenter_nodes)
        return PreflightDocument(
            resources=dict(sorted(resources.items())),
            before={name: PresentResource(count) for name, count in sorted(before.items())},
            groups=[self._describe_group(group) for group in sorted(groups, key=lambda g: -len(g.nodes))],
            stranded=[StrandedWorkload(*key, **why.as_dict()) for key, why in sorted(self._stranded.items())],
            quotas=self._quotas,
            handovers=self._waits,
            refused=[NodesReason(nodes, **reason.as_dict()) for reason, nodes in self._refused.items()],
            unjudged=[NodesReason(nodes, **reason.as_dict()) for reason, nodes in self._unjudged.items()],
            assumptions=_by_reason(groups, lambda group: group.forecast.assumptions)
            + [NodesReason([], **reason.as_dict()) for reason in sorted(self._assumptions)],
            warning_details=warnings,
            warnings=[warning.message for warning in warnings],
            not_seen=list(not_seen),
        )

    def _neighbour_warnings(
        self, groups: list[_NodeGroup], offered_before: Collection[str], karpenter_nodes: Collection[str]
    ) -> list[NodesReason]:
        nodes: dict[Reason, list[str]] = defaultdict(list)
        asked_for = set(self._aliases)
        for group in groups:
            real = sorted({o.resource for o in group.forecast.plan.offers if o.resource and o.unit.gpu})
            asked_for.update(name for name in real if name not in offered_before)
            for node in group.nodes:
                for reason in neighbours.driver_upgrade_warnings(real, node):
                    nodes[reason].append(node.name)
        for reason in neighbours.karpenter_warnings(asked_for, karpenter_nodes):
            nodes[reason] = list(karpenter_nodes)
        return [NodesReason(sorted(names), **reason.as_dict()) for reason, names in nodes.items()]

    def _describe_group(self, group: _NodeGroup) -> EqualNodes:
        offering = self._offerings[group.nodes[0].name]
        return EqualNodes(
            nodes=[node.name for node in group.nodes],
            config_key=group.key or None,
            gpus=[GroupGpus(each.product, each.profile, each.devices) for each in group.inventory.groups],
            before=offering.before,
            after=offering.after,
        )


def _unused(quota: ResourceQuota) -> ResourceQuota:
    return ResourceQuota(quota.metadata, quota.spec)


def _may_use(spec: PodSpec, node: ApiNode, requests: dict[str, int]) -> bool:
    # Admission adds tolerations for the requested names to a pod, and never to its template.
    taints = [t for t in scheduling.untolerated_taints(spec, node) if t.key not in (STOCK_NAME, *requests)]
    return not taints and scheduling.selects(spec, node) and spec.node_name in (None, "", node.name)


def _room(capacity: dict[str, int], requests: dict[str, int]) -> int:
    return min(capacity.get(name, 0) // count for name, count in requests.items())


def _pods_that_fit(nodes_by_room: Counter[int], *, one_per_node: bool) -> int:
    return sum(nodes * (min(room, 1) if one_per_node else room) for room, nodes in nodes_by_room.items())


def _warnings(group: _NodeGroup) -> list[Reason]:
    return [notice.text for notice in group.forecast.plan.notices if notice.level == "warning"]


def _by_reason(
    groups: list[_NodeGroup], reasons_of: Callable[[_NodeGroup], list[Reason]]
) -> list[NodesReason]:
    nodes: dict[Reason, list[str]] = defaultdict(list)
    for group in groups:
        for reason in reasons_of(group):
            nodes[reason] += [node.name for node in group.nodes]
    return [NodesReason(sorted(names), **reason.as_dict()) for reason, names in nodes.items()]
