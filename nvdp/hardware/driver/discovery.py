"""This module turns the child's description of a GPU into the model's Gpu, adding what sysfs knows."""

from collections.abc import Iterator

from nvdp.config.selectors import pci_address
from nvdp.hardware import host, pci_bus
from nvdp.hardware.driver import mig_names
from nvdp.hardware.driver.messages import Description, GpuState, Mig
from nvdp.model import Gpu, Notice, Slice, as_uuid
from nvdp.support.errors import one_line
from nvdp.support.reasons import ReasonType

QUERY_FAILED = ReasonType(
    "GpuQueryFailed",
    "GPU {index}: {failure}; carrying on without that answer",
    "The GPU is offered without the detail that this call gives, such as its memory or its NUMA node.",
)
NO_NUMA_AFFINITY = ReasonType(
    "NoNumaAffinity",
    "GPU {index}: the driver gives no NUMA affinity; {instead}",
    "This is normal in a virtual machine. Without a NUMA node, the Topology Manager cannot align the GPU.",
)

# Links are scored on the stock plugin's scale. NVML's PCIe levels run from 0 (one board) to 50 (two sockets).
_BEST_PCIE_SCORE = 60
_NVLINK_SCORE = 100


def as_gpu(state: GpuState, index: int) -> Gpu:
    """Without its links, which depend on the other GPUs."""
    description = state.description
    pci = pci_address(description.bus_id or "")
    nodes = () if description.minor is None else (f"/dev/nvidia{description.minor}",)
    mig = state.mig
    clique = None
    if state.clique:
        cluster, clique_id = state.clique
        clique = f"{as_uuid(cluster)}.{clique_id}"
    return Gpu(
        uuid=description.uuid,
        index=index,
        product=one_line(description.product or "").strip() or "unknown",
        pci=pci,
        memory_mib=description.memory_mib,
        reserved_mib=description.reserved_mib,
        compute=description.compute,
        numa=_numa_nodes(description.numa_nodes or (), pci),
        nodes=nodes,
        mode=pci_bus.mode(pci) or "unknown",
        clique=clique,
        mig=mig.enabled if mig else None,
        mig_pending=bool(mig and mig.pending),
        slices=_slices(mig, nodes, description.memory_mib) if mig else (),
        profiles=mig_names.named_profiles(mig.profiles, description.memory_mib) if mig else (),
    )


def notices_of(description: Description, gpu: Gpu) -> Iterator[Notice]:
    for failure in description.failed_calls:
        yield Notice("warning", QUERY_FAILED(index=gpu.index, failure=failure))
    if description.numa_nodes is None or not gpu.numa:
        instead = f"sysfs says node {gpu.numa[0]}" if gpu.numa else "it is offered without topology"
        yield Notice("info", NO_NUMA_AFFINITY(index=gpu.index, instead=instead))


def link_score(a: Description, b: Description) -> int:
    """How closely two GPUs are linked. Higher is closer."""
    level = a.pcie_levels.get(b.uuid, b.pcie_levels.get(a.uuid, _BEST_PCIE_SCORE))
    direct = sum(end.lower() == (b.bus_id or "").lower() for end in a.nvlink_bus_ids)
    switched = min(a.nvswitch_links, b.nvswitch_links)
    return _BEST_PCIE_SCORE - level + _NVLINK_SCORE * (direct + switched)


def _numa_nodes(from_driver: tuple[int, ...], pci: str | None) -> tuple[int, ...]:
    """Nodes without CPUs are left out: no CPU could align with them, and they blow up the hint search."""
    with_cpus = host.numa_nodes_with_cpus()
    from_sysfs = host.read(f"/sys/bus/pci/devices/{pci}/numa_node")
    for nodes in (from_driver, (int(from_sysfs),) if from_sysfs.isdecimal() else ()):
        if near := tuple(node for node in nodes if with_cpus is None or node in with_cpus):
            return near
    return ()


def _slices(mig: Mig, gpu_nodes: tuple[str, ...], gpu_mib: int | None) -> tuple[Slice, ...]:
    return tuple(
        Slice(
            uuid=device.uuid,
            index=device.slot,
            profile=mig_names.profile_name(device, mig.profiles, gpu_mib),
            gpu_instance=device.gpu_instance,
            memory_mib=device.memory_mib,
            nodes=host.capability_nodes(gpu_nodes, device.gpu_instance, device.compute_instance),
            attributes=device.attributes,
        )
        for device in mig.devices
    )
