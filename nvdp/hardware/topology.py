"""How closely each pair of GPUs is linked, on the stock plugin's scale."""

from collections import Counter
from contextlib import suppress
from itertools import combinations

from nvdp.config.selectors import pci_address
from nvdp.hardware import nvml
from nvdp.model import Gpu

_NVLINK_SCORE = 100
_MOST_NVLINKS = 36
_SWITCH_TYPE = 2
_SWITCH = "switch"


def links(attached: list[tuple[Gpu, nvml.Handle]]) -> dict[str, dict[str, int]]:
    ends = {gpu.uuid: _nvlink_ends(handle) for gpu, handle in attached}
    scores: dict[str, dict[str, int]] = {gpu.uuid: {} for gpu, _ in attached}
    for (a, a_handle), (b, b_handle) in combinations(attached, 2):
        direct = ends[a.uuid][b.pci] if b.pci else 0
        switched = min(ends[a.uuid][_SWITCH], ends[b.uuid][_SWITCH])
        score = _pcie_score(a_handle, b_handle) + _NVLINK_SCORE * (direct + switched)
        scores[a.uuid][b.uuid] = scores[b.uuid][a.uuid] = score
    return scores


def _pcie_score(a: nvml.Handle, b: nvml.Handle) -> int:
    """NVML's levels run from 0 (one board) to 50 (across sockets)."""
    try:
        return 60 - int(nvml.call("DeviceGetTopologyCommonAncestor", a, b))
    except nvml.Failure:
        return 0


def _nvlink_ends(handle: nvml.Handle) -> Counter[str | None]:
    ends: Counter[str | None] = Counter()
    for link in range(_MOST_NVLINKS):
        with suppress(nvml.Failure):
            if not nvml.call("DeviceGetNvLinkState", handle, link):
                continue
            if nvml.try_ask("DeviceGetNvLinkRemoteDeviceType", handle, link) == _SWITCH_TYPE:
                ends[_SWITCH] += 1
            else:
                ends[pci_address(nvml.call("DeviceGetNvLinkRemotePciInfo", handle, link).busId)] += 1
    return ends
