"""This module finds why no node has GPUs for a pod, and what would change that.

The scheduler says only "Insufficient nvidia.com/gpu". This narrows the nodes down as it does, and then asks
the remaining nodes' published status where their GPUs are. Each finding's advice is its cure.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from nvdp.fleet.census import partial_aliases
from nvdp.fleet.census.resource_names import ResourceNames, nearest
from nvdp.fleet.explain import missing_names
from nvdp.fleet.explain.findings import Finding, finding, listed
from nvdp.fleet.explain.view import ClusterView, gpu_requests
from nvdp.kube import annotation, scheduling
from nvdp.kube.objects import ApiNode, PodSpec
from nvdp.kube.published import WithheldDevice
from nvdp.model import State
from nvdp.support.reasons import ReasonType

NAME_NOT_OFFERED = ReasonType(
    "NameNotOffered",
    "no node offers {name}; {hint}",
    "Ask for a name that is offered, or have a node offer this one. An autoscaler may yet add such a node.",
)
ALIAS_WITHHELD = ReasonType(
    "AliasWithheld",
    "on {nodes}: {message}",
    "The node has such cards beside others. The message says what an operator can change to offer the alias.",
)
ALIAS_CARD_TAKEN = ReasonType(
    "AliasCardTaken",
    "on {nodes}, {taken} of the {capacity} devices with {name} are held by pods that did not ask for it",
    "On a node with two models, a pod that names none may get either, and a pod with the alias cannot "
    "preempt it. Wait for it to end, or have it name a model. `nvdp status --on NODE` shows who has each "
    "card.",
)
ALIAS_PAUSED = ReasonType(
    "AliasPaused",
    "on {nodes}: {message}",
    "nvdp must see a node's pods to choose their cards. The alias returns by itself once it does.",
)
TOO_MANY_FOR_ONE_NODE = ReasonType(
    "TooManyForOneNode",
    "it asks for {count} of {name}, and the largest node has {most}",
    "A pod's GPUs all come from one node. Ask for fewer, or split the work over several pods.",
)
NAMES_APART = ReasonType(
    "NamesApart",
    "no single node has enough of all of {names}",
    "A pod's GPUs all come from one node. Ask for names that stand on the same nodes.",
)
SELECTOR_EXCLUDES_NODES = ReasonType(
    "SelectorExcludesNodes",
    "its node selector ({selector}) rules out {nodes}",
    "Loosen the pod's `nodeSelector` or node affinity, or label the nodes.",
)
TAINT_NOT_TOLERATED = ReasonType(
    "TaintNotTolerated",
    "it does not tolerate the taint {taint} of {nodes}",
    "Add that toleration to the pod, or take the taint off.",
)
NODE_UNSCHEDULABLE = ReasonType(
    "NodeUnschedulable",
    "no pod is placed on a node that is {state}: {nodes}",
    "An operator must bring the node back, or run `kubectl uncordon`.",
)
WAITS_FOR_HANDOVER = ReasonType(
    "WaitsForHandover",
    "{name} is not on offer yet from {devices}: {message}",
    "The GPU changes its name, sharing or layout once its present holders let go. Wait, or end them.",
)
BLOCKED_BY_FAULT = ReasonType(
    "BlockedByFault",
    "a fault has taken {devices} out of {name}: {message}",
    "An operator must reset or replace the GPU. `nvdp health clear` makes the node forget a fault.",
)
BLOCKED_BY_CORDON = ReasonType(
    "BlockedByCordon",
    "an operator has taken {devices} out of {name}: {message}",
    "An operator puts it back with `nvdp uncordon` on that node.",
)
BLOCKED_BY_NODE_SETUP = ReasonType(
    "BlockedByNodeSetup",
    "{name} is not on offer from {devices}: {message}",
    "An operator must mend the node. `nvdp status --cluster` lists all such nodes.",
)
DEVICES_WITHDRAWN = ReasonType(
    "DevicesWithdrawn",
    "some of {name} is not allocatable on {nodes}, and {cause}",
    "The plugin may be down, or withholding GPUs. See `nvdp status` for that node.",
)
CLUSTER_FULL = ReasonType(
    "ClusterFull",
    "it needs {count} of {name} on one node; on {nodes}, {used} of {healthy} are in use, "
    "and the most free on one node is {most_free}",
    "Wait for a pod to end, ask for fewer, or add nodes. `nvdp usage` shows who has the GPUs.",
)
GPUS_ARE_FREE = ReasonType(
    "GpusAreFree",
    "there are enough free GPUs for it on {nodes}",
    "If it stays Pending, something else is in the way, such as CPU, memory, a volume or affinity between "
    "pods. The scheduler's message names it.",
)
GPUS_MAY_BE_IN_USE = ReasonType(
    "GpusMayBeInUse",
    "there are enough healthy GPUs for it on {nodes}, but other pods may hold them",
    'If the scheduler says "Insufficient", they are in use: wait for a pod to end.',
)
_BLOCKED_BY_STATE: dict[str, ReasonType] = {
    State.WAITING: WAITS_FOR_HANDOVER,
    State.UNHEALTHY: BLOCKED_BY_FAULT,
    State.CORDONED: BLOCKED_BY_CORDON,
}


def explain_placement(spec: PodSpec, cluster: ClusterView) -> list[Finding]:
    if cluster.nodes is None:
        return []
    requests = gpu_requests(spec, cluster.names)
    capacities = {node.name: capacity_of(node) for node in cluster.nodes}
    selected = [node for node in cluster.nodes if scheduling.selects(spec, node)]
    unserved = [node for node in selected if missing_names.is_unserved(node, cluster.names)]
    no_plugin = list(missing_names.unserved(unserved))
    layouts = [each for name in requests for each in missing_names.layouts(name, selected)]
    coming = {each.reason.facts["name"] for each in layouts if each.reason.facts.get("may") == "will"}
    coming.update(name for name in requests for node in unserved if missing_names.has_offered(node, name))
    if findings := list(_beyond_any_node(requests, capacities, cluster.nodes, cluster.names)):
        # A name that is on its way is no slip of the pod's.
        excused = [(NAME_NOT_OFFERED.code, name) for name in coming]
        slips = [
            each for each in findings if (each.reason.code, each.reason.facts.get("name")) not in excused
        ]
        return slips + no_plugin + layouts
    large_enough = [
        node
        for node in cluster.nodes
        if all(capacities[node.name].get(name, 0) >= count for name, count in requests.items())
    ]
    if not large_enough:
        return [finding(NAMES_APART, names=sorted(requests)), *no_plugin, *layouts]
    eligible, exclusions = _eligible_nodes(spec, large_enough)

    def has_room(node: ApiNode) -> bool:
        return all(_free(node, name, cluster) >= count for name, count in requests.items())

    with_room = [node.name for node in eligible if has_room(node)]
    if with_room and cluster.requested is not None:
        return [finding(GPUS_ARE_FREE, nodes=listed(with_room))]
    eligible = [node for node in eligible if not missing_names.is_unserved(node, cluster.names)]
    findings = [*withheld_gpus(requests, eligible, cluster), *taken_cards(requests, eligible, cluster)]
    if with_room:
        findings.append(finding(GPUS_MAY_BE_IN_USE, nodes=listed(with_room)))
    else:
        findings += _gpus_in_use(requests, eligible, cluster)
    # Where GPUs are merely full, a layout that only may bring the name says nothing worth reading.
    layouts = [each for each in layouts if each.reason.facts.get("may") != "may"]
    return findings + no_plugin + layouts + exclusions


def capacity_of(node: ApiNode) -> dict[str, int]:
    """The daemon publishes a new name before the kubelet does."""
    capacity = {name: int(count) for name, count in node.status.capacity.items()}
    if status := annotation.read(node).current:
        for name, resource in status.resources.items():
            capacity[name] = max(resource.capacity, capacity.get(name, 0))
    return capacity


def _beyond_any_node(
    requests: dict[str, int],
    capacities: dict[str, dict[str, int]],
    nodes: list[ApiNode],
    names: ResourceNames,
) -> Iterator[Finding]:
    offered = {name for capacity in capacities.values() for name, count in capacity.items() if count}
    gpu_names = sorted(filter(names.is_gpu, offered))
    for name, count in requests.items():
        most = max((capacity.get(name, 0) for capacity in capacities.values()), default=0)
        if not most:
            guess = nearest(name, set(gpu_names) - requests.keys())
            hint = (
                f"the nearest name is {guess}"
                if guess
                else f"the names are: {', '.join(gpu_names) or 'none'}"
            )
            yield finding(NAME_NOT_OFFERED, name=name, nearest=guess, hint=hint)
            yield from _withheld_alias(name, nodes)
        elif most < count:
            yield finding(TOO_MANY_FOR_ONE_NODE, name=name, count=count, most=most)


def _withheld_alias(alias: str, nodes: list[ApiNode]) -> Iterator[Finding]:
    for message, node_names in partial_aliases.unoffered(nodes).get(alias, {}).items():
        yield finding(ALIAS_WITHHELD, nodes=listed(node_names), message=message)


def _eligible_nodes(spec: PodSpec, nodes: list[ApiNode]) -> tuple[list[ApiNode], list[Finding]]:
    """The nodes that the pod may use, and why it may not use the others."""
    eligible = []
    unselected = []
    by_taint = defaultdict(list)
    by_state = defaultdict(list)
    for node in nodes:
        if not scheduling.selects(spec, node):
            unselected.append(node.name)
        elif not node.takes_pods:
            by_state["not ready" if node.is_down else "cordoned"].append(node.name)
        elif taints := scheduling.untolerated_taints(spec, node):
            for taint in taints:
                by_taint[str(taint)].append(node.name)
        else:
            eligible.append(node)
    findings = [
        finding(NODE_UNSCHEDULABLE, state=state, nodes=listed(names)) for state, names in by_state.items()
    ]
    findings += [
        finding(TAINT_NOT_TOLERATED, taint=taint, nodes=listed(names)) for taint, names in by_taint.items()
    ]
    if unselected:
        selector = scheduling.describe_selector(spec)
        findings.append(finding(SELECTOR_EXCLUDES_NODES, selector=selector, nodes=listed(unselected)))
    return eligible, findings


def withheld_gpus(requests: dict[str, int], nodes: list[ApiNode], cluster: ClusterView) -> Iterator[Finding]:
    names = cluster.names
    for name in sorted({names.base_of(name) or name for name in requests}):
        withheld: dict[ReasonType, list[tuple[str, WithheldDevice]]] = defaultdict(list)
        unexplained = defaultdict(list)
        for node in nodes:
            publication = annotation.read(node)
            devices = publication.current.withheld if publication.current else ()
            devices = tuple(device for device in devices if device.resource == name)
            for device in _in_the_way(devices, requests, node, cluster):
                withheld[_BLOCKED_BY_STATE.get(device.state, BLOCKED_BY_NODE_SETUP)].append(
                    (node.name, device)
                )
            if not devices and node.status.allocatable.get(name, 0) < capacity_of(node).get(name, 0):
                unexplained[publication.problem or "its status names no cause"].append(node.name)
        for reason_type, entries in withheld.items():
            yield finding(
                reason_type,
                name=name,
                devices=listed(f"GPU {device.index} of {node}" for node, device in entries),
                message="; ".join(listed({device.message for _, device in entries})),
                waits_for=sorted({pod for _, device in entries for pod in device.waits_for}),
            )
        for cause, node_names in unexplained.items():
            yield finding(DEVICES_WITHDRAWN, name=name, nodes=listed(node_names), cause=cause)


def _in_the_way(
    devices: Iterable[WithheldDevice], requests: dict[str, int], node: ApiNode, cluster: ClusterView
) -> Iterator[WithheldDevice]:
    """A device of another model is not, unless its holder leaves the base short."""
    asked = [alias for name, alias in partial_aliases.on(node, cluster.names).items() if name in requests]
    for device in devices:
        base = device.resource or ""
        carriers = [index for alias in asked if alias.base == base for index in alias.carriers]
        if not carriers or device.index in carriers or _free(node, base, cluster) < requests.get(base, 0):
            yield device


def taken_cards(requests: dict[str, int], nodes: list[ApiNode], cluster: ClusterView) -> Iterator[Finding]:
    for name, count in requests.items():
        short = {
            node.name: alias
            for node in nodes
            if _free(node, name, cluster) < count
            and (alias := partial_aliases.on(node, cluster.names).get(name))
        }
        if taken := {node: alias for node, alias in short.items() if alias.taken}:
            yield finding(
                ALIAS_CARD_TAKEN,
                name=name,
                nodes=listed(taken),
                taken=sum(alias.taken for alias in taken.values()),
                capacity=sum(alias.capacity for alias in taken.values()),
            )
        for message in sorted({alias.blindness for alias in short.values() if alias.blindness}):
            blind = (node for node, alias in short.items() if alias.blindness == message)
            yield finding(ALIAS_PAUSED, nodes=listed(blind), message=message)


def _gpus_in_use(requests: dict[str, int], nodes: list[ApiNode], cluster: ClusterView) -> Iterator[Finding]:
    for name, count in requests.items():
        short = [node for node in nodes if _free(node, name, cluster) < count]
        if (base := cluster.names.base_of(name)) and base in requests:
            # The base's finding covers its alias, except where the node's free GPUs are of another model.
            short = [node for node in short if _free(node, base, cluster) >= requests[base]]
        healthy = sum(node.status.allocatable.get(name, 0) for node in short)
        if used := healthy - sum(_free(node, name, cluster) for node in short):
            yield finding(
                CLUSTER_FULL,
                name=name,
                count=count,
                nodes=listed(node.name for node in short),
                used=used,
                healthy=healthy,
                most_free=max(_free(node, name, cluster) for node in short),
            )


def _free(node: ApiNode, name: str, cluster: ClusterView) -> int:
    requested = (cluster.requested or {}).get(node.name, Counter())
    return max(node.status.allocatable.get(name, 0) - requested[name], 0)
