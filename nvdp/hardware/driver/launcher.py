"""This module starts the NVML child's process.

It imports next to nothing, so that the daemon can start its first child before it loads its own libraries,
and the two interpreters get ready side by side. A child leaves NVML alone until its first request.
"""

import os
import subprocess
import sys
from contextlib import suppress

import nvdp

# pynvml imports find_library and never calls it. With what that imports in turn, it would cost 2 MiB.
_PROGRAM = (
    "import sys, types; sys.modules['ctypes.util'] = types.SimpleNamespace(find_library=lambda name: None); "
    "from nvdp.hardware.child.request_loop import main; main()"
)
_prestarted: list["subprocess.Popen[bytes]"] = []


def prestart() -> None:
    """Have a child ready for the next `launch`, which reports it if none can be started."""
    with suppress(OSError):
        _prestarted.append(launch())


def cancel_prestart() -> None:
    while _prestarted:
        _prestarted.pop().communicate()


def launch() -> "subprocess.Popen[bytes]":
    if _prestarted:
        return _prestarted.pop()
    # Skipping `site` saves memory, but also the hook by which an editable install is found.
    search_path = [*sys.path, os.path.dirname(nvdp.__path__[0])]
    return subprocess.Popen(
        [sys.executable, "-S", "-P", "-c", _PROGRAM],
        bufsize=0,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
        process_group=0,  # a terminal's signals are for the daemon, which ends the child itself
    )
