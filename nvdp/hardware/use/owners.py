"""This module finds the pod and the container of a process, from /proc alone.

The cgroup gives the pod's UID. The container's name is in the path of its termination log, which the kubelet
mounts into every container. So neither the API server nor the runtime has to be asked.
"""

import re
from collections.abc import Iterable
from pathlib import Path

from nvdp.hardware.use.samples import Owner
from nvdp.support.files import read_text

_PROC = Path("/proc")
_CONTAINER_ID = "[0-9a-f]{64}"
# A static pod's is a hash with no dashes, and the systemd driver writes each dash as an underscore.
_UID = "[0-9a-f][-_0-9a-f]{31,35}"
# From a private cgroup namespace a path starts with /../.. and may lack kubepods, so only its end is matched.
_POD_CGROUP = re.compile(rf"pod({_UID})(?:\.slice)?[/:](?:[-a-z]+[-:])?{_CONTAINER_ID}")
_TERMINATION_LOG = re.compile(rf"/({_UID})/containers/([-a-z0-9]+)/[0-9a-f]+ ")
_MPS_SERVER = "nvidia-cuda-mps"  # the kernel keeps 15 characters of a name


def pod_uid(cgroup: str) -> str:
    """From the text of /proc/PID/cgroup, under either version and either driver. Empty if it names no pod."""
    uids = _POD_CGROUP.findall(cgroup)
    return uids[-1].replace("_", "-") if uids else ""


def _pod_of(process: Path) -> str:
    return _owner(process, read_text(process / "cgroup") or "").pod_uid


def _owner(process: Path, cgroup: str) -> Owner:
    if not re.search(_CONTAINER_ID, cgroup):
        return Owner()
    names = dict(_TERMINATION_LOG.findall(read_text(process / "mountinfo") or ""))
    uid = pod_uid(cgroup) or next(iter(names), "")  # with cgroupsPerQOS off, a pod has no cgroup
    return Owner(uid, names.get(uid))


class Owners:
    def __init__(self, proc: Path = _PROC) -> None:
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
            own = _pod_of(self._proc / "self")
            processes = (path for path in self._proc.iterdir() if path.name.isdigit())
            self._sees_pods = any(_pod_of(process) not in ("", own) for process in processes)
        return self._sees_pods

    def _look_up(self, pid: int) -> tuple[str, Owner] | None:
        known = self._known.get(pid)
        process = self._proc / str(pid)
        cgroup = read_text(process / "cgroup")
        if not cgroup or (known and known[0] == cgroup):
            return known
        owner = _owner(process, cgroup)
        name = read_text(process / "comm")  # last, so that it also shows that the others were whole
        return (cgroup, owner._replace(is_mps_server=name.startswith(_MPS_SERVER))) if name else None
