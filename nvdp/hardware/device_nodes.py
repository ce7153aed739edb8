"""The driver does not make every device node that a container needs, so nvdp makes the missing ones."""

import os
import re
import stat
from pathlib import Path

from nvdp.config.settings import Flags
from nvdp.hardware.host import dev_root, imex_channel_count, read
from nvdp.model import Unit
from nvdp.support.files import under


def channel_problem(flags: Flags, channel: int, *, create: bool) -> str | None:
    """Why a container cannot be given this IMEX channel, after making its node if that is all it lacks."""
    (name,) = Unit.channel(channel).nodes
    path = under(dev_root(flags), name)
    found = re.search(r"^ *(\d+) nvidia-caps-imex-channels$", read("/proc/devices"), re.MULTILINE)
    major, count = int(found[1]) if found else None, imex_channel_count()
    if count is not None and channel >= count:
        return f"the driver has {count} IMEX channels; raise NVreg_ImexChannelCount"
    try:
        status = path.stat()
    except OSError:
        if major is None:
            return f"{name} is absent, and /proc/devices shows no IMEX channels; load a driver with IMEX"
        return _make_channel(path, name, major, channel) if create else None
    numbers = os.major(status.st_rdev), os.minor(status.st_rdev)
    if not stat.S_ISCHR(status.st_mode) or numbers != (major or numbers[0], channel):
        return f"{name} is not the driver's device for channel {channel}; delete it on the host"
    return None


def _make_channel(path: Path, name: str, major: int, channel: int) -> str | None:
    try:
        path.parent.mkdir(exist_ok=True)
        os.mknod(path, stat.S_IFCHR, os.makedev(major, channel))
        path.chmod(0o666)  # containers inherit the mode, and need not run as root
    except OSError as error:
        command = f"mknod -m 666 {name} c {major} {channel}"
        cure = f"allow it (chart: imex.createChannels) or run `{command}` on the host"
        return f"{name} is absent and nvdp cannot make it ({error.strerror}); {cure}"
    return None
