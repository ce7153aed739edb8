"""This module reads the GPUs on the PCI bus from sysfs, which shows also those that the driver has lost."""

import os
from contextlib import suppress

from nvdp.hardware import host
from nvdp.planning.faults.missing_gpus import BusGpu
from nvdp.support.files import under

_DEVICES = "/sys/bus/pci/devices"
_NVIDIA = "0x10de"
_MODES = {"0x0300": "graphics", "0x0302": "compute"}  # the PCI classes of GPUs


def gpu_addresses() -> list[str]:
    """It reads a file for each of the hundreds of devices that a server has."""
    addresses = (path.name for path in under(host.ROOT, _DEVICES).glob("*"))
    return [address for address in addresses if _read(address, "vendor") == _NVIDIA and mode(address)]


def mode(address: str | None) -> str | None:
    return _MODES.get(_read(address, "class")[:6])


def gpu_at(address: str) -> BusGpu | None:
    """None once it has left the bus."""
    folder = under(host.ROOT, f"{_DEVICES}/{address}")
    override = _read(address, "driver_override")
    driver = None if override in ("", "(null)") else override
    with suppress(OSError):
        driver = (folder / "driver").readlink().name
    device_id = _read(address, "device")
    return BusGpu(address, device_id, driver, os.path.lexists(folder / "physfn")) if device_id else None


def port_width(address: str | None) -> int | None:
    """The most lanes of the port above the card. NVML's own maximum may be only the card's."""
    width = _read(address, "../max_link_width")
    return int(width) if width.isdecimal() else None


def _read(address: str | None, name: str) -> str:
    return host.read(f"{_DEVICES}/{address}/{name}")
