"""This module books one device's processes to the containers that they belong to.

The driver does not always say whose work it is. Such work is a container's only if no other can have done it.
Otherwise each container that may have done it has no figure, and the reason why.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import NamedTuple

from nvdp.fleet.top import node_use
from nvdp.hardware.use.samples import DeviceSample, Owner, ProcessSample
from nvdp.support.reasons import ReasonType


class Container(NamedTuple):
    pod_uid: str  # empty for the host
    name: str  # empty where nothing gives it


class Measured(NamedTuple):
    memory_bytes: int | None = None
    work: int | None = None
    unknown: ReasonType | None = None  # why either is missing


class _Pool(NamedTuple):
    """Work that the driver books to no container."""

    work: int | None  # None: even how much is unknown
    candidates: Collection[Container]
    why: ReasonType


_Processes = dict[Container, list[ProcessSample]]


def attribute(
    device: DeviceSample, holders: Collection[Container], *, is_slice: bool = False, is_mps: bool = False
) -> dict[Container, Measured]:
    """For each holder, and for each other container that has a process on the device."""
    running: _Processes = defaultdict(list)
    servers, ended = [], []
    for process in device.processes or ():
        if process.owner is None:
            ended.append(process)
        elif process.owner.is_mps_server or (is_mps and not process.owner.pod_uid):
            servers.append(process)
        else:
            running[_container_of(process.owner, holders)].append(process)
    absent = [holder for holder in holders if holder not in running]
    hidden = absent if (servers or is_mps) and not device.lists_mps_clients else []

    pools = list(_pools(device, [*running, *hidden], holders, servers, is_slice=is_slice))
    if any(process.work for process in ended):
        pools.append(_Pool(None, absent if len(holders) > 1 else holders, node_use.NOT_BY_PROCESS))
    measured = {}
    for container in (*holders, *(other for other in running if other.pod_uid and other not in holders)):
        if container.name and Container(container.pod_uid, "") in running:
            measured[container] = Measured(unknown=node_use.CONTAINER_UNKNOWN)
        elif container in hidden:
            measured[container] = Measured(None, _work(container, (), pools)[0], node_use.UNDER_MPS)
        else:
            measured[container] = _measure(container, running.get(container, ()), pools)
    return measured


def _container_of(owner: Owner, holders: Collection[Container]) -> Container:
    """A process that does not name its container is that of its pod's one holder."""
    if owner.container or not owner.pod_uid:
        return Container(owner.pod_uid, owner.container or "")
    of_pod = [holder for holder in holders if holder.pod_uid == owner.pod_uid]
    return of_pod[0] if len(of_pod) == 1 else Container(owner.pod_uid, "")


def _pools(
    device: DeviceSample,
    present: list[Container],
    holders: Collection[Container],
    servers: list[ProcessSample],
    *,
    is_slice: bool,
) -> Iterator[_Pool]:
    works = [process.work for process in device.processes or ()]
    if None in works or (device.work and not any(works)):
        work, why = device.work, node_use.UNDER_MIG if is_slice else node_use.NOT_BY_PROCESS
    else:
        work, why = sum(server.work or 0 for server in servers), node_use.UNDER_MPS
    if any(container in holders for container in present) or work is None:
        yield _Pool(work, present, why)
    elif work:  # any holder's process may have done it, and ended
        yield _Pool(None, [*present, *holders], why)


def _measure(container: Container, processes: Sequence[ProcessSample], pools: list[_Pool]) -> Measured:
    work, why = _work(container, processes, pools)
    if any(process.memory_bytes is None for process in processes):
        return Measured(None, work, why or node_use.NOT_LISTED)
    return Measured(sum(process.memory_bytes or 0 for process in processes), work, why)


def _work(
    container: Container, processes: Sequence[ProcessSample], pools: list[_Pool]
) -> tuple[int | None, ReasonType | None]:
    work = sum(process.work or 0 for process in processes)
    for pool in pools:
        if pool.work == 0 or container not in pool.candidates:
            continue
        if pool.work is None or len(pool.candidates) > 1:
            return None, pool.why
        work += pool.work
    return min(work, 100), None
