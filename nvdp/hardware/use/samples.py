"""This module declares one sample of the node's GPUs, as the NVML child sends it to the daemon.

Throughout, None means that the driver does not say. Work is the percentage of time that an engine was busy.
"""

from typing import NamedTuple

import msgspec


class Owner(NamedTuple):
    """Where a process runs."""

    pod_uid: str = ""  # empty for a process of the host
    container: str | None = None  # its name, where the process's mounts give that
    is_mps_server: bool = False


class ProcessSample(NamedTuple):
    owner: Owner | None  # None: it ended before its cgroup could be read
    memory_bytes: int | None = 0
    work: int | None = 0


class DeviceSample(NamedTuple):
    """Of a whole GPU, or of a MIG slice."""

    processes: tuple[ProcessSample, ...] | None = ()
    work: int | None = 0
    lists_mps_clients: bool = True  # not before Volta


class CardSample(NamedTuple):
    devices: dict[str, DeviceSample]  # by UUID: the card itself, or its slices while MIG is on
    memory_used_bytes: int | None = None
    memory_total_bytes: int | None = None
    power_watts: float | None = None
    celsius: int | None = None
    throttles: dict[str, bool] | None = None  # by each harmful cause of a slower clock


class Sample(msgspec.Struct, frozen=True, tag=True):
    cards: dict[str, CardSample]  # by UUID; one that failed to answer is left out
    sees_pods: bool = (
        True  # without the host's PID namespace, the driver silently lists none of their processes
    )
