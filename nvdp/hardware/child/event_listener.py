"""This module awaits the driver's events on a thread of their own, so that a hung GPU hides no XID."""

import ctypes
import threading
import time
from collections.abc import Callable
from contextlib import suppress

import pynvml

from nvdp.hardware.driver import nvml
from nvdp.hardware.driver.messages import Events, Fault

_MIG_CONFIG_CHANGE = 0x100  # pynvml has given this one several names
_FAULT_TYPES = (pynvml.nvmlEventTypeXidCriticalError, pynvml.nvmlEventTypeDoubleBitEccError)
_WANTED_TYPES = (
    sum(_FAULT_TYPES)
    | _MIG_CONFIG_CHANGE
    | pynvml.nvmlEventTypeGpuUnavailableError
    | pynvml.nvmlEventTypeGpuRecoveryAction
)
_NO_INSTANCE = 2**32 - 1
_LARGEST_BATCH = 1000
# A wait misses the GPUs that are registered after it began, so it is short until all of them are.
_SHORT_WAIT_MS = 50
_LONG_WAIT_MS = 60_000
_LOST_GPU_PAUSE_SECONDS = 0.5


class EventListener:
    """One NVML event set."""

    def __init__(self, send: Callable[[Events], None]) -> None:
        self.has_failed = False  # its GPUs must be registered with another one
        self._send = send
        self._set = nvml.call("EventSetCreate")
        self._uuids: dict[int | None, str] = {}  # by the address of the GPU's handle
        self._wait_ms = _SHORT_WAIT_MS

    def start(self) -> None:
        threading.Thread(target=self._listen, name="events").start()

    def register(self, handle: nvml.Handle, uuid: str) -> bool:
        """Says whether the GPU will send XIDs."""
        # One unsupported type would register nothing.
        types = (nvml.try_call("DeviceGetSupportedEventTypes", handle) or 0) & _WANTED_TYPES
        if not types:
            return False
        self._uuids[_address(handle)] = uuid
        try:
            nvml.call("DeviceRegisterEvents", handle, types, self._set)
        except nvml.Failure:
            return False
        return bool(types & pynvml.nvmlEventTypeXidCriticalError)

    def end_registration(self) -> None:
        self._wait_ms = _LONG_WAIT_MS

    def _listen(self) -> None:
        while True:
            try:
                self._send_batch(nvml.call("EventSetWait", self._set, self._wait_ms))
            except nvml.Failure as failure:
                if failure.gone:  # the driver does not say which GPU; a poll will
                    self._send(Events(()))
                    time.sleep(_LOST_GPU_PAUSE_SECONDS)
                elif failure.code != pynvml.NVML_ERROR_TIMEOUT:
                    if self._wait_ms == _LONG_WAIT_MS:
                        break
                    time.sleep(_SHORT_WAIT_MS / 1000)  # a set that is being added to cannot be freed
        self.has_failed = True
        with suppress(nvml.Failure):
            nvml.call("EventSetFree", self._set)

    def _send_batch(self, first: pynvml.c_nvmlEventData_t) -> None:
        """An ECC error and the XID that explains it go out together."""
        events = [first]
        with suppress(nvml.Failure):
            while len(events) < _LARGEST_BATCH:
                events.append(nvml.call("EventSetWait", self._set, 0))
        faults = [
            Fault(
                uuid=uuid,
                xid=event.eventData if event.eventType == pynvml.nvmlEventTypeXidCriticalError else None,
                gpu_instance=None if event.gpuInstanceId == _NO_INSTANCE else event.gpuInstanceId,
            )
            for event in events
            if event.eventType in _FAULT_TYPES and (uuid := self._uuids.get(_address(event.device)))
        ]
        self._send(Events(tuple(faults)))


def _address(handle: nvml.Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
