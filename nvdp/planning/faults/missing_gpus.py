"""This module decides which GPUs on the PCI bus the driver should have, and does not.

A card is often absent from NVML for a good reason, and only the bus and /dev can tell the cases apart.
"""

from collections.abc import Collection, Iterable
from typing import NamedTuple

_DRIVER = "nvidia"


class BusGpu(NamedTuple):
    """An NVIDIA GPU as sysfs shows it."""

    address: str
    device_id: str  # the same for cards of one model
    driver: str | None  # the kernel module that has it, or is meant to
    is_virtual_function: bool = False


def missing(
    bus: Iterable[BusGpu], known: Collection[str], excluded: Collection[str], device_nodes: int
) -> tuple[str, ...]:
    """`known` has the addresses that NVML has given. `device_nodes` counts the GPUs that nvdp may open."""
    gpus = [gpu for gpu in bus if gpu.address not in excluded and not gpu.is_virtual_function]
    working = [gpu for gpu in gpus if gpu.address in known]
    absent = [gpu for gpu in gpus if gpu.address not in known]
    drivers = {_DRIVER, *(gpu.driver for gpu in working)}
    bound = [gpu for gpu in absent if gpu.driver in drivers]
    # sysfs shows a container every GPU, and NVML only those whose device nodes it was given.
    failed = bound if device_nodes >= len(working) + len(bound) else []
    # The driver passes over a model that is too old for it, but not over the twin of a card that it has.
    models = {gpu.device_id for gpu in working if gpu.driver}
    unbound = [gpu for gpu in absent if gpu.driver is None and gpu.device_id in models]
    return tuple(sorted({gpu.address for gpu in failed + unbound}))
