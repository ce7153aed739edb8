"""This module reads the facts about the GPUs that are in /dev, /proc and sysfs, and not in NVML."""

import ctypes
import os
import re
import socket
from pathlib import Path

from nvdp.config.settings import Flags
from nvdp.model import Gpu
from nvdp.support.files import read_text, under

ROOT = Path("/")
_CONTROL_NODES = ("/dev/nvidiactl", "/dev/nvidia-uvm", "/dev/nvidia-uvm-tools", "/dev/nvidia-modeset")


def read(path: str) -> str:
    return (read_text(under(ROOT, path)) or "").strip()


def dev_root(flags: Flags) -> Path:
    """Where nvdp sees the host folder that holds the driver's dev/."""
    mounted = under(ROOT, flags.container_driver_root)
    if (
        not flags.container_dev_root
        and flags.host_dev_root == flags.driver_root
        and (mounted / "dev").is_dir()
    ):
        return mounted
    return under(ROOT, flags.container_dev_root or flags.host_dev_root)


def control_nodes(flags: Flags) -> tuple[str, ...]:
    for root in (dev_root(flags), ROOT):
        if found := tuple(node for node in _CONTROL_NODES if os.path.exists(under(root, node))):
            return found
    return ()


def has_nodes(flags: Flags, gpus: tuple[Gpu, ...]) -> bool:
    root = dev_root(flags)
    groups = [gpu.nodes for gpu in gpus] + [part.nodes for gpu in gpus for part in gpu.slices]
    return all(nodes and all(os.path.exists(f"{root}{node}") for node in nodes) for nodes in groups)


def capability_nodes(
    gpu_nodes: tuple[str, ...], gpu_instance: int | None, compute_instance: int | None
) -> tuple[str, ...]:
    minors = read("/proc/driver/nvidia-caps/mig-minors")
    instance = f"gpu{''.join(gpu_nodes).removeprefix('/dev/nvidia')}/gi{gpu_instance}"
    lines = (rf"^{instance}/access (\d+)", rf"^{instance}/ci{compute_instance}/access (\d+)")
    found = (re.search(line, minors, re.MULTILINE) for line in lines)
    return tuple(f"/dev/nvidia-caps/nvidia-cap{minor[1]}" for minor in found if minor)


def bound_gpus() -> tuple[str, ...]:
    """The kernel's own list, which shows a hot-plugged GPU before an open NVML session does."""
    return tuple(sorted(path.name for path in under(ROOT, "/proc/driver/nvidia/gpus").glob("*")))


def reachable_gpu_count() -> int:
    """How many GPUs the kernel has and this process could open. A container may have been given fewer."""
    return min(len(bound_gpus()), _gpu_node_count(ROOT))


def given_gpu_count(flags: Flags) -> int:
    """How many GPUs this process is meant to have. The runtime's `all` leaves out one that has failed."""
    wants_all = os.environ.get("NVIDIA_VISIBLE_DEVICES") == "all"
    return max(_gpu_node_count(ROOT), _gpu_node_count(dev_root(flags)) if wants_all else 0)


def _gpu_node_count(root: Path) -> int:
    return len(list(under(root, "/dev").glob("nvidia[0-9]*")))


def numa_nodes_with_cpus() -> set[int] | None:
    spans = re.findall(r"(\d+)(?:-(\d+))?", read("/sys/devices/system/node/has_cpu"))
    return {n for first, last in spans for n in range(int(first), int(last or first) + 1)} or None


def sees_host_processes(kubelet_socket: Path) -> bool:
    """Whether nvdp is in the node's PID namespace. The kubelet is, and from any other its PID reads 0."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(kubelet_socket))
        except OSError:
            return os.getpid() != 1
        return probe.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED) != 0  # the PID is its first field


def is_wsl() -> bool:
    try:
        return os.path.exists(ROOT / "dev/dxg") or bool(ctypes.CDLL("libdxcore.so"))
    except OSError:
        return False


def is_tegra() -> bool:
    return bool(read("/etc/nv_tegra_release")) or read("/sys/devices/soc0/family").lower().startswith("tegra")


def imex_channel_count() -> int | None:
    found = re.search(r"^ImexChannelCount: *(\d+)", read("/proc/driver/nvidia/params"), re.MULTILINE)
    return int(found[1]) if found else None
