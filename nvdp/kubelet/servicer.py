"""This module answers the five calls that the kubelet makes to a device plugin.

The kubelet admits no other pod during two of them. So the answers come from the plan in force, and never wait
for the driver.
"""

import logging
import threading
import time
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from functools import lru_cache, partial
from pathlib import Path
from typing import NamedTuple, NoReturn

import grpc

from nvdp.kubelet import checkpoint, transport
from nvdp.kubelet.plan_store import PlanStore
from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from nvdp.kubelet.stubs import deviceplugin_pb2_grpc as api_grpc
from nvdp.model import Device, Resource, Tokens
from nvdp.planning.allocation import Allocation, BadRequest, Withheld
from nvdp.planning.holders.allocation_state import KubeletSnapshot, still_held
from nvdp.planning.matching import Choose, NoCardFits
from nvdp.planning.tokens import mismatch

log = logging.getLogger(__name__)
RecordCall = Callable[[str, str, str, float], None]  # resource, method, status code, seconds
# It takes the base and the request, yields while it waits, and returns the answer.
Steer = Callable[[str, Sequence[str], Sequence[str], int], Generator[None, None, list[str]]]
_STEER_POLL_SECONDS = 0.01
_TOKEN_LIST_LOCK = threading.Lock()
_MOST_STREAMS = transport.THREADS // 2  # the kubelet opens one, and Allocate needs a thread too


class ServicerParts(NamedTuple):
    """What the servicers of all resources share."""

    plans: PlanStore
    checkpoint: Path
    record_call: RecordCall
    read_holders: Callable[[], KubeletSnapshot]
    steer: Steer | None = None


def options_for(resource: Resource) -> api.DevicePluginOptions:
    """PreStartContainer keeps a container from starting while nvdp is down, so only an alias asks for it."""
    is_alias = resource.base is not None
    return api.DevicePluginOptions(
        pre_start_required=is_alias, get_preferred_allocation_available=not is_alias
    )


class DevicePluginServicer(api_grpc.DevicePluginServicer):
    """Lives as long as one socket does."""

    def __init__(
        self, resource: Resource, parts: ServicerParts, on_stream_change: Callable[[], None]
    ) -> None:
        self.options = options_for(resource)
        self.streams_open = 0
        self.was_watched = False
        self.delivered: Resource | None = None  # whose list the kubelet was last sent
        self._name = resource.name
        self._parts = parts
        self._on_stream_change = on_stream_change
        self._changed = threading.Condition()
        self._resource = resource
        self._revision = 0
        self._is_last = False

    def send(self, resource: Resource, *, last: bool = False) -> None:
        """Nothing is sent for a name that another plugin has, since it would overwrite that one's list."""
        with self._changed:
            self._resource = resource
            self._is_last = self._is_last or last
            self._revision += 1
            self._changed.notify_all()

    def GetDevicePluginOptions(
        self, request: api.Empty, context: grpc.ServicerContext
    ) -> api.DevicePluginOptions:
        self._record("GetDevicePluginOptions", time.perf_counter())
        return self.options

    def GetPreferredAllocation(
        self, request: api.PreferredAllocationRequest, context: grpc.ServicerContext
    ) -> api.PreferredAllocationResponse:
        began = time.perf_counter()
        steer = self._parts.steer
        choose: Choose = self._choose
        if steer and self._planned().is_steered:
            choose = partial(self._steered, steer, context)
        try:
            chosen = [
                choose(
                    container.available_deviceIDs[:],
                    container.must_include_deviceIDs[:],
                    container.allocation_size,
                )
                for container in request.container_requests
            ]
        except NoCardFits as refusal:
            log.warning("refused a pod: %s", refusal)
            self._refuse(
                "GetPreferredAllocation", began, context, grpc.StatusCode.FAILED_PRECONDITION, str(refusal)
            )
        response = api.PreferredAllocationResponse()
        for device_ids in chosen:
            response.container_responses.add(deviceIDs=device_ids)
        self._record("GetPreferredAllocation", began, chosen)
        return response

    def Allocate(self, request: api.AllocateRequest, context: grpc.ServicerContext) -> api.AllocateResponse:
        began = time.perf_counter()
        requests = [container.devices_ids[:] for container in request.container_requests]
        try:
            allocations = self._parts.plans.allocate(self._name, requests)
        except (BadRequest, Withheld) as refusal:
            log.warning("refused an allocation: %s", refusal)
            is_bad = isinstance(refusal, BadRequest)
            code = grpc.StatusCode.INVALID_ARGUMENT if is_bad else grpc.StatusCode.FAILED_PRECONDITION
            self._refuse("Allocate", began, context, code, str(refusal))
        response = api.AllocateResponse()
        for allocation in allocations:
            _fill(response.container_responses.add(), allocation)
        self._record("Allocate", began, requests)
        return response

    def PreStartContainer(
        self, request: api.PreStartContainerRequest, context: grpc.ServicerContext
    ) -> api.PreStartContainerResponse:
        """Without a readable checkpoint the container starts: a restart must never fail for nvdp's doubts."""
        began = time.perf_counter()
        record = checkpoint.read(self._parts.checkpoint) if self.options.pre_start_required else None
        if record and (
            problem := mismatch(record.claims or (), self._name, request.devices_ids, self._misfits())
        ):
            log.warning("kept a container from starting: %s", problem)
            # An older write may have landed last. A list makes the kubelet write again, before it retries.
            with self._changed:
                self.send(self._resource)
            self._refuse(
                "PreStartContainer", began, context, grpc.StatusCode.FAILED_PRECONDITION, str(problem)
            )
        self._record("PreStartContainer", began, request.devices_ids)
        return api.PreStartContainerResponse()

    def ListAndWatch(
        self, request: api.Empty, context: grpc.ServicerContext
    ) -> Iterator[api.ListAndWatchResponse]:
        log.debug("%s: the kubelet called ListAndWatch", self._name)
        has_ended = False

        def end() -> None:
            nonlocal has_ended
            with self._changed:
                has_ended = True
                self.streams_open -= 1
                self._changed.notify_all()
            self._on_stream_change()

        with self._changed:
            if self.streams_open >= _MOST_STREAMS:
                context.abort(grpc.StatusCode.RESOURCE_EXHAUSTED, "too many ListAndWatch streams are open")
            self.streams_open += 1
            self.was_watched = True
        if not context.add_callback(end):
            end()
        sent_revision = -1
        was_last = False
        while not was_last:
            with self._changed:
                while not has_ended and self._revision == sent_revision:
                    self._changed.wait()
                resource = self._resource
                sent_revision = self._revision
                was_last = self._is_last
            if has_ended:
                return
            if resource.contested:
                continue
            yield _device_list(resource)
            if self.delivered is not resource:
                self.delivered = resource
                self._on_stream_change()

    def _choose(self, available: Sequence[str], required: Sequence[str], size: int) -> list[str]:
        """The kubelet can list a held device as available, if PodResources was asked during its Allocate."""
        plans = self._parts.plans
        choose = plans.chooser(self._name).choose
        chosen = choose(available, required, size)
        if not plans.claims_on(self._name, set(chosen).difference(required)):
            return chosen
        # More often its pod has just ended, and nvdp has yet to notice.
        claims = plans.claims_on(self._name, set(available).difference(required))
        listing = self._parts.read_holders().listing if any(claim.listed for claim in claims) else None
        held = still_held(claims, listing)
        if held.isdisjoint(chosen):
            return chosen
        free = [device_id for device_id in available if device_id not in held]
        return choose(free, required, size) if len({*free, *required}) >= size else chosen

    def _steered(
        self,
        steer: Steer,
        context: grpc.ServicerContext,
        available: Sequence[str],
        required: Sequence[str],
        size: int,
    ) -> list[str]:
        call = steer(self._name, available, required, size)
        try:
            while context.is_active():
                next(call)
                time.sleep(_STEER_POLL_SECONDS)
        except StopIteration as end:
            return list(end.value)
        call.close()  # the kubelet has gone
        return []

    def _planned(self) -> Resource:
        return self._parts.plans.plan.resources.get(self._name) or Resource(self._name)

    def _misfits(self) -> set[str]:
        alias = self._planned()
        base = self._parts.plans.plan.resources.get(alias.base or "")
        return base.by_uuid.keys() - alias.carriers if base and alias.carriers else set()

    def _record(self, method: str, began: float, devices: object = "", code: str = "OK") -> None:
        self._parts.record_call(self._name, method, code, time.perf_counter() - began)
        log.debug("%s: the kubelet called %s: %s %s", self._name, method, code, devices)

    def _refuse(
        self, method: str, began: float, context: grpc.ServicerContext, code: grpc.StatusCode, why: str
    ) -> NoReturn:
        self._record(method, began, code=code.name)
        context.abort(code, str(why))


def _fill(response: api.ContainerAllocateResponse, allocation: Allocation) -> None:
    response.envs.update(allocation.envs)
    if allocation.annotations:
        response.annotations.update(allocation.annotations)
    for container_path, host_path in allocation.mounts.items():
        response.mounts.add(container_path=container_path, host_path=host_path)
    for container_path, host_path in allocation.devices.items():
        response.devices.add(container_path=container_path, host_path=host_path, permissions="rw")
    for name in allocation.cdi_devices:
        response.cdi_devices.add(name=name)


def _device_list(resource: Resource) -> api.ListAndWatchResponse:
    if resource.offers or resource.readmitted:
        return _listed(resource.devices())
    # The aliases of one base mostly have equal lists, and each would take as long to make as the base's.
    with _TOKEN_LIST_LOCK:
        return _token_list(resource.tokens)


@lru_cache(maxsize=4)
def _token_list(tokens: Tokens) -> api.ListAndWatchResponse:
    return _listed(tokens.devices())


def _listed(devices: Iterable[Device]) -> api.ListAndWatchResponse:
    response = api.ListAndWatchResponse()
    add = response.devices.add
    for device in devices:
        entry = add(ID=device.id, health="Healthy" if device.healthy else "Unhealthy")
        for numa_node in device.numa:
            entry.topology.nodes.add(ID=numa_node)
    return response
