"""Reading a GPU's MIG devices and the profiles that it could be cut into."""

import re
from typing import Any, NamedTuple

import pynvml

from nvdp.hardware import host, nvml
from nvdp.model import Gpu, MigProfile, Slice
from nvdp.planning import geometry

_PROFILE_INDICES = range(18)
# The versioned profile calls need MIG mode on; version 1 does not.
PLAIN_VERSION = 1
_ATTRIBUTES = {
    "multiprocessors": "multiprocessorCount",
    "slices.gi": "gpuInstanceSliceCount",
    "slices.ci": "computeInstanceSliceCount",
    "engines.copy": "sharedCopyEngineCount",
    "engines.decoder": "sharedDecoderCount",
    "engines.encoder": "sharedEncoderCount",
    "engines.jpeg": "sharedJpegCount",
    "engines.ofa": "sharedOfaCount",
}


class MigDevice(NamedTuple):
    slot: int
    uuid: str
    gpu_instance: int | None


def handles(handle: nvml.Handle) -> dict[int, nvml.Handle]:
    slots = range(nvml.ask("DeviceGetMaxMigDeviceCount", handle) or 0)
    gaps = (nvml.NOT_FOUND, nvml.INVALID_ARGUMENT)
    found = {slot: nvml.ask("DeviceGetMigDeviceHandleByIndex", handle, slot, absent=gaps) for slot in slots}
    return {slot: device for slot, device in found.items() if device is not None}


def devices(handle: nvml.Handle) -> list[MigDevice]:
    """Enough to tell that the slices have changed, cheaply enough to poll."""
    return [
        MigDevice(slot, nvml.call("DeviceGetUUID", device), nvml.try_ask("DeviceGetGpuInstanceId", device))
        for slot, device in handles(handle).items()
    ]


def slices(handle: nvml.Handle, gpu: Gpu, profiles: tuple[MigProfile, ...]) -> tuple[Slice, ...]:
    return tuple(_slice(handle, gpu, profiles, slot, device) for slot, device in handles(handle).items())


def _slice(
    handle: nvml.Handle, gpu: Gpu, profiles: tuple[MigProfile, ...], slot: int, device: nvml.Handle
) -> Slice:
    attributes = nvml.try_ask("DeviceGetAttributes", device)
    instance = nvml.try_ask("DeviceGetGpuInstanceId", device)
    compute_instance = nvml.try_ask("DeviceGetComputeInstanceId", device)
    return Slice(
        uuid=nvml.call("DeviceGetUUID", device),
        index=slot,
        profile=_slice_name(device, gpu, attributes, _profile_of(handle, instance, profiles)),
        gpu_instance=instance,
        memory_mib=attributes.memorySizeMB if attributes else None,
        nodes=host.capability_nodes(gpu.nodes, instance, compute_instance),
        attributes={key: getattr(attributes, name) for key, name in _ATTRIBUTES.items() if attributes},
    )


def _profile_of(
    handle: nvml.Handle, instance: int | None, profiles: tuple[MigProfile, ...]
) -> MigProfile | None:
    found = nvml.try_ask("DeviceGetGpuInstanceById", handle, instance) if instance is not None else None
    info = nvml.try_ask("GpuInstanceGetInfo", found) if found else None
    return next((profile for profile in profiles if info and profile.id == info.profileId), None)


def _slice_name(device: nvml.Handle, gpu: Gpu, attributes: Any, profile: MigProfile | None) -> str:
    """By NVIDIA's formula. Without privilege its inputs are hidden, and the driver's name stands in."""
    named = re.search(r"MIG ((?:\dc\.)?\dg\.\d+gb(\S*))", nvml.try_ask("DeviceGetName", device) or "")
    if not (attributes and gpu.memory_mib):
        return named[1] if named else "unknown"
    suffix = profile.name.partition("gb")[2] if profile else named[2] if named else ""
    slices, compute = attributes.gpuInstanceSliceCount, attributes.computeInstanceSliceCount
    return geometry.profile_name(slices, attributes.memorySizeMB, gpu.memory_mib, suffix, compute)


def profile_infos(handle: nvml.Handle) -> dict[int, Any]:
    """By NVML's profile index, which is not the profile's ID."""
    absent = (nvml.INVALID_ARGUMENT,)
    infos = {
        index: nvml.ask("DeviceGetGpuInstanceProfileInfo", handle, index, PLAIN_VERSION, absent=absent)
        for index in _PROFILE_INDICES
    }
    return {index: info for index, info in infos.items() if info is not None}


def profiles(handle: nvml.Handle, gpu: Gpu) -> tuple[MigProfile, ...]:
    infos = profile_infos(handle)
    parent_mib = gpu.memory_mib or max((info.memorySizeMB for info in infos.values()), default=0)
    found = []
    for index, info in infos.items():
        placement = pynvml.c_nvmlGpuInstancePlacement_t
        if places := nvml.collect("DeviceGetGpuInstancePossiblePlacements", placement, handle, info.id):
            suffix = geometry.SUFFIXES.get(index, "")
            name = geometry.profile_name(info.sliceCount, info.memorySizeMB, parent_mib, suffix)
            sizes = info.sliceCount, info.memorySizeMB, info.instanceCount, places[0].size
            found.append(MigProfile(name, info.id, *sizes, tuple(place.start for place in places)))
    return tuple(sorted(found, key=lambda profile: (profile.slices, profile.memory_mib, profile.name)))
