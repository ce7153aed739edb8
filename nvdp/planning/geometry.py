"""MIG profile names, and the shapes that NVIDIA's seven-slice GPUs have in common."""

from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256
from math import ceil

from nvdp.model import Gpu, MigProfile, Placed, Slice, as_uuid

# By NVML's GPU instance profile index.
SUFFIXES = {7: "+me", 8: "+me", 13: "-me", 14: "-me", 15: "+me.all", 16: "+me.all"}
SUFFIXES |= dict.fromkeys((10, 11, 12, 17), "+gfx")

# ID, slices, eighths of memory, most at once, starts.
_SEVEN_SLICE_SHAPES = (
    (19, 1, 1, 7, (0, 1, 2, 3, 4, 5, 6)),
    (15, 1, 2, 4, (0, 2, 4, 6)),
    (14, 2, 2, 3, (0, 2, 4)),
    (9, 3, 4, 2, (0, 4)),
    (5, 4, 4, 1, (0,)),
    (0, 7, 8, 1, (0,)),
)


def profile_name(slices: int, memory_mib: int, parent_mib: int, suffix: str = "", compute: int = 0) -> str:
    """The name that NVIDIA's tools give a profile. They round halves up, which `round` does not."""
    eighths = ceil(8 * memory_mib / parent_mib)
    gigabytes = (eighths * ceil(parent_mib / 1024) + 4) // 8
    return f"{f'{compute}c.' if 0 < compute < slices else ''}{slices}g.{gigabytes}gb{suffix}"


def seven_slice_profiles(memory_mib: int) -> tuple[MigProfile, ...]:
    eighth = memory_mib // 8 * 97 // 100  # the driver keeps a little of each
    return tuple(
        MigProfile(
            profile_name(slices, eighth * size, memory_mib), id_, slices, eighth * size, most, size, at
        )
        for id_, slices, size, most, at in _SEVEN_SLICE_SHAPES
    )


def cut(gpu: Gpu, placements: Iterable[Placed] | None) -> Gpu:
    """The GPU as it would be with these instances, or with MIG off. The slices' UUIDs are made up."""
    slices = []
    for index, (profile, start) in enumerate(sorted(placements or (), key=lambda placed: placed.start)):
        uuid = "MIG-" + as_uuid(sha256(f"{gpu.uuid}/{profile.id}/{start}".encode()).hexdigest())
        counts = {"slices.gi": profile.slices, "slices.ci": profile.slices}
        slices.append(Slice(uuid, index, profile.name, start + 1, profile.memory_mib, (), counts))
    return replace(gpu, mig=placements is not None, mig_pending=False, slices=tuple(slices))
