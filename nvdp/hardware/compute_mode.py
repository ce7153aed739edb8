"""A GPU that MPS shares is put in exclusive mode, so that no process can bypass the MPS server's limits.

Only `nvdp mps-daemon` uses this module. It opens NVML for each change and closes it again, so that it
never keeps a GPU from being reset.
"""

from collections.abc import Iterable

import pynvml

from nvdp.config.settings import Flags
from nvdp.hardware import nvml
from nvdp.support.errors import MachineError


def set_compute_mode(flags: Flags, uuids: Iterable[str], *, exclusive: bool) -> None:
    """Sets it on every GPU that allows it, and then raises MachineError for the rest."""
    mode = pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS if exclusive else pynvml.NVML_COMPUTEMODE_DEFAULT
    problems = []
    nvml.start(flags.container_driver_root, flags.driver_root)
    for uuid in uuids:
        try:
            nvml.call("DeviceSetComputeMode", nvml.call("DeviceGetHandleByUUID", uuid), mode)
        except nvml.Failure as failure:
            # A GPU that is gone comes back in the default mode.
            if exclusive or not (failure.gone or failure.code == pynvml.NVML_ERROR_NOT_FOUND):
                problems.append(f"{uuid} ({failure})")
    nvml.stop()
    if problems:
        raise MachineError(f"cannot set the compute mode of {', '.join(problems)}; it needs a privileged pod")
