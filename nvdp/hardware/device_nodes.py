"""This module makes the device nodes that a container needs and the driver does not make.

These are the nodes of IMEX channels, and the capability nodes of MIG slices that were cut from inside a
container.
"""

import os
import re
import stat
from collections.abc import Iterable
from pathlib import Path

from nvdp.config.settings import Flags
from nvdp.hardware import host
from nvdp.model import Slice, Unit
from nvdp.support.files import under

_CAPABILITY_NODE = re.compile(r"/dev/nvidia-caps/nvidia-cap(\d+)")
# Containers inherit these modes, and need not run as root. Reading a capability node is what grants it.
_CHANNEL_MODE = 0o666
_CAPABILITY_MODE = 0o444


def channel_problem(flags: Flags, channel: int, *, create: bool) -> str | None:
    """Why a container cannot be given this IMEX channel, after making its node if that is all it lacks."""
    (name,) = Unit.channel(channel).nodes
    path = under(host.dev_root(flags), name)
    major = _major_number("nvidia-caps-imex-channels")
    count = host.imex_channel_count()
    if count is not None and channel >= count:
        return f"the driver has {count} IMEX channels; raise NVreg_ImexChannelCount"
    try:
        status = path.stat()
    except OSError:
        if major is None:
            return f"{name} is absent, and /proc/devices shows no IMEX channels; load a driver with IMEX"
        if not create:
            return None
        device = os.makedev(major, channel)
        return _make_node(path, name, device, _CHANNEL_MODE, cure="allow it (chart: imex.createChannels)")
    has_numbers = os.minor(status.st_rdev) == channel and major in (None, os.major(status.st_rdev))
    if not (stat.S_ISCHR(status.st_mode) and has_numbers):
        return f"{name} is not the driver's device for channel {channel}; delete it on the host"
    return None


def make_capability_nodes(flags: Flags, slices: Iterable[Slice]) -> str | None:
    """Make the nodes that these slices lack on the host. Returns the first problem, with its cure."""
    root = host.dev_root(flags)
    major = _major_number("nvidia-caps")
    problems = []
    for name in (name for mig_slice in slices for name in mig_slice.nodes):
        match = _CAPABILITY_NODE.fullmatch(name)
        if match is None or os.path.exists(under(root, name)):
            continue
        if major is None:
            return f"{name} is absent, and /proc/devices shows no nvidia-caps; check the driver"
        device = os.makedev(major, int(match[1]))
        cure = "give it the host's /dev writable, with CAP_MKNOD,"
        problems.append(_make_node(under(root, name), name, device, _CAPABILITY_MODE, cure=cure))
    return next(filter(None, problems), None)


def _major_number(driver_name: str) -> int | None:
    match = re.search(rf"^ *(\d+) {driver_name}$", host.read("/proc/devices"), re.MULTILINE)
    return int(match[1]) if match else None


def _make_node(path: Path, name: str, device: int, mode: int, *, cure: str) -> str | None:
    try:
        path.parent.mkdir(exist_ok=True)
        os.mknod(path, stat.S_IFCHR, device)
        path.chmod(mode)
    except FileExistsError:
        return None  # the toolkit's hook makes them too
    except OSError as error:
        command = f"mknod -m {mode:o} {name} c {os.major(device)} {os.minor(device)}"
        problem = f"{name} is absent and nvdp cannot make it ({error.strerror})"
        return f"{problem}; {cure} or run `{command}` on the host"
    return None
