"""What a container gets for the device IDs that the kubelet chose: a pure function of the plan."""

import posixpath
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256

from nvdp.model import Claim, Delivery, Offer, Plan, State, Unit, as_uuid, uuid_of
from nvdp.planning.sharing import is_mps
from nvdp.support.errors import quoted

_MOUNT_ROOT = "/var/run/nvidia-container-devices"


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


def allocate(plan: Plan, resource: str, device_ids: Sequence[str]) -> Allocation:
    offers = [_offer_of(plan, resource, device_id) for device_id in device_ids]
    if len(offers) > 1 and any(offer.one_per_request for offer in offers):
        raise BadRequest(
            f"{resource} is shared and failRequestsGreaterThanOne is on: ask for 1, not {len(offers)}"
        )
    how = plan.delivery
    units = list({offer.unit.uuid: offer.unit for offer in offers}.values())
    gpus = [unit for unit in units if unit.gpu]
    channels = tuple(int(channel.index) for channel in how.channels) if gpus else ()
    allocation = Allocation(
        [
            Claim(resource, device_id, "a pod being admitted", mps=is_mps(offer), channels=channels)
            for device_id, offer in zip(device_ids, offers, strict=True)
        ]
    )
    # A domain's channel goes as a device node alone: that merges with any other resource's answer.
    _add_nodes(allocation, how, [node for unit in units if not unit.gpu for node in unit.nodes])
    if gpus:
        _add_gpus(allocation, how, resource, gpus)
    if any(map(is_mps, offers)):
        pipe = f"/mps/{resource}/pipe"
        allocation.envs["CUDA_MPS_PIPE_DIRECTORY"] = pipe
        allocation.mounts[pipe] = posixpath.join(how.mps_root, resource, "pipe")
        allocation.mounts["/dev/shm"] = posixpath.join(how.mps_root, "shm")
    return allocation


def _offer_of(plan: Plan, name: str, device_id: str) -> Offer:
    resource = plan.resources.get(name)
    offer = resource.by_uuid.get(uuid_of(device_id)) if resource else None
    if offer is None or not offer.has(device_id):
        raise BadRequest(f"unknown device {quoted(device_id)}: {name} does not offer it; see `nvdp status`")
    if offer.state is not State.OFFERED:
        raise Withheld(f"device {device_id} of {name} is withheld ({offer.state}): {offer.reason}")
    return offer


def _add_gpus(allocation: Allocation, how: Delivery, resource: str, units: list[Unit]) -> None:
    ids = [unit.index if how.by_index else unit.uuid for unit in units]
    channels = [channel.index for channel in how.channels]
    allocation.envs |= how.envs
    if "envvar" in how.strategies:
        allocation.envs["NVIDIA_VISIBLE_DEVICES"] = ",".join(ids)
        if channels:
            allocation.envs["NVIDIA_IMEX_CHANNELS"] = ",".join(channels)
    if "volume-mounts" in how.strategies:
        allocation.envs["NVIDIA_VISIBLE_DEVICES"] = _MOUNT_ROOT
        for name in (*ids, *(f"imex/{channel}" for channel in channels)):
            allocation.mounts[f"{_MOUNT_ROOT}/{name}"] = "/dev/null"
    cdi_strategies = [strategy for strategy in how.strategies if strategy.startswith("cdi-")]
    if cdi_strategies:
        _add_cdi(allocation, how, resource, units)
    if how.device_specs and len(cdi_strategies) < len(how.strategies):
        nodes = [node for unit in (*units, *how.channels) for node in unit.nodes]
        _add_nodes(allocation, how, [*how.control_nodes, *nodes])


def _add_cdi(allocation: Allocation, how: Delivery, resource: str, units: list[Unit]) -> None:
    names = [how.cdi_names[unit.uuid] for unit in (*units, *how.channels) if unit.uuid in how.cdi_names]
    names += how.cdi_extras
    nameless = [channel for channel in how.channels if channel.uuid not in how.cdi_names]
    _add_nodes(allocation, how, [node for channel in nameless for node in channel.nodes])
    if "cdi-cri" in how.strategies:
        allocation.cdi_devices = names
    if "cdi-annotations" in how.strategies:
        # The kubelet keeps one value for a key, so each resource needs a key of its own.
        own = as_uuid(sha256(" ".join((resource, *names)).encode()).hexdigest())
        allocation.annotations[f"{how.cdi_prefix}nvidia-device-plugin_{own}"] = ",".join(names)


def _add_nodes(allocation: Allocation, how: Delivery, nodes: list[str]) -> None:
    for node in nodes:
        allocation.devices[node] = how.dev_root.rstrip("/") + node
