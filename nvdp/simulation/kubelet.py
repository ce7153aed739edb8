"""This module is a small kubelet on real sockets, for the demo and the tests, which run without root.

It allocates as the real one does: by resource name and ID, with a checkpoint that is written on allocations
and lists but not when a pod ends.
"""

import base64
import json
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import NamedTuple

import grpc

from nvdp.kubelet import transport
from nvdp.kubelet.paths import KubeletPaths
from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from nvdp.kubelet.stubs import deviceplugin_pb2_grpc as api_grpc
from nvdp.kubelet.stubs import podresources_pb2 as pods_api
from nvdp.kubelet.stubs import podresources_pb2_grpc as pods_grpc
from nvdp.support.files import replace_file

_CALL_SECONDS = 5.0


class PodDevices(NamedTuple):
    resource: str
    device_ids: list[str]
    response: api.ContainerAllocateResponse


class EmbeddedKubelet(api_grpc.RegistrationServicer, pods_grpc.PodResourcesListerServicer):
    def __init__(self, paths: KubeletPaths) -> None:
        self.paths = paths
        self.lists: dict[str, list[list[api.Device]]] = {}  # every message, by resource
        self.registrations: list[api.RegisterRequest] = []
        self.channels: dict[str, grpc.Channel] = {}
        self._options: dict[str, api.DevicePluginOptions] = {}
        self._pods: dict[str, list[PodDevices]] = {}
        self._healthy: dict[str, list[str]] = {}
        self._servers: list[grpc.Server] = []
        self._writes = 0
        self._lock = threading.RLock()

    def start(self) -> None:
        self.paths.folder.mkdir(parents=True, exist_ok=True)
        self.paths.pod_resources.parent.mkdir(parents=True, exist_ok=True)
        for socket in self.paths.folder.glob("*.sock"):
            socket.unlink(missing_ok=True)
        self._servers = [
            transport.serve(self.paths.socket, self, api_grpc.add_RegistrationServicer_to_server),
            transport.serve(
                self.paths.pod_resources, self, pods_grpc.add_PodResourcesListerServicer_to_server
            ),
        ]

    def stop(self) -> None:
        for server in self._servers:
            server.stop(None).wait()
        with self._lock:
            channels = self.channels
            self.channels = {}
            self._healthy = {}
        for channel in channels.values():
            channel.close()

    def allocatable(self) -> dict[str, int]:
        with self._lock:
            return {name: len(ids) for name, ids in sorted(self._healthy.items()) if ids}

    def plugin(self, resource: str) -> api_grpc.DevicePluginStub:
        return api_grpc.DevicePluginStub(self.channels[resource])

    def admit(self, pod: str, resource: str, count: int = 1) -> api.ContainerAllocateResponse | None:
        """Give the pod's container more devices. None: too few are free, so the pod would be Pending."""
        with self._lock:
            held = {
                device_id
                for devices in self._pods.values()
                for allocated in devices
                if allocated.resource == resource
                for device_id in allocated.device_ids
            }
            free = [device_id for device_id in self._healthy.get(resource, ()) if device_id not in held]
        if len(free) < count:
            return None
        with self._lock:
            self._pods.setdefault(pod, [])  # PodResources lists a pod while it is being admitted
        plugin = self.plugin(resource)
        chosen = free[:count]
        if self._options[resource].get_preferred_allocation_available:
            choice = api.ContainerPreferredAllocationRequest(available_deviceIDs=free, allocation_size=count)
            preferred = plugin.GetPreferredAllocation(
                api.PreferredAllocationRequest(container_requests=[choice]), timeout=_CALL_SECONDS
            )
            chosen = list(preferred.container_responses[0].deviceIDs)
        request = api.AllocateRequest(container_requests=[api.ContainerAllocateRequest(devices_ids=chosen)])
        response = plugin.Allocate(request, timeout=_CALL_SECONDS).container_responses[0]
        with self._lock:
            self._pods[pod].append(PodDevices(resource, chosen, response))
            self._write_checkpoint()
        return response

    def start_container(self, pod: str) -> None:
        """Raises grpc.RpcError if a plugin objects."""
        for allocated in self._pods[pod]:
            if self._options[allocated.resource].pre_start_required:
                request = api.PreStartContainerRequest(devices_ids=allocated.device_ids)
                self.plugin(allocated.resource).PreStartContainer(request, timeout=_CALL_SECONDS)

    def end(self, pod: str) -> None:
        with self._lock:
            del self._pods[pod]

    def Register(self, request: api.RegisterRequest, context: grpc.ServicerContext) -> api.Empty:
        name = request.resource_name
        channel = transport.dial(self.paths.folder / request.endpoint)
        plugin = api_grpc.DevicePluginStub(channel)
        options = plugin.GetDevicePluginOptions(api.Empty(), timeout=_CALL_SECONDS)
        with self._lock:
            self.channels[name] = channel
            self._options[name] = options
            self.registrations.append(request)
        stream = plugin.ListAndWatch(api.Empty())
        threading.Thread(target=self._follow, args=(name, channel, stream), daemon=True).start()
        return api.Empty()

    def List(
        self, request: pods_api.ListPodResourcesRequest, context: grpc.ServicerContext
    ) -> pods_api.ListPodResourcesResponse:
        response = pods_api.ListPodResourcesResponse()
        response.pod_resources.add(namespace="kube-system", name="nvdp")
        with self._lock:
            for pod, devices in self._pods.items():
                container = response.pod_resources.add(namespace="default", name=pod).containers.add(
                    name="main"
                )
                for allocated in devices:
                    container.devices.add(resource_name=allocated.resource, device_ids=allocated.device_ids)
        return response

    def GetAllocatableResources(
        self, request: pods_api.AllocatableResourcesRequest, context: grpc.ServicerContext
    ) -> pods_api.AllocatableResourcesResponse:
        response = pods_api.AllocatableResourcesResponse()
        with self._lock:
            for resource, device_ids in self._healthy.items():
                if device_ids:
                    response.devices.add(resource_name=resource, device_ids=device_ids)
        return response

    def _follow(self, name: str, channel: grpc.Channel, stream: Iterable[api.ListAndWatchResponse]) -> None:
        with suppress(grpc.RpcError, OSError):
            for message in stream:
                with self._lock:
                    if not self.channels:
                        return  # it has stopped, and its folder may be on its way out
                    self.lists.setdefault(name, []).append(list(message.devices))
                    self._healthy[name] = [
                        device.ID for device in message.devices if device.health == "Healthy"
                    ]
                    self._write_checkpoint()
        with self._lock:
            if self.channels.get(name) is channel:
                self._healthy.pop(name, None)

    def _write_checkpoint(self) -> None:
        entries = [
            {
                "PodUID": f"uid-of-{pod}",
                "ContainerName": "main",
                "ResourceName": allocated.resource,
                "DeviceIDs": {"-1": allocated.device_ids},
                "AllocResp": base64.b64encode(allocated.response.SerializeToString()).decode(),
            }
            for pod, devices in self._pods.items()
            for allocated in devices
        ]
        # The real kubelet writes even an unchanged checkpoint; the changing sum has that effect.
        self._writes += 1
        checkpoint = {"Data": {"PodDeviceEntries": entries}, "Checksum": self._writes}
        replace_file(self.paths.checkpoint, json.dumps(checkpoint))
