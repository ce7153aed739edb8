"""A small kubelet on real sockets, for the demo and the tests. It books as the real one does:
by resource name and ID, with a checkpoint that is written on allocations and lists but not on exits."""

import base64
import json
import threading
from collections.abc import Iterable
from contextlib import suppress
from typing import Any, NamedTuple

import grpc

from nvdp.kubelet import rpc
from nvdp.kubelet.paths import KubeletPaths
from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from nvdp.kubelet.stubs import podresources_pb2 as pods_api
from nvdp.support.files import replace_file

_SECONDS = 5.0


class Booking(NamedTuple):
    resource: str
    device_ids: list[str]
    answer: api.ContainerAllocateResponse


class EmbeddedKubelet:
    def __init__(self, paths: KubeletPaths, *, pod_resources: bool = True) -> None:
        self.paths, self._serves_pod_resources = paths, pod_resources
        self.lists: dict[str, list[list[api.Device]]] = {}  # every message, by resource
        self.registrations: list[api.RegisterRequest] = []
        self.channels: dict[str, grpc.Channel] = {}
        self._pods: dict[str, Booking] = {}
        self._healthy: dict[str, list[str]] = {}
        self._servers: list[grpc.Server] = []
        self._lock = threading.RLock()

    def start(self) -> None:
        self.paths.folder.mkdir(parents=True, exist_ok=True)
        for socket in self.paths.folder.glob("*.sock"):
            socket.unlink(missing_ok=True)
        self._servers = [rpc.serve(self.paths.socket, rpc.REGISTRATION, lambda _: self._register)]
        if self._serves_pod_resources:
            self.paths.pod_resources.parent.mkdir(parents=True, exist_ok=True)
            methods = {"List": self._list, "GetAllocatableResources": self._allocatable}
            self._servers.append(rpc.serve(self.paths.pod_resources, rpc.POD_RESOURCES, methods.__getitem__))

    def stop(self) -> None:
        for server in self._servers:
            server.stop(None).wait()
        with self._lock:
            channels, self.channels, self._healthy = self.channels, {}, {}
        for channel in channels.values():
            channel.close()

    def allocatable(self) -> dict[str, int]:
        with self._lock:
            return {name: len(ids) for name, ids in sorted(self._healthy.items()) if ids}

    def admit(self, pod: str, resource: str, count: int = 1) -> api.ContainerAllocateResponse | None:
        """None: too few devices are free, so the pod would be Pending."""
        with self._lock:
            held = {
                i
                for booking in self._pods.values()
                if booking.resource == resource
                for i in booking.device_ids
            }
            free = [device_id for device_id in self._healthy.get(resource, ()) if device_id not in held]
        if len(free) < count:
            return None
        choice = self.call(
            resource, "GetPreferredAllocation", available_deviceIDs=free, allocation_size=count
        )
        answer: api.ContainerAllocateResponse = self.call(resource, "Allocate", devices_ids=choice.deviceIDs)
        with self._lock:
            self._pods[pod] = Booking(resource, list(choice.deviceIDs), answer)
            self._write_checkpoint()
        return answer

    def call(self, resource: str, method: str, **request: Any) -> Any:
        """A call about one container."""
        reply = rpc.call(
            self.channels[resource], rpc.DEVICE_PLUGIN, method, _SECONDS, container_requests=[request]
        )
        return reply.container_responses[0]

    def end(self, pod: str) -> None:
        with self._lock:
            del self._pods[pod]

    def _register(self, request: api.RegisterRequest, _: grpc.ServicerContext) -> api.Empty:
        channel = rpc.dial(self.paths.folder / request.endpoint)
        rpc.call(channel, rpc.DEVICE_PLUGIN, "GetDevicePluginOptions", _SECONDS)
        with self._lock:
            self.channels[request.resource_name] = channel
            self.registrations.append(request)
        stream = rpc.call(channel, rpc.DEVICE_PLUGIN, "ListAndWatch")
        threading.Thread(
            target=self._follow, args=(request.resource_name, channel, stream), daemon=True
        ).start()
        return api.Empty()

    def _follow(self, name: str, channel: grpc.Channel, stream: Iterable[api.ListAndWatchResponse]) -> None:
        with suppress(grpc.RpcError, OSError):
            for message in stream:
                with self._lock:
                    self.lists.setdefault(name, []).append(list(message.devices))
                    self._healthy[name] = [d.ID for d in message.devices if d.health == "Healthy"]
                    self._write_checkpoint()
        with self._lock:
            if self.channels.get(name) is channel:
                self._healthy.pop(name, None)

    def _list(self, *_: object) -> pods_api.ListPodResourcesResponse:
        response = pods_api.ListPodResourcesResponse()
        response.pod_resources.add(namespace="kube-system", name="nvdp")
        with self._lock:
            for pod, (resource, device_ids, _answer) in self._pods.items():
                container = response.pod_resources.add(namespace="default", name=pod).containers.add(
                    name="main"
                )
                container.devices.add(resource_name=resource, device_ids=device_ids)
        return response

    def _allocatable(self, *_: object) -> pods_api.AllocatableResourcesResponse:
        response = pods_api.AllocatableResourcesResponse()
        with self._lock:
            for resource, device_ids in self._healthy.items():
                if device_ids:
                    response.devices.add(resource_name=resource, device_ids=device_ids)
        return response

    def _write_checkpoint(self) -> None:
        entries = [
            {
                "PodUID": f"uid-of-{pod}",
                "ContainerName": "main",
                "ResourceName": booking.resource,
                "DeviceIDs": {"-1": booking.device_ids},
                "AllocResp": base64.b64encode(booking.answer.SerializeToString()).decode(),
            }
            for pod, booking in self._pods.items()
        ]
        # The real kubelet writes even an unchanged checkpoint; the changing sum has that effect.
        writes = sum(map(len, self.lists.values()))
        replace_file(
            self.paths.checkpoint, json.dumps({"Data": {"PodDeviceEntries": entries}, "Checksum": writes})
        )
