"""This module turns the driver's numbers for MIG profiles and devices into names such as 3g.20gb.

The names come from NVIDIA's own formula, so that they equal the stock plugin's.
"""

import re

from nvdp.hardware.driver.messages import InstanceProfile, MigDevice
from nvdp.model import MigProfile
from nvdp.planning.mig import geometry


def named_profiles(profiles: tuple[InstanceProfile, ...], gpu_mib: int | None) -> tuple[MigProfile, ...]:
    """Smallest first. One with no memory, or with an impossible size, is left out."""
    gpu_mib = gpu_mib or max((profile.memory_mib for profile in profiles), default=0)
    named = [
        MigProfile(
            name=geometry.profile_name(
                profile.slices, profile.memory_mib, gpu_mib, geometry.SUFFIXES.get(profile.nvml_index, "")
            ),
            id=profile.id,
            slices=profile.slices,
            memory_mib=profile.memory_mib,
            most=profile.most,
            size=profile.size,
            starts=profile.starts,
        )
        for profile in profiles
        if profile.memory_mib > 0
    ]
    possible = [profile for profile in named if profile.is_possible]
    return tuple(sorted(possible, key=lambda profile: (profile.slices, profile.memory_mib, profile.name)))


def profile_name(device: MigDevice, profiles: tuple[InstanceProfile, ...], gpu_mib: int | None) -> str:
    """Without privilege the formula's inputs are hidden, and the driver's own name stands in."""
    drivers = re.search(r"MIG (?P<name>(?:\dc\.)?\dg\.\d+gb(?P<suffix>\S*))", device.name or "")
    slices = device.attributes.get("slices.gi")
    if not (slices and device.memory_mib and gpu_mib):
        return drivers["name"] if drivers else "unknown"
    suffixes = {profile.id: geometry.SUFFIXES.get(profile.nvml_index, "") for profile in profiles}
    if device.profile_id in suffixes:
        suffix = suffixes[device.profile_id]
    else:
        suffix = drivers["suffix"] if drivers else ""
    compute_slices = device.attributes.get("slices.ci", 0)
    return geometry.profile_name(slices, device.memory_mib, gpu_mib, suffix, compute_slices)
