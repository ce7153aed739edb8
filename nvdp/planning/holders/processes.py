"""This module tracks each device's processes, to find those that outlive their pod.

The kubelet forgets a force-deleted pod while its containers run on, but the driver lists their processes. So
a device stays held after its last claim for as long as it has a process that is not the host's. A process is
the host's if it was on the device while no pod held it, as a display server is.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import inf
from typing import NamedTuple

from nvdp.model import EMPTY, Claim, uuid_of

# A process of the host that started beside a pod cannot be told from that pod's, so the wait has an end.
LONGEST_WAIT_SECONDS = 3600.0


class ProcessListing(NamedTuple):
    pids: Mapping[str, frozenset[int]] = EMPTY  # by the UUID of a GPU or slice
    at: float = -inf  # when the driver began to list them


@dataclass(frozen=True)
class DeviceUse:
    """It is stored, by the UUID of a GPU or slice."""

    host_pids: frozenset[int] = frozenset()
    claims: tuple[Claim, ...] = ()  # the last ones on the device
    pod_pids: frozenset[int] = frozenset()  # those that have outlived the claims
    unclaimed_at: float | None = None


def track(
    uses: Mapping[str, DeviceUse], claims: Iterable[Claim], listing: ProcessListing, now: float
) -> dict[str, DeviceUse]:
    """The uses after one more pass. A device whose processes the driver never gives has none."""
    claims_by_uuid: dict[str, list[Claim]] = defaultdict(list)
    for claim in claims:
        claims_by_uuid[uuid_of(claim.device_id)].append(claim)
    tracked = {}
    for uuid in listing.pids.keys() | uses.keys():
        use = uses.get(uuid) or DeviceUse()
        if uuid in listing.pids:
            tracked[uuid] = _next_use(use, claims_by_uuid[uuid], listing.pids[uuid], listing.at, now)
        elif use.claims:
            tracked[uuid] = _next_use(use, claims_by_uuid[uuid], use.host_pids | use.pod_pids, -inf, now)
    return {uuid: use for uuid, use in tracked.items() if use != DeviceUse()}


def _next_use(
    use: DeviceUse, claims: list[Claim], pids: frozenset[int], listed_at: float, now: float
) -> DeviceUse:
    host_pids = use.host_pids & pids
    if claims:
        # An MPS server outlives its clients, and `nvdp mps-daemon` waits for those itself.
        admitted = tuple(claim for claim in claims if (claim.pod_uid or claim.listed) and not claim.mps)
        return DeviceUse(host_pids, admitted)
    unclaimed_at = now if use.unclaimed_at is None else use.unclaimed_at
    # A listing from before the pod's end may lack a process that has opened the device since.
    may_be_in_use = pids != host_pids or listed_at < unclaimed_at
    if use.claims and may_be_in_use and now < unclaimed_at + LONGEST_WAIT_SECONDS:
        return replace(use, host_pids=host_pids, pod_pids=pids - host_pids, unclaimed_at=unclaimed_at)
    return DeviceUse(host_pids=pids)


def lingering(uses: Mapping[str, DeviceUse]) -> dict[Claim, frozenset[int]]:
    """The claims that the kubelet has dropped, each with its processes; none if they are not yet listed."""
    return {
        claim._replace(listed=False, forgotten=False): use.pod_pids
        for use in uses.values()
        if use.unclaimed_at is not None
        for claim in use.claims
    }


def give_up_times(uses: Mapping[str, DeviceUse]) -> list[float]:
    return [use.unclaimed_at + LONGEST_WAIT_SECONDS for use in uses.values() if use.unclaimed_at is not None]


def awaits_listing(uses: Mapping[str, DeviceUse], listed_at: float) -> bool:
    """Whether a pod has ended since the driver last listed the processes."""
    return any(use.unclaimed_at is not None and listed_at < use.unclaimed_at for use in uses.values())
