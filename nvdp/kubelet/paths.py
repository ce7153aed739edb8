"""This module gives the paths of the kubelet's sockets and checkpoint, and of nvdp's own sockets.

All follow from the registration socket, since the kubelet looks for plugins in that folder.
"""

import os
import re
from pathlib import Path
from typing import NamedTuple

from nvdp.support.errors import InputError
from nvdp.support.files import identity
from nvdp.support.sockets import is_listening

DEFAULT_SOCKET = "/var/lib/kubelet/device-plugins/kubelet.sock"
OWN_SOCKETS = "nvdp-*.sock"
_LONGEST_PATH = 105  # grpcio's limit; Linux allows 107


class KubeletPaths(NamedTuple):
    socket: Path
    pod_resources: Path
    registers: bool = True

    @classmethod
    def of(cls, socket: str, pod_resources: str | None = None) -> "KubeletPaths":
        """An empty `socket` means serving in the usual folder without registering, as for stock."""
        path = Path(socket or DEFAULT_SOCKET).absolute()
        usual_pod_resources = path.parent.parent / "pod-resources/kubelet.sock"
        paths = cls(path, Path(pod_resources or usual_pod_resources), registers=bool(socket))
        if len(os.fsencode(paths.fresh_socket(""))) > _LONGEST_PATH:
            raise InputError(f"--kubelet-socket: {path.parent} is too long a path for sockets; use a shorter")
        return paths

    @property
    def folder(self) -> Path:
        return self.socket.parent

    @property
    def checkpoint(self) -> Path:
        return self.folder / "kubelet_internal_checkpoint"

    @property
    def durable_dir(self) -> Path:
        """For what must outlive a reboot. A starting kubelet deletes sockets, but leaves folders alone."""
        return self.folder / "nvdp"

    def kubelet_run(self) -> str | None:
        """Tells one run of the kubelet from the next. None while none listens."""
        return self.socket_identity() if is_listening(self.socket) else None

    def socket_identity(self) -> str | None:
        version = identity(self.socket)
        return None if version is None else "-".join(map(str, version))

    def has_stock_plugin(self, resource: str) -> bool:
        return is_listening(self.folder / f"nvidia-{resource.rpartition('/')[2]}.sock")

    def fresh_socket(self, resource: str) -> Path:
        # The kubelet never redials, and newer ones refuse a path they have seen.
        ending = f"-{os.urandom(4).hex()}.sock"
        room = _LONGEST_PATH - len(os.fsencode(self.folder / f"nvdp-{ending}"))
        name = re.sub(r"[^A-Za-z0-9.-]", "-", resource.rpartition("/")[2])
        return self.folder / f"nvdp-{name[: max(room, 0)]}{ending}"
