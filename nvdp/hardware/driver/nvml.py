"""Every NVML call goes through this module, which sorts the library's many errors into three kinds.

A feature may be absent, a call may fail on a GPU that works, or the GPU may be gone. Importing this module
imports pynvml, so the daemon never does; its NVML child and `nvdp mps-daemon` do.
"""

import ctypes
import os
from contextlib import suppress
from typing import Any

import pynvml

from nvdp.support.errors import MachineError

Handle = Any
NOT_FOUND: int = pynvml.NVML_ERROR_NOT_FOUND

_LIBRARY = "libnvidia-ml.so.1"
_LIBRARY_FOLDERS = (
    *("usr/lib64", "usr/lib/x86_64-linux-gnu", "usr/lib/aarch64-linux-gnu", "usr/lib"),
    *("lib64", "lib/x86_64-linux-gnu", "lib/aarch64-linux-gnu", "usr/lib/wsl/lib"),
)
_UNSUPPORTED = (pynvml.NVML_ERROR_NOT_SUPPORTED, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
_GONE = (
    pynvml.NVML_ERROR_UNINITIALIZED,
    pynvml.NVML_ERROR_DRIVER_NOT_LOADED,
    pynvml.NVML_ERROR_GPU_IS_LOST,
    pynvml.NVML_ERROR_RESET_REQUIRED,
    pynvml.NVML_ERROR_GPU_NOT_FOUND,
)
_FIXES = {
    pynvml.NVML_ERROR_LIBRARY_NOT_FOUND: (
        "in a pod, use the nvidia runtime class or mount the driver's root at --driver-root-ctr-path; "
        "with no GPU, try `nvdp demo` or `nvdp plan --node workstation`"
    ),
    pynvml.NVML_ERROR_LIB_RM_VERSION_MISMATCH: (
        "the library and the kernel module differ in version; reload the module or reboot, "
        "or if the nvidia runtime gave this pod its library, restart the pod"
    ),
    pynvml.NVML_ERROR_NO_PERMISSION: "give nvdp access to the /dev/nvidia* nodes",
    # A cgroup update can take away the devices that the runtime's hook gave a container.
    pynvml.NVML_ERROR_UNKNOWN: "check that `nvidia-smi` works on the host; if it does, restart nvdp's pod",
}


class Failure(Exception):
    def __init__(self, function: str, code: int) -> None:
        text = pynvml.NVMLError._errcode_to_string.get(code, f"error {code}")
        super().__init__(f"{function}: {text}")
        self.code = code

    @property
    def gone(self) -> bool:
        return self.code in _GONE

    @property
    def unsupported(self) -> bool:
        return self.code in _UNSUPPORTED


class DriverUnavailable(MachineError):
    def __init__(self, failure: Failure) -> None:
        fix = _FIXES.get(failure.code, "check that `nvidia-smi` works on the host")
        super().__init__(f"cannot reach the NVIDIA driver ({failure}): {fix}")
        self.code = failure.code


def call(function: str, *arguments: object) -> Any:
    name = f"nvml{function}"
    if not hasattr(pynvml, name):
        raise Failure(name, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND)
    try:
        return getattr(pynvml, name)(*arguments)
    except pynvml.NVMLError as error:
        raise Failure(name, error.value) from None
    except pynvml.NVMLLibraryMismatchError:  # how some calls say that the driver is too old for them
        raise Failure(name, pynvml.NVML_ERROR_FUNCTION_NOT_FOUND) from None
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")


def call_if_supported(function: str, *arguments: object, absent: tuple[int, ...] = ()) -> Any:
    """None where the GPU or the driver lacks the feature, or answers with a code in `absent`."""
    try:
        return call(function, *arguments)
    except Failure as failure:
        if failure.unsupported or failure.code in absent:
            return None
        raise


def try_call(function: str, *arguments: object) -> Any:
    """For an answer that nvdp can do without: only a GPU that is gone raises."""
    try:
        return call(function, *arguments)
    except Failure as failure:
        if failure.gone:
            raise
        return None


def collect(function: str, item_type: Any, *arguments: object, room: int = 64) -> list[Any]:
    """For the calls that fill an array and a count."""
    items = (item_type * room)()
    count = ctypes.c_uint(room)
    call(function, *arguments, items, ctypes.byref(count))
    return list(items[: count.value])


def start(*driver_roots: str) -> None:
    """pynvml loads the library by its bare name, which misses a driver under another root."""
    if pynvml.nvmlLib is None:
        roots = [root for root in driver_roots if root.strip("/")]
        for path in (os.path.join(root, folder, _LIBRARY) for root in roots for folder in _LIBRARY_FOLDERS):
            with suppress(OSError):
                pynvml.nvmlLib = ctypes.CDLL(path)
                break
    try:
        call("Init")
    except Failure as failure:
        raise DriverUnavailable(failure) from None


def stop() -> None:
    with suppress(Failure):
        call("Shutdown")
