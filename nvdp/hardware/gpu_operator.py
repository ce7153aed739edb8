"""This module reads where the GPU Operator has put the driver: on the host, or in its driver container.

The Operator decides that at run time, and its validator writes the answer to the file `driver-ready`, as
shell assignments. Reading it lets one set of chart values serve both kinds of node.
"""

import functools
from pathlib import Path

from nvdp.config.settings import Flags
from nvdp.support.errors import MachineError
from nvdp.support.files import read_text, under
from nvdp.support.reasons import ReasonType

NOT_READY = ReasonType(
    "GpuOperatorNotReady",
    "{problem}",
    "nvdp waits until the GPU Operator says where the driver lies, which is normal for some minutes after a "
    "boot. If it lasts, read the logs of the Operator's driver and validator pods on this node.",
)
HOST_MOUNT = Path("/host")  # where a pod sees the host's root


def apply_driver_ready(flags: Flags) -> Flags:
    """The flags with the Operator's roots. Raises MachineError until the Operator has named them."""
    if not flags.driver_ready_file:
        return flags
    driver_root, dev_root = _read_roots(Path(flags.driver_ready_file))
    host = HOST_MOUNT if HOST_MOUNT.is_dir() else Path("/")
    return flags._replace(
        driver_root=driver_root,
        dev_root=dev_root,
        container_driver_root=str(under(host, driver_root)),
        container_dev_root=str(under(host, dev_root)),
    )


# The validator deletes the file whenever its own pod restarts, while the driver stays where it is.
@functools.cache
def _read_roots(ready_file: Path) -> tuple[str, str]:
    text = read_text(ready_file)
    if text is None:
        raise MachineError(
            f"the GPU Operator has not written {ready_file} yet; check its driver and validator pods"
        )
    variables = dict(line.strip().split("=", 1) for line in text.splitlines() if "=" in line)
    driver_root = variables.get("NVIDIA_DRIVER_ROOT", "")
    if not driver_root.startswith("/"):
        raise MachineError(
            f"{ready_file} names no NVIDIA_DRIVER_ROOT, as before GPU Operator 24.6; "
            "give the driver's root instead (chart: nvidiaDriverRoot)"
        )
    return driver_root, variables.get("NVIDIA_DEV_ROOT") or driver_root
