"""This module derives the Node's Events from two published statuses. It does no I/O.

The earlier status may be one that another daemon left on the Node, which is why a restart repeats nothing.
"""

from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from msgspec.structs import replace

from nvdp.kube import published
from nvdp.kube.published import NodeStatus, WithheldDevice, summary
from nvdp.model import State

FAULT = "GpuFault"
WAITING = "GpuWaiting"


class Announcement(NamedTuple):
    """What one Kubernetes Event says."""

    reason: str
    message: str

    @property
    def is_warning(self) -> bool:
        return self.reason in (FAULT, "GpuConfigRejected")


def node_events(before: NodeStatus, after: NodeStatus, present: frozenset[str]) -> Iterator[Announcement]:
    """Every change but a wait. `present` keeps a GPU that has vanished from passing for one that is well."""
    present |= _slices_gone_with_their_faults(before, after, present)
    before, after = _with_every_fault(before), _with_every_fault(after)
    for line in summary(_entered(before, after, State.UNHEALTHY)):
        yield Announcement(FAULT, line)
    if recovered := _left(before, after, present, State.UNHEALTHY):
        yield Announcement("GpuRecovered", f"GPU {recovered}: the fault is gone")
    for line in summary(_entered(before, after, State.CORDONED)):
        yield Announcement("GpuCordoned", line)
    if uncordoned := _left(before, after, present, State.CORDONED):
        yield Announcement("GpuUncordoned", f"GPU {uncordoned}: no longer cordoned")

    config = after.config
    if config.problems and config.problems != before.config.problems:
        yield Announcement("GpuConfigRejected", "keeping the last good config: " + "; ".join(config.problems))
    elif before.config.problems and not config.problems:
        yield Announcement("GpuConfigAccepted", f"config {config.hash} is in force")

    recut: dict[str, list[str]] = {}
    for index in sorted((before.mig.keys() | after.mig.keys()) & present):
        if before.mig.get(index) != after.mig.get(index):
            recut.setdefault(after.mig.get(index, "no MIG"), []).append(index)
    for layout, indexes in recut.items():
        yield Announcement("MigLayoutChanged", f"GPU {', '.join(indexes)}: the layout is now {layout}")


def waits(status: NodeStatus) -> dict[tuple[str, str], WithheldDevice]:
    """By device and reason code. The message is no part of the key, since it changes as each pod ends."""
    return {(_id(device), device.code): device for device in status.withheld if device.state == State.WAITING}


def _id(device: WithheldDevice) -> str:
    return device.uuid or device.index


def _entered(before: NodeStatus, after: NodeStatus, state: State) -> list[WithheldDevice]:
    known = {(_id(device), device.message) for device in before.withheld if device.state == state}
    return [d for d in after.withheld if d.state == state and (_id(d), d.message) not in known]


def _left(before: NodeStatus, after: NodeStatus, present: frozenset[str], state: State) -> str:
    # A fault hides a cordon, and does not end it.
    remaining = [device for device in after.withheld if device.state in (state, State.UNHEALTHY)]
    gone = present - {name for device in remaining for name in (device.index, device.uuid)}
    return ", ".join(d.index for d in before.withheld if d.state == state and _id(d) in gone)


def _with_every_fault(status: NodeStatus) -> NodeStatus:
    return replace(status, withheld=(*status.withheld, *status.failing, *status.earlier_faults))


def _slices_gone_with_their_faults(
    before: NodeStatus, after: NodeStatus, present: frozenset[str]
) -> set[str]:
    """A reboot or a reset destroys a faulty slice, so only its GPU can show that the fault has ended."""
    well = present - {device.index.partition(":")[0] for device in after.faults()}
    slices = ((device.uuid, *device.index.partition(":")) for device in before.faults())
    return {uuid for uuid, gpu, is_slice, _ in slices if uuid and is_slice and gpu in well}


def inherited_status(annotation: str, current: NodeStatus) -> NodeStatus:
    """What an earlier daemon has announced. On a node that had none, the MIG layouts are no news."""
    with suppress(ValueError):
        inherited = published.decode(annotation)
        # What was cut from the annotation cannot be compared, and must not be announced at each start.
        return current if inherited.omitted and inherited.boot_id == current.boot_id else inherited
    return NodeStatus(version=current.version, nvdp=current.nvdp, mig=current.mig)
