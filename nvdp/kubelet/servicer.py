"""The five DevicePlugin calls of one resource. They read the plan and never touch the driver."""

import logging
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

import grpc

from nvdp.kubelet.plan_store import PlanStore
from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from nvdp.model import Resource
from nvdp.planning.allocation import BadRequest, Withheld
from nvdp.planning.preference import prefer

log = logging.getLogger(__name__)
OnCall = Callable[[str, str, str, float], None]  # resource, method, status code, seconds
OPTIONS = api.DevicePluginOptions(get_preferred_allocation_available=True)


class DevicePluginServicer:
    """Lives as long as one socket does."""

    def __init__(
        self, resource: Resource, desk: PlanStore, on_call: OnCall, on_streams: Callable[[], None]
    ) -> None:
        self._name, self._desk, self._on_call, self._on_streams = resource.name, desk, on_call, on_streams
        self._changed = threading.Condition()
        self._resource, self._revision, self._last = resource, 0, False
        self.streams_opened = self.streams_open = 0

    def send(self, resource: Resource, *, last: bool = False) -> None:
        with self._changed:
            self._resource, self._last = resource, last
            self._revision += 1
            self._changed.notify_all()

    def method(self, name: str) -> Callable[..., Any]:
        if name == "ListAndWatch":
            return self._list_and_watch
        answers: dict[str, Callable[[Any], Any]] = {
            "GetDevicePluginOptions": lambda _: OPTIONS,
            "GetPreferredAllocation": self._prefer,
            "Allocate": self._allocate,
            "PreStartContainer": lambda _: api.PreStartContainerResponse(),
        }
        answer = answers[name]

        def timed(request: Any, context: grpc.ServicerContext) -> Any:
            began, code = time.perf_counter(), "UNKNOWN"
            try:
                response, code = answer(request), "OK"
                return response
            except (BadRequest, Withheld) as refusal:
                code = "INVALID_ARGUMENT" if isinstance(refusal, BadRequest) else "FAILED_PRECONDITION"
                log.warning("refused an allocation: %s", refusal)
                context.abort(grpc.StatusCode[code], str(refusal))
            finally:
                self._on_call(self._name, name, code, time.perf_counter() - began)

        return timed

    def _prefer(self, request: api.PreferredAllocationRequest) -> api.PreferredAllocationResponse:
        response = api.PreferredAllocationResponse()
        for each in request.container_requests:
            offered = each.available_deviceIDs, each.must_include_deviceIDs, each.allocation_size
            response.container_responses.add(deviceIDs=prefer(self._desk.plan, self._name, *offered))
        return response

    def _allocate(self, request: api.AllocateRequest) -> api.AllocateResponse:
        response = api.AllocateResponse()
        for answer in self._desk.allocate(self._name, [r.devices_ids[:] for r in request.container_requests]):
            each = response.container_responses.add(envs=answer.envs, annotations=answer.annotations)
            for inside, outside in answer.mounts.items():
                each.mounts.add(container_path=inside, host_path=outside)
            for inside, outside in answer.devices.items():
                each.devices.add(container_path=inside, host_path=outside, permissions="rw")
            for name in answer.cdi_devices:
                each.cdi_devices.add(name=name)
        return response

    def _list_and_watch(
        self, _: api.Empty, context: grpc.ServicerContext
    ) -> Iterator[api.ListAndWatchResponse]:
        ended, sent, last = False, -1, False

        def end() -> None:
            nonlocal ended
            with self._changed:
                ended = True
                self.streams_open -= 1
                self._changed.notify_all()
            self._on_streams()

        with self._changed:
            self.streams_open += 1
            self.streams_opened += 1
        if not context.add_callback(end):
            end()
        self._on_streams()
        while not last:
            with self._changed:
                while not ended and self._revision == sent:
                    self._changed.wait()
                resource, sent, last = self._resource, self._revision, self._last
            if ended:
                return
            yield _device_list(resource)


def _device_list(resource: Resource) -> api.ListAndWatchResponse:
    response = api.ListAndWatchResponse()
    add = response.devices.add
    for device_id, healthy, numa in resource.devices():
        device = add(ID=device_id, health="Healthy" if healthy else "Unhealthy")
        for node in numa:
            device.topology.nodes.add(ID=node)
    return response
