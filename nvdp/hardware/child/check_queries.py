"""This module asks a GPU what the checks for faults without an XID need. Every answer is optional."""

import ctypes
from typing import NamedTuple

import pynvml

from nvdp.hardware.driver import nvml
from nvdp.model import CheckReading

NO_FABRIC: int = pynvml.NVML_GPU_FABRIC_STATE_NOT_SUPPORTED
_NVLINK_ASLEEP = 2  # NVML_NVLINK_STATE_SLEEP, which older releases of pynvml lack
_SLOWEST_WORKING_STATE = pynvml.NVML_PSTATE_2  # CUDA runs at P0, or at P2 on GeForce cards
_GUEST_MODES = (pynvml.NVML_GPU_VIRTUALIZATION_MODE_PASSTHROUGH, pynvml.NVML_GPU_VIRTUALIZATION_MODE_VGPU)
_FABRIC_FIELDS = (
    ("cluster", ctypes.c_uint8 * 16),
    ("status", ctypes.c_uint),
    ("clique", ctypes.c_uint),
    ("state", ctypes.c_uint8),
)


class _FabricInfo(ctypes.Structure):
    """As in nvml.h. Many releases of pynvml give their own the wrong layout."""

    _fields_ = _FABRIC_FIELDS


class _FabricInfoV2(ctypes.Structure):
    _fields_ = (("version", ctypes.c_uint), *_FABRIC_FIELDS, ("health_mask", ctypes.c_uint))


_FABRIC_INFO_VERSION = ctypes.sizeof(_FabricInfoV2) | 2 << 24
_OLD_DRIVER = (pynvml.NVML_ERROR_FUNCTION_NOT_FOUND, pynvml.NVML_ERROR_ARGUMENT_VERSION_MISMATCH)


class FabricAnswer(NamedTuple):
    state: int | None  # None: the call failed
    status: int = pynvml.NVML_SUCCESS
    clique: tuple[str, int] | None = None
    health_mask: int = 0


def fabric(handle: nvml.Handle) -> FabricAnswer:
    try:
        info = _fabric_info(handle)
    except nvml.Failure as failure:
        if failure.gone:
            raise
        return FabricAnswer(NO_FABRIC if failure.unsupported else None)
    is_ready = info.state == pynvml.NVML_GPU_FABRIC_STATE_COMPLETED and info.status == pynvml.NVML_SUCCESS
    clique = (bytes(info.cluster).hex(), info.clique) if is_ready and any(info.cluster) else None
    return FabricAnswer(info.state, info.status, clique, getattr(info, "health_mask", 0))


def _fabric_info(handle: nvml.Handle) -> ctypes.Structure:
    info: ctypes.Structure = _FabricInfoV2(_FABRIC_INFO_VERSION)
    try:
        nvml.call("DeviceGetGpuFabricInfoV", handle, ctypes.byref(info))
    except nvml.Failure as failure:
        if failure.code not in _OLD_DRIVER:
            raise
        info = _FabricInfo()
        nvml.call("DeviceGetGpuFabricInfo", handle, ctypes.byref(info))
    return info


def slow_reading(handle: nvml.Handle) -> CheckReading:
    """All but the fabric. It takes dozens of calls, so it is not for every poll."""
    rows = nvml.try_call("DeviceGetRemappedRows", handle)
    links = _nvlinks_up(handle)
    far_end = nvml.try_call("DeviceGetNvLinkRemoteDeviceType", handle, links[0]) if links else None
    # A GPU that wakes or dozes off between these calls counts as idle.
    was_idle = _is_idle(handle)
    width = nvml.try_call("DeviceGetCurrPcieLinkWidth", handle)
    return CheckReading(
        remap_failed=None if rows is None else bool(rows[3]),
        nvlinks=None if links is None else len(links),
        has_nvswitch=far_end == pynvml.NVML_NVLINK_DEVICE_TYPE_SWITCH,
        pcie_width=width,
        slot_width=nvml.try_call("DeviceGetMaxPcieLinkWidth", handle),
        is_idle=was_idle or _is_idle(handle),
        is_virtual=nvml.try_call("DeviceGetVirtualizationMode", handle) in _GUEST_MODES,
    )


def _is_idle(handle: nvml.Handle) -> bool:
    state = nvml.try_call("DeviceGetPerformanceState", handle)
    return state is not None and state != pynvml.NVML_PSTATE_UNKNOWN and state > _SLOWEST_WORKING_STATE


def _nvlinks_up(handle: nvml.Handle) -> list[int] | None:
    """None if the GPU has no NVLink, or if a call failed and the count would be too low."""
    no_such_link = (pynvml.NVML_ERROR_INVALID_ARGUMENT,)
    try:
        states = {
            link: nvml.call_if_supported("DeviceGetNvLinkState", handle, link, absent=no_such_link)
            for link in range(pynvml.NVML_NVLINK_MAX_LINKS)
        }
    except nvml.Failure as failure:
        if failure.gone:
            raise
        return None
    present = [link for link, state in states.items() if state is not None]
    return [link for link in present if states[link] or _is_asleep(handle, link)] if present else None


def _is_asleep(handle: nvml.Handle, link: int) -> bool:
    """An idle link may save power, and is then neither active nor down."""
    fields = nvml.try_call("DeviceGetFieldValues", handle, [(pynvml.NVML_FI_DEV_NVLINK_GET_STATE, link)])
    return bool(
        fields and fields[0].nvmlReturn == pynvml.NVML_SUCCESS and fields[0].value.uiVal == _NVLINK_ASLEEP
    )
