"""Another vendor's plugin: it serves the given IDs as nvidia.com/gpu, on the stock plugin's socket."""

import sys
import threading
from pathlib import Path

from nvdp.kubelet import transport
from nvdp.kubelet.stubs import deviceplugin_pb2 as api
from nvdp.kubelet.stubs import deviceplugin_pb2_grpc as api_grpc

folder = Path(sys.argv[1])
socket_name, *device_ids = sys.argv[2:]


class PlainPlugin(api_grpc.DevicePluginServicer):
    def GetDevicePluginOptions(self, request, context):
        return api.DevicePluginOptions()

    def ListAndWatch(self, request, context):
        yield api.ListAndWatchResponse(devices=[api.Device(ID=name, health="Healthy") for name in device_ids])
        threading.Event().wait()

    def Allocate(self, request, context):
        visible = (",".join(container.devices_ids) for container in request.container_requests)
        responses = [{"envs": {"NVIDIA_VISIBLE_DEVICES": devices}} for devices in visible]
        return api.AllocateResponse(container_responses=responses)


server = transport.serve(folder / socket_name, PlainPlugin(), api_grpc.add_DevicePluginServicer_to_server)
registration = api.RegisterRequest(version="v1beta1", endpoint=socket_name, resource_name="nvidia.com/gpu")
api_grpc.RegistrationStub(transport.dial(folder / "kubelet.sock")).Register(registration)
server.wait_for_termination()
