"""This module gives the folder `shm` in the MPS root a tmpfs of its own, with a size limit.

An MPS server and its clients share that folder as their /dev/shm. The root lies in the host's /run, which a
client could otherwise fill, and so stop the node's other programs.
"""

import ctypes
import os
import re
from pathlib import Path

from nvdp.mps.shared_files import REPORT
from nvdp.support.errors import MachineError
from nvdp.support.reasons import Reason, ReasonType

UNBOUNDED = ReasonType(
    "MpsSharedMemoryUnbounded",
    "MPS clients can fill the file system that holds {folder}, because {cause}",
    "The shared memory of MPS clients has no size limit of its own. MPS works all the same. Give "
    "`nvdp mps-daemon` a privileged pod. On a node where MPS has already run without the limit, that comes "
    "with the next reboot.",
)
_UNITS = {"": 1, "k": 10**3, "M": 10**6, "G": 10**9, "T": 10**12}
_UNITS |= {"Ki": 2**10, "Mi": 2**20, "Gi": 2**30, "Ti": 2**40}
_MS_NOSUID = 2
_MS_NODEV = 4
_MS_NOEXEC = 8
_MS_REMOUNT = 32


def tmpfs_size(text: str) -> str | None:
    """A Kubernetes quantity, or a share of the node's memory, as tmpfs takes it. To tmpfs, 0 is no limit."""
    match = re.fullmatch(r"([1-9][0-9]{0,14})(\D*)", text)
    if match and match[2] in _UNITS:
        return str(int(match[1]) * _UNITS[match[2]])
    return text if match and match[2] == "%" else None


def prepare(root: Path, size: str) -> Reason | None:
    """Returns a warning if the folder is left without a limit. Raises MachineError if it cannot be made.

    The tmpfs is never unmounted, because clients keep the one that they started with.
    """
    folder = root / "shm"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        folder.chmod(0o1777)
    except OSError as error:
        raise MachineError(
            f"cannot write to {root} ({error.strerror}); give a writable --mps-root"
        ) from error
    is_mounted = folder.is_mount()
    if not is_mounted and (root / REPORT).exists():
        cause = f"running pods may still use the plain folder; reboot, or delete {REPORT} while none does"
        return UNBOUNDED(folder=str(folder), cause=cause)
    try:
        _mount_tmpfs(folder, size, remount=is_mounted)
    except OSError as error:
        return UNBOUNDED(
            folder=str(folder), cause=f"a tmpfs with size={size} cannot be mounted ({error.strerror})"
        )
    return None


def _mount_tmpfs(folder: Path, size: str, *, remount: bool) -> None:
    flags = _MS_NOSUID | _MS_NODEV | _MS_NOEXEC | (_MS_REMOUNT if remount else 0)
    options = f"size={size},mode=1777"
    libc = ctypes.CDLL(None, use_errno=True)
    if libc.mount(b"shm", bytes(folder), b"tmpfs", ctypes.c_ulong(flags), options.encode()):
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
