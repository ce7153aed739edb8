"""This module knows how NVIDIA names MIG profiles, and which profiles its GPUs usually have.

A preview needs that, because many drivers list no profiles while MIG is off. A real change always uses
the profiles that the driver gives.
"""

from collections.abc import Iterable
from dataclasses import replace
from hashlib import sha256
from math import ceil
from typing import NamedTuple

from nvdp.config import names
from nvdp.model import Gpu, MigProfile, Placed, Slice, as_uuid

# By NVML's GPU instance profile index.
SUFFIXES = {7: "+me", 8: "+me", 13: "-me", 14: "-me", 15: "+me.all", 16: "+me.all"}
SUFFIXES |= dict.fromkeys((10, 11, 12, 17), "+gfx")


class _Shape(NamedTuple):
    """A profile without its amount of memory. A GPU's last shape is the whole of it."""

    id: int
    slices: int
    size: int
    most: int
    starts: tuple[int, ...]


_SEVEN_SLICES = (
    _Shape(id=19, slices=1, size=1, most=7, starts=(0, 1, 2, 3, 4, 5, 6)),
    _Shape(id=15, slices=1, size=2, most=4, starts=(0, 2, 4, 6)),
    _Shape(id=14, slices=2, size=2, most=3, starts=(0, 2, 4)),
    _Shape(id=9, slices=3, size=4, most=2, starts=(0, 4)),
    _Shape(id=5, slices=4, size=4, most=1, starts=(0,)),
    _Shape(id=0, slices=7, size=8, most=1, starts=(0,)),
)
_FOUR_SLICES = (
    _Shape(id=14, slices=1, size=1, most=4, starts=(0, 1, 2, 3)),
    _Shape(id=5, slices=2, size=2, most=2, starts=(0, 2)),
    _Shape(id=0, slices=4, size=4, most=1, starts=(0,)),
)
_TWO_SLICES = (
    _Shape(id=5, slices=1, size=1, most=2, starts=(0, 1)),
    _Shape(id=0, slices=2, size=2, most=1, starts=(0,)),
)
# By the start of the model's name. Every other model with MIG has seven slices.
_SHAPES = {
    "a30": _FOUR_SLICES,
    "rtx-pro-6000": _FOUR_SLICES,
    "rtx-pro-5000": _TWO_SLICES,
    "rtx-pro-4500": _TWO_SLICES,
}


def profile_name(slices: int, memory_mib: int, parent_mib: int, suffix: str = "", compute: int = 0) -> str:
    """The name that NVIDIA's tools give a profile. They round halves up, which `round` does not."""
    eighths = ceil(8 * memory_mib / parent_mib)
    gigabytes = (eighths * ceil(parent_mib / 1024) + 4) // 8
    prefix = f"{compute}c." if 0 < compute < slices else ""
    return f"{prefix}{slices}g.{gigabytes}gb{suffix}"


def usual_profiles(product: str, memory_mib: int) -> tuple[MigProfile, ...]:
    return _profiles(_shapes_of(product), memory_mib)


def seven_slice_profiles(memory_mib: int) -> tuple[MigProfile, ...]:
    return _profiles(_SEVEN_SLICES, memory_mib)


def slice_count(gpu: Gpu) -> int:
    """How many compute slices the whole GPU has."""
    return (
        max(profile.slices for profile in gpu.profiles)
        if gpu.profiles
        else _shapes_of(gpu.product)[-1].slices
    )


def _shapes_of(product: str) -> tuple[_Shape, ...]:
    model = names.model_name(product)
    return next((shapes for start, shapes in _SHAPES.items() if model.startswith(start)), _SEVEN_SLICES)


def _profiles(shapes: tuple[_Shape, ...], memory_mib: int) -> tuple[MigProfile, ...]:
    slot_mib = memory_mib // shapes[-1].size * 97 // 100  # the driver keeps a little of each
    return tuple(
        MigProfile(
            name=profile_name(shape.slices, slot_mib * shape.size, memory_mib),
            memory_mib=slot_mib * shape.size,
            **shape._asdict(),
        )
        for shape in shapes
    )


def cut(gpu: Gpu, placements: Iterable[Placed] | None) -> Gpu:
    """The GPU as it would be with these instances, or with MIG off. The slices' UUIDs are made up."""
    slices = [
        Slice(
            uuid="MIG-" + as_uuid(sha256(f"{gpu.uuid}/{profile.id}/{start}".encode()).hexdigest()),
            index=index,
            profile=profile.name,
            gpu_instance=start + 1,
            memory_mib=profile.memory_mib,
            attributes={"slices.gi": profile.slices, "slices.ci": profile.slices},
        )
        for index, (profile, start) in enumerate(sorted(placements or (), key=lambda placed: placed.start))
    ]
    return replace(gpu, mig=placements is not None, mig_pending=False, slices=tuple(slices))
