"""The kubelet forgets a force-deleted pod while its containers run on, but the driver lists their processes.

So a device stays held after its last claim for as long as it has a process that is not the host's. A process
is the host's if it was on the device while no pod held it, as a display server is.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace

from nvdp.model import Claim, uuid_of

# A process of the host that started beside a pod cannot be told from that pod's, so the wait has an end.
LONGEST_WAIT_SECONDS = 3600.0


@dataclass(frozen=True)
class DeviceUse:
    """It is stored, by the UUID of a GPU or slice."""

    host_pids: frozenset[int] = frozenset()
    claims: tuple[Claim, ...] = ()  # the last ones on the device
    pod_pids: frozenset[int] = frozenset()  # those that have outlived the claims
    unclaimed_at: float | None = None


def track(
    uses: Mapping[str, DeviceUse],
    claims: Iterable[Claim],
    processes: Mapping[str, frozenset[int]],
    now: float,
) -> dict[str, DeviceUse]:
    """The uses after one more pass. A device whose processes the driver does not give has none."""
    claims_by_uuid: dict[str, list[Claim]] = defaultdict(list)
    for claim in claims:
        claims_by_uuid[uuid_of(claim.device_id)].append(claim)
    tracked = {
        uuid: _next_use(uses.get(uuid) or DeviceUse(), claims_by_uuid[uuid], pids, now)
        for uuid, pids in processes.items()
    }
    return {uuid: use for uuid, use in tracked.items() if use != DeviceUse()}


def _next_use(use: DeviceUse, claims: list[Claim], pids: frozenset[int], now: float) -> DeviceUse:
    host_pids = use.host_pids & pids
    if claims:
        # An MPS server outlives its clients, and `nvdp mps-daemon` waits for those itself.
        return DeviceUse(
            host_pids, tuple(claim for claim in claims if (claim.pod_uid or claim.listed) and not claim.mps)
        )
    unclaimed_at = now if use.unclaimed_at is None else use.unclaimed_at
    if use.claims and pids != host_pids and now - unclaimed_at < LONGEST_WAIT_SECONDS:
        return replace(use, host_pids=host_pids, pod_pids=pids - host_pids, unclaimed_at=unclaimed_at)
    return DeviceUse(host_pids=pids)


def lingering(uses: Mapping[str, DeviceUse]) -> dict[Claim, frozenset[int]]:
    """The claims that the kubelet has dropped, each with the processes that still stand for it."""
    return {
        claim._replace(listed=False, forgotten=False): use.pod_pids
        for use in uses.values()
        if use.pod_pids
        for claim in use.claims
    }
