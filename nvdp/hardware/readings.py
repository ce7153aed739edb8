"""The polled signs of a GPU's health."""

from nvdp.hardware import nvml
from nvdp.model import Reading

_UNCORRECTED, _SINCE_RESET = 1, 0
_RECOVERY_ACTION_FIELD = 230


def read(handle: nvml.Handle) -> Reading:
    ecc_errors = nvml.try_ask("DeviceGetTotalEccErrors", handle, _UNCORRECTED, _SINCE_RESET)
    fields = nvml.try_ask("DeviceGetFieldValues", handle, [_RECOVERY_ACTION_FIELD])
    answered = fields is not None and fields[0].nvmlReturn == 0
    return Reading(ecc_errors=ecc_errors, recovery_action=fields[0].value.uiVal if answered else None)


def mig_mode(handle: nvml.Handle) -> tuple[bool | None, bool]:
    """Whether MIG is on (None: the GPU has none), and whether a reset would change that."""
    modes = nvml.ask("DeviceGetMigMode", handle)
    return (None, False) if modes is None else (bool(modes[0]), modes[0] != modes[1])
