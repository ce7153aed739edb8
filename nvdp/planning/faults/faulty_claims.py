"""This module finds the claims whose GPU or slice has a fault of its own, so that their pods can be evicted.

It is stricter than the plan, which withdraws a GPU on any doubt. A withdrawal can be undone, and an eviction
cannot, so a GPU that is silent along with the whole driver does not count here.
"""

from collections.abc import Mapping

from nvdp.model import Claim, Node, Reading, Unit, uuid_of
from nvdp.planning.facts import Holders
from nvdp.planning.faults import xids

_SILENCES = frozenset(map(xids.describe, (xids.LOST, xids.HUNG)))


def faulty_claims(
    node: Node, faults: Mapping[str, str], readings: Mapping[str, Reading], holders: Holders
) -> dict[Claim, str]:
    """Each such claim, with a phrase that names the device and its fault.

    `readings` is empty while the driver is absent, stalled or released.
    """
    lost = _lost_alone(node, readings)
    own_faults = {
        uuid: fault
        for uuid, fault in faults.items()
        if uuid in lost or not _SILENCES.issuperset(fault.split(", "))
    }
    units = {unit.uuid: unit for unit in node.units()}
    has_unreadable = bool(node.unreadable) and any(not reading.lost for reading in readings.values())
    found = {}
    for claim in holders.claims:
        uuid = uuid_of(claim.device_id)
        last_form = holders.forms.get(uuid)
        # A slice that is no longer listed still shares the fate of its card.
        if unit := units.get(uuid) or (last_form and units.get(last_form.parent)):
            related = _sharing_faults(unit) if unit.uuid == uuid else (uuid, unit.uuid)
            if fault := next(filter(None, map(own_faults.get, related)), None):
                found[claim] = f"{unit} has a fault: {fault}"
        elif has_unreadable and uuid.startswith(("GPU-", "MIG-")):
            # It failed before nvdp's first poll of this boot, so nvdp never learned its UUID.
            found[claim] = f"{uuid} has a fault: {xids.describe(xids.LOST)}"
    return found


def _sharing_faults(unit: Unit) -> tuple[str, ...]:
    """The UUIDs whose faults are this unit's too."""
    own_slices = unit.gpu.slices if unit.gpu and not unit.slice else ()
    return unit.parent, unit.uuid, *(part.uuid for part in own_slices)


def _lost_alone(node: Node, readings: Mapping[str, Reading]) -> set[str]:
    """The GPUs that do not answer now, unless that is true of every one of several."""
    lost = {uuid for uuid, reading in readings.items() if reading.lost}
    return lost if len(node.gpus) == 1 or len(lost) < len(readings) else set()
