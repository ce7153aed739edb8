"""This module finds the pod and the container of a process, from /proc alone.

The cgroup gives the pod's UID and the container's ID. The container's name is in the path of its termination
log, which the kubelet mounts into every container. So neither the API server nor the runtime has to be asked.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from nvdp.hardware.use.samples import Owner
from nvdp.support.files import read_text

# From a private cgroup namespace a path starts with /../.. and may lack kubepods, so only its end is matched.
# A static pod's UID is a hash with no dashes, and the systemd driver writes each dash as an underscore.
_CONTAINER = re.compile(r"pod([0-9a-f][-_0-9a-f]{31,35})(?:\.slice)?[/:](?:[-a-z]+[-:])?[0-9a-f]{64}")
_MPS_SERVER = "nvidia-cuda-mps"  # the kernel keeps 15 characters of a name


def pod_uid(cgroup: str) -> str:
    """From the text of /proc/PID/cgroup, under either version and either driver. Empty outside a pod."""
    uids = _CONTAINER.findall(cgroup)
    return uids[-1].replace("_", "-") if uids else ""


def pod_of(pid: int) -> str | None:
    """The UID of the process's pod. None for a process of the host, or one that has ended."""
    return pod_uid(read_text(Path(f"/proc/{pid}/cgroup")) or "") or None


def container_name(mountinfo: str, uid: str) -> str | None:
    found = re.search(rf"/{uid}/containers/([-a-z0-9]+)/[0-9a-f]+ ", mountinfo)
    return found[1] if found else None


class Owners:
    def __init__(self, proc: Path = Path("/proc")) -> None:
        self._proc = proc
        self._known: dict[int, tuple[str, Owner]] = {}  # with its cgroup, since a PID can be used again
        self._sees_pods = False

    def find(self, pids: Iterable[int]) -> dict[int, Owner]:
        """A process that has ended keeps the owner that the last call found, or else is left out."""
        self._known = {pid: found for pid in pids if (found := self._look_up(pid))}
        return {pid: owner for pid, (_, owner) in self._known.items()}

    def sees_pods(self) -> bool:
        """Whether a process of another pod shows. Every pod that runs has one, so this tells of hostPID."""
        if not self._sees_pods:
            own = pod_uid(self._read("self", "cgroup"))
            pids = (path.name for path in self._proc.iterdir() if path.name.isdigit())
            self._sees_pods = any(pod_uid(self._read(pid, "cgroup")) not in ("", own) for pid in pids)
        return self._sees_pods

    def _look_up(self, pid: int) -> tuple[str, Owner] | None:
        known = self._known.get(pid)
        cgroup = self._read(pid, "cgroup")
        if not cgroup or (known and known[0] == cgroup):
            return known
        uid = pod_uid(cgroup)
        mountinfo = self._read(pid, "mountinfo") if uid else ""
        name = self._read(pid, "comm")
        if not name:
            return None
        return cgroup, Owner(uid, container_name(mountinfo, uid), name.startswith(_MPS_SERVER))

    def _read(self, pid: int | str, name: str) -> str:
        return read_text(self._proc / f"{pid}/{name}") or ""
