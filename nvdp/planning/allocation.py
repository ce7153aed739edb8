"""This module decides how containers are told of their devices, and answers Allocate accordingly.

The answer is a pure function of the plan, so admission never waits on the driver.
"""

import posixpath
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from nvdp.model import (
    BASE_ANNOTATION,
    Claim,
    Delivery,
    Offer,
    Plan,
    Sharing,
    State,
    Unit,
    as_uuid,
    token_number,
    uuid_of,
)
from nvdp.planning.facts import Cdi, Facts
from nvdp.planning.steps.draft import Draft
from nvdp.planning.steps.sharing import is_mps
from nvdp.support.errors import quoted
from nvdp.support.reasons import Reason, ReasonType

ONE_RESOURCE_PER_CONTAINER = ReasonType(
    "OneResourcePerContainer",
    "a container that asks for two of this node's resources gets the GPUs of only one, because {why}; "
    "deviceListStrategy cdi-cri or volume-mounts also cures that",
    "The kubelet keeps only one resource's `NVIDIA_VISIBLE_DEVICES`. Containers that ask for one resource, "
    "with or without an alias, are not affected.",
)
NO_CDI_NAME = ReasonType(
    "NoCdiName",
    "{problem}",
    "Under a CDI strategy a GPU is offered only once a CDI spec on the node gives it, since a container "
    "could not start otherwise. The message says what keeps the spec from being written.",
)

_MOUNT_ROOT = "/var/run/nvidia-container-devices"
_PENDING_HOLDER = "a pod being admitted"


class BadRequest(Exception):
    """The request can never succeed."""


class Withheld(Exception):
    """The plan does not offer this device now."""


@dataclass
class Allocation:
    claims: list[Claim]
    envs: dict[str, str] = field(default_factory=dict)
    mounts: dict[str, str] = field(default_factory=dict)  # host path by container path
    devices: dict[str, str] = field(default_factory=dict)  # likewise
    annotations: dict[str, str] = field(default_factory=dict)
    cdi_devices: list[str] = field(default_factory=list)


def delivery_for(draft: Draft, facts: Facts) -> Delivery:
    flags = facts.settings.flags
    # Each gives containers its variable. Under CDI they also get that class of devices.
    switches = {"NVIDIA_GDRCOPY": flags.gdrcopy, "NVIDIA_GDS": flags.gds, "NVIDIA_MOFED": flags.mofed}
    cdi = facts.cdi or Cdi()
    channels = [channel for channel in flags.imex_channels if channel not in facts.missing_channels]
    return Delivery(
        strategies=flags.list_strategies,
        by_index=flags.id_strategy == "index",
        device_specs=_passes_device_specs(draft, facts),
        dev_root=flags.host_dev_root,
        control_nodes=facts.node.control_nodes,
        envs={name: "enabled" for name, enabled in switches.items() if enabled},
        channels=tuple(map(Unit.channel, channels)),
        cdi_names=cdi.names,
        cdi_extras=cdi.extras,
        cdi_prefix=flags.cdi_annotation_prefix,
        mps_root=flags.mps_root,
        packed=flags.allocation_policy == "packed",
        memory_limits=_limited_kinds(facts),
    )


def _limited_kinds(facts: Facts) -> frozenset[Sharing]:
    """`auto` leaves MPS to its own limit, since its server may kill a client that is above its request."""
    wanted = facts.settings.flags.memory_limits
    if wanted == "on":
        return frozenset({Sharing.TIME_SLICING, Sharing.MPS})
    return frozenset({Sharing.TIME_SLICING} if wanted == "auto" and facts.node.limits_memory else ())


def _passes_device_specs(draft: Draft, facts: Facts) -> bool:
    # The kubelet keeps one resource's NVIDIA_VISIBLE_DEVICES, but every resource's device nodes.
    flags = facts.settings.flags
    gpu_resources = {offer.resource for offer in draft.offers if offer.resource and offer.unit.gpu}
    needed = len(gpu_resources) > 1 and flags.list_strategies == ("envvar",)
    if flags.pass_device_specs is None:
        passes = needed and facts.node.nodes_on_host
        why = "the device nodes were not found on the host (see nvidiaDevRoot)"
    else:
        passes = flags.pass_device_specs
        why = "passDeviceSpecs is off"
    if needed and not passes:
        draft.warn(ONE_RESOURCE_PER_CONTAINER(why=why))
    return passes


def require_cdi(draft: Draft, facts: Facts) -> None:
    def unresolved(offer: Offer) -> Reason | None:
        if facts.cdi is None or offer.unit.gpu is None or offer.unit.uuid in facts.cdi.names:
            return None
        return NO_CDI_NAME(problem=facts.cdi.problem)

    if facts.settings.flags.uses_cdi:
        draft.withhold(State.UNAVAILABLE, unresolved)


def base_annotation(alias: str) -> str:
    """The key under which the answer for an alias names its base. A container may hold several aliases."""
    return BASE_ANNOTATION + sha256(alias.encode()).hexdigest()[:16]


def allocate(plan: Plan, resource: str, device_ids: Sequence[str]) -> Allocation:
    """What one container gets for the device IDs that the kubelet chose."""
    planned = plan.resources.get(resource)
    if planned and planned.base:
        return _allocate_tokens(resource, planned.base, device_ids)
    delivery = plan.delivery
    by_uuid = planned.by_uuid if planned else {}
    channels = tuple(int(channel.index) for channel in delivery.channels)
    offers: dict[str, Offer] = {}
    claims = []
    for device_id in device_ids:
        uuid = uuid_of(device_id)
        offer = by_uuid.get(uuid)
        if offer is None or not offer.has(device_id):
            raise _unknown_device(resource, device_id)
        if offer.state is not State.OFFERED:
            raise Withheld(f"device {device_id} of {resource} is withheld ({offer.state}): {offer.reason}")
        offers[uuid] = offer
        along = channels if offer.unit.gpu else ()
        claims.append(Claim(resource, device_id, _PENDING_HOLDER, mps=is_mps(offer), channels=along))
    if len(claims) > 1 and any(offer.one_per_request for offer in offers.values()):
        raise BadRequest(
            f"{resource} is shared and failRequestsGreaterThanOne is on: ask for 1, not {len(claims)}"
        )

    allocation = Allocation(claims)
    units = [offer.unit for offer in offers.values()]
    if gpus := [unit for unit in units if unit.gpu]:
        _add_gpus(allocation, delivery, resource, gpus)
    else:
        # A domain's channel goes as a device node alone: that merges with any other resource's answer.
        _add_nodes(allocation, delivery, [node for unit in units for node in unit.nodes])
    if mib := _memory_limit_mib(delivery, offers, device_ids):
        # With a request, memory would stay booked in the parent cgroups after the container has gone.
        allocation.envs |= {"NVIDIA_GPU_MEMORY_REQUEST": "0", "NVIDIA_GPU_MEMORY_LIMIT": str(mib)}
    if any(map(is_mps, offers.values())):
        pipe = f"/mps/{resource}/pipe"
        allocation.envs["CUDA_MPS_PIPE_DIRECTORY"] = pipe
        # A daemon has one limit of threads, which suits the card with fewest replicas. A client can lower it.
        threads = min(offer.threads or 100 // offer.replicas for offer in offers.values())
        if (daemon := plan.mps_daemons.get(resource)) and threads < daemon.thread_percentage:
            allocation.envs["CUDA_MPS_ACTIVE_THREAD_PERCENTAGE"] = str(threads)
        allocation.mounts[pipe] = posixpath.join(delivery.mps_root, resource, "pipe")
        allocation.mounts["/dev/shm"] = posixpath.join(delivery.mps_root, "shm")
    return allocation


def _memory_limit_mib(delivery: Delivery, offers: dict[str, Offer], device_ids: Sequence[str]) -> int | None:
    """One limit holds on each of a container's GPUs, so it is the largest of its shares."""
    for offer in offers.values():
        if not offer.replica_mib or offer.unit.slice or offer.sharing not in delivery.memory_limits:
            return None
    counts = Counter(map(uuid_of, device_ids))
    mib = max(((offer.replica_mib or 0) * counts[uuid] for uuid, offer in offers.items()), default=0)
    # A limit above a card's memory would fail the container.
    return mib if all(mib <= (offer.unit.memory_mib or 0) for offer in offers.values()) else None


def _allocate_tokens(alias: str, base: str, device_ids: Sequence[str]) -> Allocation:
    """A token delivers nothing, so none is withheld: that would fail a pod, and protect no GPU."""
    for device_id in device_ids:
        if token_number(device_id) is None:
            raise _unknown_device(alias, device_id)
    claims = [Claim(alias, device_id, _PENDING_HOLDER, mps=False, base=base) for device_id in device_ids]
    return Allocation(claims, annotations={base_annotation(alias): base})


def _unknown_device(resource: str, device_id: str) -> BadRequest:
    return BadRequest(f"unknown device {quoted(device_id)}: {resource} does not offer it; see `nvdp status`")


def _add_gpus(allocation: Allocation, delivery: Delivery, resource: str, units: list[Unit]) -> None:
    ids = [unit.driver_index if delivery.by_index else unit.uuid for unit in units]
    channels = [channel.index for channel in delivery.channels]
    allocation.envs |= delivery.envs
    if "envvar" in delivery.strategies:
        allocation.envs["NVIDIA_VISIBLE_DEVICES"] = ",".join(ids)
        if channels:
            allocation.envs["NVIDIA_IMEX_CHANNELS"] = ",".join(channels)
    if "volume-mounts" in delivery.strategies:
        allocation.envs["NVIDIA_VISIBLE_DEVICES"] = _MOUNT_ROOT
        for name in (*ids, *(f"imex/{channel}" for channel in channels)):
            allocation.mounts[f"{_MOUNT_ROOT}/{name}"] = "/dev/null"
    cdi_strategies = [strategy for strategy in delivery.strategies if strategy.startswith("cdi-")]
    if cdi_strategies:
        _add_cdi(allocation, delivery, resource, units)
    if delivery.device_specs and len(cdi_strategies) < len(delivery.strategies):
        nodes = [node for unit in (*units, *delivery.channels) for node in unit.nodes]
        _add_nodes(allocation, delivery, [*delivery.control_nodes, *nodes])


def _add_cdi(allocation: Allocation, delivery: Delivery, resource: str, units: list[Unit]) -> None:
    known = delivery.cdi_names
    names = [known[unit.uuid] for unit in (*units, *delivery.channels) if unit.uuid in known]
    names += delivery.cdi_extras
    nameless = [channel for channel in delivery.channels if channel.uuid not in known]
    _add_nodes(allocation, delivery, [node for channel in nameless for node in channel.nodes])
    if "cdi-cri" in delivery.strategies:
        allocation.cdi_devices = names
    if "cdi-annotations" in delivery.strategies:
        # The kubelet keeps one value for a key, so each resource needs a key of its own.
        unique = as_uuid(sha256(" ".join((resource, *names)).encode()).hexdigest())
        allocation.annotations[f"{delivery.cdi_prefix}nvidia-device-plugin_{unique}"] = ",".join(names)


def _add_nodes(allocation: Allocation, delivery: Delivery, nodes: list[str]) -> None:
    for node in nodes:
        allocation.devices[node] = delivery.dev_root.rstrip("/") + node
