"""This module puts the child's questions to one GPU.

Only a GPU's UUID and its MIG mode are indispensable. Any other answer may be missing, as it is on some real
GPUs and drivers, and then the GPU is offered without it.
"""

from contextlib import suppress
from math import ceil
from typing import Any

import pynvml

from nvdp.hardware.driver import nvml
from nvdp.hardware.driver.messages import Description, InstanceProfile, MigDevice

# The later versions of the profile calls need MIG mode on.
PROFILE_INFO_VERSION = 1
_NUMA_MASK_WORDS = 16
_MIG_ATTRIBUTES = {
    "multiprocessors": "multiprocessorCount",
    "slices.gi": "gpuInstanceSliceCount",
    "slices.ci": "computeInstanceSliceCount",
    "engines.copy": "sharedCopyEngineCount",
    "engines.decoder": "sharedDecoderCount",
    "engines.encoder": "sharedEncoderCount",
    "engines.jpeg": "sharedJpegCount",
    "engines.ofa": "sharedOfaCount",
}


def excluded_bus_ids() -> tuple[str, ...]:
    """Of the GPUs that the kernel module was told to leave alone. One is empty if the driver does not say."""
    count = nvml.try_call("GetExcludedDeviceCount") or 0
    infos = (nvml.try_call("GetExcludedDeviceInfoByIndex", index) for index in range(count))
    return tuple(info.pci.busId if info else "" for info in infos)


def describe(handle: nvml.Handle, others: dict[str, nvml.Handle], *, numa_by_socket: bool) -> Description:
    failed_calls: list[str] = []

    def optional(function: str, *arguments: object, expected: tuple[int, ...] = ()) -> Any:
        try:
            return nvml.call_if_supported(function, handle, *arguments, absent=expected)
        except nvml.Failure as failure:
            if failure.gone:
                raise
            failed_calls.append(str(failure))
            return None

    pci = optional("DeviceGetPciInfo")
    # The memory of a GPU in MIG mode is for the privileged to know.
    memory = optional("DeviceGetMemoryInfo", expected=(pynvml.NVML_ERROR_NO_PERMISSION,))
    # A driver that lacks the second version has left what it reserves out of the total.
    parts = memory and optional("DeviceGetMemoryInfo", pynvml.nvmlMemory_v2)
    scope = pynvml.NVML_AFFINITY_SCOPE_SOCKET if numa_by_socket else pynvml.NVML_AFFINITY_SCOPE_NODE
    numa_mask = optional("DeviceGetMemoryAffinity", _NUMA_MASK_WORDS, scope)
    nvlink_ends = _nvlink_ends(handle)
    return Description(
        uuid=nvml.call("DeviceGetUUID", handle),
        product=optional("DeviceGetName"),
        bus_id=pci.busId if pci else None,
        minor=optional("DeviceGetMinorNumber"),
        memory_mib=(memory.total >> 20 or None) if memory else None,
        compute=tuple(optional("DeviceGetCudaComputeCapability") or ()),
        numa_nodes=None if numa_mask is None else _set_bits(numa_mask),
        nvlink_bus_ids=tuple(filter(None, nvlink_ends)),
        nvswitch_links=nvlink_ends.count(None),
        pcie_levels=_pcie_levels(handle, others),
        failed_calls=tuple(failed_calls),
        reserved_mib=ceil(parts.reserved / 2**20) if parts else 0,
    )


def _set_bits(words: Any) -> tuple[int, ...]:
    return tuple(64 * n + bit for n, word in enumerate(words) if word for bit in range(64) if word >> bit & 1)


def _nvlink_ends(handle: nvml.Handle) -> list[str | None]:
    """The bus ID at the far end of each active link, or None for a switch."""
    ends: list[str | None] = []
    for link in range(pynvml.NVML_NVLINK_MAX_LINKS):
        with suppress(nvml.Failure):
            if not nvml.call("DeviceGetNvLinkState", handle, link):
                continue
            remote_type = nvml.try_call("DeviceGetNvLinkRemoteDeviceType", handle, link)
            if remote_type == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH:
                ends.append(None)
            else:
                ends.append(nvml.call("DeviceGetNvLinkRemotePciInfo", handle, link).busId)
    return ends


def _pcie_levels(handle: nvml.Handle, others: dict[str, nvml.Handle]) -> dict[str, int]:
    levels = {}
    for uuid, other in others.items():
        with suppress(nvml.Failure):
            levels[uuid] = nvml.call("DeviceGetTopologyCommonAncestor", handle, other)
    return levels


def ecc_errors(handle: nvml.Handle) -> int | None:
    """The uncorrected ones since the last reset."""
    kind = pynvml.NVML_MEMORY_ERROR_TYPE_UNCORRECTED
    count: int | None = nvml.try_call("DeviceGetTotalEccErrors", handle, kind, pynvml.NVML_VOLATILE_ECC)
    return count


def recovery_action(handle: nvml.Handle) -> int | None:
    fields = nvml.try_call("DeviceGetFieldValues", handle, [pynvml.NVML_FI_DEV_GET_GPU_RECOVERY_ACTION])
    if fields is None or fields[0].nvmlReturn != pynvml.NVML_SUCCESS:
        return None
    return int(fields[0].value.uiVal)


def process_ids(handle: nvml.Handle) -> tuple[int, ...] | None:
    """Of a GPU or a MIG device. None: the driver does not list them. Raises Failure if it refuses to."""
    compute = _processes(handle, "Compute")
    if compute is None:
        return None
    processes = compute + (_processes(handle, "Graphics") or []) + (_processes(handle, "MPSCompute") or [])
    return tuple(sorted({process.pid for process in processes}))


def _processes(handle: nvml.Handle, kind: str) -> list[Any] | None:
    for version in (3, 2):  # an old driver has only the second
        processes = nvml.call_if_supported(f"DeviceGet{kind}RunningProcesses_v{version}", handle)
        if processes is not None:
            return list(processes)
    return None


def mig_mode(handle: nvml.Handle) -> tuple[bool | None, bool]:
    """Whether MIG is on (None: the GPU has none), and whether a reset would change that."""
    modes = nvml.call_if_supported("DeviceGetMigMode", handle)
    if modes is None:
        return None, False
    current, after_reset = modes
    return bool(current), current != after_reset


def mig_handles(handle: nvml.Handle) -> dict[int, nvml.Handle]:
    """By slot."""
    gaps = (pynvml.NVML_ERROR_NOT_FOUND, pynvml.NVML_ERROR_INVALID_ARGUMENT)
    handles = {
        slot: nvml.call_if_supported("DeviceGetMigDeviceHandleByIndex", handle, slot, absent=gaps)
        for slot in range(nvml.call_if_supported("DeviceGetMaxMigDeviceCount", handle) or 0)
    }
    return {slot: device for slot, device in handles.items() if device is not None}


def mig_device(parent: nvml.Handle, slot: int, device: nvml.Handle) -> MigDevice:
    attributes = nvml.try_call("DeviceGetAttributes", device)
    instance_id = nvml.try_call("DeviceGetGpuInstanceId", device)
    instance = None if instance_id is None else nvml.try_call("DeviceGetGpuInstanceById", parent, instance_id)
    info = nvml.try_call("GpuInstanceGetInfo", instance) if instance else None
    return MigDevice(
        uuid=nvml.call("DeviceGetUUID", device),
        slot=slot,
        name=nvml.try_call("DeviceGetName", device),
        gpu_instance=instance_id,
        compute_instance=nvml.try_call("DeviceGetComputeInstanceId", device),
        profile_id=info.profileId if info else None,
        memory_mib=attributes.memorySizeMB if attributes else None,
        attributes={key: getattr(attributes, name) for key, name in _MIG_ATTRIBUTES.items() if attributes},
    )


def profile_infos(handle: nvml.Handle) -> dict[int, Any]:
    """By NVML's profile index, which is not the profile's ID."""
    function = "DeviceGetGpuInstanceProfileInfo"
    absent = (pynvml.NVML_ERROR_INVALID_ARGUMENT,)
    infos = {
        index: nvml.call_if_supported(function, handle, index, PROFILE_INFO_VERSION, absent=absent)
        for index in range(pynvml.NVML_GPU_INSTANCE_PROFILE_COUNT)
    }
    return {index: info for index, info in infos.items() if info is not None}


def instance_profiles(handle: nvml.Handle) -> tuple[InstanceProfile, ...]:
    profiles = []
    for index, info in profile_infos(handle).items():
        item_type = pynvml.c_nvmlGpuInstancePlacement_t
        if placements := nvml.collect("DeviceGetGpuInstancePossiblePlacements", item_type, handle, info.id):
            profile = InstanceProfile(
                nvml_index=index,
                id=info.id,
                slices=info.sliceCount,
                memory_mib=info.memorySizeMB,
                most=info.instanceCount,
                size=placements[0].size,
                starts=tuple(placement.start for placement in placements),
            )
            profiles.append(profile)
    return tuple(profiles)
