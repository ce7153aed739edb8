"""This module joins a sample with the kubelet's claims, into a reading of each container on each device."""

from collections.abc import Iterator, Mapping
from typing import NamedTuple

from nvdp.features.use import holdings
from nvdp.features.use.attribution import Container, Measured, attribute
from nvdp.features.use.holdings import Holding
from nvdp.fleet.top import node_use
from nvdp.hardware.use.samples import DeviceSample, Sample
from nvdp.kube.objects import Pod
from nvdp.model import EMPTY, Plan, State, Unit
from nvdp.planning.facts import Holders
from nvdp.support.reasons import ReasonType


class Inputs(NamedTuple):
    plan: Plan
    holders: Holders
    sample: Sample | None  # None: there is no fresh one
    pods: Mapping[str, Pod] = EMPTY  # the node's, by UID, where the API server gives them


class Reading(NamedTuple):
    unit: Unit
    container: Container
    pod: str  # "namespace/name", or "/UID" where nothing gives the name
    holding: Holding | None
    measured: Measured
    is_unclaimed: bool = False
    is_missed: bool = False  # the sample says nothing of this container, for or against


def readings(inputs: Inputs) -> Iterator[Reading]:
    held = holdings.by_device(inputs.plan, inputs.holders)
    # Another plugin or a DRA driver may give out a GPU that the config leaves out.
    offers = () if inputs.holders.unknown else inputs.plan.offers
    served = {offer.unit.uuid for offer in offers if offer.state is not State.LEFT_OUT}
    sample = inputs.sample or Sample({})
    for unit in inputs.plan.node.units():
        card = sample.cards.get(unit.parent)
        device = card.devices.get(unit.uuid) if card else None
        own = held.get(unit.uuid, [])
        if device is None:
            yield from _missed(unit, own, node_use.NOT_SAMPLED)
        elif not sample.sees_pods:
            yield from _missed(unit, own, node_use.NO_HOST_PID)
        elif device.processes is None:
            yield from _missed(unit, own, node_use.NOT_LISTED)
        else:
            yield from _measured(
                unit, own, device, inputs.pods, is_served=bool({unit.uuid, unit.parent} & served)
            )


def _missed(unit: Unit, held: list[Holding], why: ReasonType) -> Iterator[Reading]:
    for holding in held:
        if holding.is_live:
            yield Reading(
                unit, holding.container, holding.pod, holding, Measured(unknown=why), is_missed=True
            )


def _measured(
    unit: Unit, held: list[Holding], device: DeviceSample, pods: Mapping[str, Pod], *, is_served: bool
) -> Iterator[Reading]:
    without_uid = [holding for holding in held if not holding.container.pod_uid]
    yield from _missed(unit, without_uid, node_use.CONTAINER_UNKNOWN)
    holders = {own.container: own for own in held if own.container.pod_uid and _is_running(own, device)}
    names = {holding.container.pod_uid: holding.pod for holding in held}
    is_mps = any(holding.is_mps for holding in held)
    for container, measured in attribute(device, holders, is_slice=bool(unit.slice), is_mps=is_mps).items():
        pod = pods.get(container.pod_uid)
        name = names.get(container.pod_uid) or (pod.metadata.path if pod else f"/{container.pod_uid}")
        if container in holders:
            yield Reading(unit, container, name, holders[container], measured)
        elif container.pod_uid in names:
            # The kubelet books an init container's devices to the later container that it gives them to.
            is_sidecar = pod and any(other.name == container.name for other in pod.spec.containers)
            yield Reading(unit, container, name, None, measured, is_unclaimed=bool(is_sidecar and is_served))
        elif not without_uid:  # else it may be one of those
            yield Reading(unit, container, name, None, measured, is_unclaimed=is_served)


def _is_running(holding: Holding, device: DeviceSample) -> bool:
    """PodResources lists neither an init container nor a pod that was force-deleted."""
    owners = (process.owner for process in device.processes or ())
    return holding.is_live or any(owner and owner.pod_uid == holding.container.pod_uid for owner in owners)
