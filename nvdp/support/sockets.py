"""Unix sockets as files."""

import socket
from pathlib import Path


def is_listening(path: Path) -> bool:
    """A socket file outlives its process, so only connecting tells."""
    with socket.socket(socket.AF_UNIX) as probe:
        probe.setblocking(False)
        try:
            probe.connect(str(path))
        except BlockingIOError:
            return True
        except OSError:
            return False
    return True
