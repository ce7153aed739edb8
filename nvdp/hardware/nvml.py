"""The one gate for NVML calls: None means "not supported", and anything worse raises."""

import ctypes
from contextlib import suppress
from typing import Any

import pynvml

from nvdp.support.errors import MachineError
from nvdp.support.files import under

Handle = Any
_LIBRARY = "libnvidia-ml.so.1"
_LIBRARY_FOLDERS = (
    *("/usr/lib64", "/usr/lib/x86_64-linux-gnu", "/usr/lib/aarch64-linux-gnu", "/usr/lib"),
    *("/lib64", "/lib/x86_64-linux-gnu", "/lib/aarch64-linux-gnu", "/usr/lib/wsl/lib"),
)

INVALID_ARGUMENT, NOT_SUPPORTED, NO_PERMISSION, NOT_FOUND = 2, 3, 4, 6
TIMEOUT, NO_LIBRARY, NO_FUNCTION, VERSION_MISMATCH, IN_USE, UNKNOWN = 10, 12, 13, 18, 19, 999
# Uninitialized, no driver, GPU lost, reset required, GPU not found.
_GONE = (1, 9, 15, 16, 28)
_CURES = {
    NO_LIBRARY: (
        "in a pod, use the nvidia runtime class or mount the driver's root at --driver-root-ctr-path; "
        "with no GPU, try `nvdp demo` or `nvdp plan --node workstation`"
    ),
    VERSION_MISMATCH: "the library and the kernel module differ in version; reload the module or reboot",
    NO_PERMISSION: "give nvdp access to the /dev/nvidia* nodes",
}


class Failure(Exception):
    def __init__(self, function: str, code: int) -> None:
        text = pynvml.NVMLError._errcode_to_string.get(code, f"error {code}")
        super().__init__(f"{function}: {text}")
        self.code = code

    @property
    def gone(self) -> bool:
        return self.code in _GONE


class NoDriver(MachineError):
    def __init__(self, failure: Failure) -> None:
        cure = _CURES.get(failure.code, "check that `nvidia-smi` works on the host")
        super().__init__(f"cannot reach the NVIDIA driver ({failure}): {cure}")
        self.code = failure.code


def call(function: str, *arguments: object) -> Any:
    if not hasattr(pynvml, f"nvml{function}"):
        raise Failure(f"nvml{function}", NO_FUNCTION)
    try:
        return getattr(pynvml, f"nvml{function}")(*arguments)
    except pynvml.NVMLError as error:
        raise Failure(f"nvml{function}", error.value) from None
    except pynvml.NVMLLibraryMismatchError:  # how some calls say that the driver is too old for them
        raise Failure(f"nvml{function}", NO_FUNCTION) from None
    except UnicodeDecodeError as error:
        return error.object.decode(errors="replace")


def ask(function: str, *arguments: object, absent: tuple[int, ...] = ()) -> Any:
    """None where the GPU or the driver lacks the feature, or answers with a code in `absent`."""
    try:
        return call(function, *arguments)
    except Failure as failure:
        if failure.code in (NOT_SUPPORTED, NO_FUNCTION, *absent):
            return None
        raise


def try_ask(function: str, *arguments: object) -> Any:
    """For an answer that nvdp can do without: only a GPU that is gone raises."""
    try:
        return call(function, *arguments)
    except Failure as failure:
        if failure.gone:
            raise
        return None


def collect(function: str, item: Any, *arguments: object, room: int = 64) -> list[Any]:
    """For the calls that fill an array and a count."""
    items, count = (item * room)(), ctypes.c_uint(room)
    call(function, *arguments, items, ctypes.byref(count))
    return list(items[: count.value])


def start(*driver_roots: str) -> None:
    """pynvml loads the library by its bare name, which misses a driver under another root."""
    if pynvml.nvmlLib is None:
        roots = [root for root in driver_roots if root.strip("/")]
        for path in (under(root, folder) / _LIBRARY for root in roots for folder in _LIBRARY_FOLDERS):
            with suppress(OSError):
                pynvml.nvmlLib = ctypes.CDLL(str(path))
                break
    try:
        call("Init")
    except Failure as failure:
        raise NoDriver(failure) from None


def stop() -> None:
    with suppress(Failure):
        call("Shutdown")
