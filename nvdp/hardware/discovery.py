"""Describing one GPU. Only its UUID and its MIG mode are indispensable."""

import ctypes
from typing import Any

from nvdp.config.selectors import pci_address
from nvdp.config.settings import Flags
from nvdp.hardware import host, nvml
from nvdp.model import Gpu, Notice, as_uuid
from nvdp.support.errors import one_line
from nvdp.support.reasons import Reason

_NUMA_WORDS = 16
_MODES = {"0x0300": "graphics", "0x0302": "compute"}
_FABRIC_READY = 3


def describe(handle: nvml.Handle, index: int, flags: Flags, notices: list[Notice]) -> Gpu:
    def optional(function: str, *arguments: object, expected: tuple[int, ...] = ()) -> Any:
        try:
            return nvml.ask(function, handle, *arguments, absent=expected)
        except nvml.Failure as failure:
            if failure.gone:
                raise
            notices.append(
                Notice("warning", Reason(f"GPU {index}: {failure}; carrying on without that answer"))
            )
            return None

    pci_info, minor = optional("DeviceGetPciInfo"), optional("DeviceGetMinorNumber")
    pci = pci_address(pci_info.busId) if pci_info else None
    # The memory of a GPU in MIG mode is for the privileged to know.
    memory = optional("DeviceGetMemoryInfo", expected=(nvml.NO_PERMISSION,))
    mask = optional("DeviceGetMemoryAffinity", _NUMA_WORDS, int(flags.numa_scope == "socket"))
    numa = _numa_nodes(mask or (), pci)
    if mask is None or not numa:
        found = f"sysfs says node {numa[0]}" if numa else "it is offered without topology"
        notices.append(Notice("info", Reason(f"GPU {index}: the driver gives no NUMA affinity; {found}")))
    return Gpu(
        uuid=nvml.call("DeviceGetUUID", handle),
        index=index,
        product=one_line(optional("DeviceGetName") or "").strip() or "unknown",
        pci=pci,
        memory_mib=(memory.total >> 20 or None) if memory else None,
        compute=tuple(optional("DeviceGetCudaComputeCapability") or ()),
        numa=numa,
        nodes=() if minor is None else (f"/dev/nvidia{minor}",),
        mode=_MODES.get(host.read(f"/sys/bus/pci/devices/{pci}/class")[:6], "unknown"),
    )


def _numa_nodes(mask: Any, pci: str | None) -> tuple[int, ...]:
    """Nodes without CPUs are left out: no CPU could align with them, and they blow up the hint search."""
    with_cpus = host.numa_nodes_with_cpus()
    from_driver = [
        64 * n + bit for n, word in enumerate(mask) if word for bit in range(64) if word >> bit & 1
    ]
    slot = host.read(f"/sys/bus/pci/devices/{pci}/numa_node")
    for nodes in (from_driver, [int(slot)] if slot.isdecimal() else []):
        if near := tuple(node for node in nodes if with_cpus is None or node in with_cpus):
            return near
    return ()


class _FabricInfo(ctypes.Structure):
    """As in nvml.h. Many releases of pynvml give their own the wrong layout."""

    _fields_ = (
        ("cluster", ctypes.c_uint8 * 16),
        ("status", ctypes.c_uint),
        ("clique", ctypes.c_uint),
        ("state", ctypes.c_uint8),
    )


def clique(handle: nvml.Handle) -> str | None:
    info = _FabricInfo()
    if nvml.try_ask("DeviceGetGpuFabricInfo", handle, ctypes.byref(info)) is None:
        return None
    if info.state != _FABRIC_READY or info.status != 0 or not any(info.cluster):
        return None
    return f"{as_uuid(bytes(info.cluster).hex())}.{info.clique}"
