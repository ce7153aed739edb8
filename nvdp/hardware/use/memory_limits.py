"""This module says whether the driver can limit a container's GPU memory on this host.

Where it cannot, the container toolkit fails each container that is given a limit. So any doubt means no.
"""

import re

from nvdp.hardware import host

_FIRST_DRIVER = 615


def are_supported(driver: str | None) -> bool:
    major = re.match(r"\d+", driver or "")
    if not major or int(major[0]) < _FIRST_DRIVER:
        return False
    is_switched_off = re.search(r"RmMemacctMode=(0x)?0+\b", host.read("/proc/driver/nvidia/params"), re.I)
    return not is_switched_off and _has_suitable_cgroups()


def _has_suitable_cgroups() -> bool:
    """It takes cgroup v2. On a kernel with the dmem controller, containers must have that one enabled."""
    unified = re.fullmatch(r"0::(.*)", host.read("/proc/self/cgroup"))
    if not unified:
        return False
    own = f"/sys/fs/cgroup{unified[1]}"
    statistics = host.read(f"{own}/cgroup.stat")
    is_dmem_enabled = "dmem" in host.read(f"{own}/cgroup.controllers").split()
    return bool(statistics) and (is_dmem_enabled or "nr_subsys_dmem" not in statistics)
