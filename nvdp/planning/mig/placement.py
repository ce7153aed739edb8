"""This module finds a place in a GPU's memory for each MIG instance, which may begin only at some places.

It uses only the GPU's own profiles, so it works for models that nvdp has never heard of.
"""

from collections import Counter
from collections.abc import Sequence

from nvdp.model import Layout, MigProfile, Placed


class DoesNotFit(Exception):
    """The message says why, and what would fit."""


def solve(layout: Layout, profiles: Sequence[MigProfile]) -> tuple[Placed, ...]:
    """Largest first, which is the order to create them in."""
    wanted = _instances(layout, profiles)
    placements = search(wanted, max(profile.slices for profile in profiles))
    if placements is None:
        raise DoesNotFit(f"the layout {layout} does not fit; {_what_fits(profiles)}")
    return placements


def search(wanted: Sequence[MigProfile], total_slices: int) -> tuple[Placed, ...] | None:
    too_many = any(count > profile.most for profile, count in Counter(wanted).items())
    if too_many or sum(profile.slices for profile in wanted) > total_slices:
        return None
    ordered = sorted(wanted, key=lambda profile: (-profile.size, -profile.slices, profile.id))

    def extend(placed: tuple[Placed, ...], used: int) -> tuple[Placed, ...] | None:
        if len(placed) == len(ordered):
            return placed
        profile = ordered[len(placed)]
        # Equal instances are interchangeable, so try them in rising order only.
        after = placed[-1].start if placed and placed[-1].profile == profile else -1
        for start in sorted(profile.starts):
            span = ((1 << profile.size) - 1) << start
            if start > after and not used & span:
                complete = extend((*placed, Placed(profile, start)), used | span)
                if complete is not None:
                    return complete
        return None

    return extend((), 0)


def _instances(layout: Layout, profiles: Sequence[MigProfile]) -> list[MigProfile]:
    if layout.count:
        if layout.count not in (equal := _by_count(profiles)):
            raise DoesNotFit(f"it cannot be cut into {layout}; {_what_fits(profiles)}")
        return [equal[layout.count]] * layout.count
    by_name = {profile.name: profile for profile in profiles}
    wanted: list[MigProfile] = []
    for name, count in layout.parts or ((layout.fill or "", 0),):
        if name not in by_name:
            raise DoesNotFit(f"it has no profile {name}; {_what_fits(profiles)}")
        wanted += [by_name[name]] * (count or by_name[name].most)
    return wanted


def _by_count(profiles: Sequence[MigProfile]) -> dict[int, MigProfile]:
    """For each count, the largest profile without a suffix of which exactly that many fit."""
    plain = (profile for profile in profiles if profile.name.endswith("gb"))
    smallest_first = sorted(plain, key=lambda profile: (profile.slices, profile.memory_mib))
    return {profile.most: profile for profile in smallest_first}


def _what_fits(profiles: Sequence[MigProfile]) -> str:
    counts = ", ".join(map(str, sorted(_by_count(profiles))))
    fills = ", ".join(f"{profile.most} x {profile.name}" for profile in profiles)
    slices = max(profile.slices for profile in profiles)
    return f"what fits: a count of {counts}, or {fills}, or a mix within {slices} slices and its memory"
