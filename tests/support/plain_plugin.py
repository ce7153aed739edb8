"""Another vendor's plugin: it serves the given IDs as nvidia.com/gpu, on the stock plugin's socket."""

import sys
import threading
from pathlib import Path

from nvdp.kubelet import rpc
from nvdp.kubelet.stubs import deviceplugin_pb2 as api

folder, socket_name, device_ids = Path(sys.argv[1]), sys.argv[2], sys.argv[3:]


def list_and_watch(*_):
    yield api.ListAndWatchResponse(devices=[api.Device(ID=each, health="Healthy") for each in device_ids])
    threading.Event().wait()


def allocate(request, _):
    envs = [{"NVIDIA_VISIBLE_DEVICES": ",".join(each.devices_ids)} for each in request.container_requests]
    return api.AllocateResponse(container_responses=[{"envs": each} for each in envs])


methods = {"ListAndWatch": list_and_watch, "Allocate": allocate}
server = rpc.serve(
    folder / socket_name,
    rpc.DEVICE_PLUGIN,
    lambda name: methods.get(name, lambda *_: api.DevicePluginOptions()),
)
fields = {"version": "v1beta1", "endpoint": socket_name, "resource_name": "nvidia.com/gpu"}
rpc.call(rpc.dial(folder / "kubelet.sock"), rpc.REGISTRATION, "Register", **fields)
server.wait_for_termination()
