"""One stretch of holding NVML open: the GPUs attached to it, what they look like, and their events."""

import ctypes
import time
from contextlib import suppress
from dataclasses import dataclass, field, replace

from nvdp.config.settings import Flags
from nvdp.hardware import discovery, host, mig, nvml, readings, topology
from nvdp.model import Event, Gpu, Notice, Reading

_DOUBLE_BIT_ECC, _XID = 0x2, 0x8
_MIG_CHANGED, _UNAVAILABLE, _RECOVERY_ACTION = 0x100, 0x4000, 0x8000
_WANTED_EVENTS = _DOUBLE_BIT_ECC | _XID | _MIG_CHANGED | _UNAVAILABLE | _RECOVERY_ACTION
_NO_INSTANCE = 0xFFFFFFFF
_MOST_EVENTS = 1000


@dataclass
class Attached:
    handle: nvml.Handle
    gpu: Gpu
    monitored: bool
    notices: list[Notice] = field(default_factory=list)
    mig_state: object = None


class Session:
    def __init__(self, flags: Flags) -> None:
        nvml.start(flags.container_driver_root, flags.driver_root)
        try:
            self.count: int = nvml.call("DeviceGetCount")
            self._events = nvml.try_ask("EventSetCreate")
            self.driver: str | None = nvml.try_ask("SystemGetDriverVersion")
            cuda = nvml.try_ask("SystemGetCudaDriverVersion")
        except nvml.Failure as failure:
            nvml.stop()
            raise nvml.NoDriver(failure) from None
        self.cuda = f"{cuda // 1000}.{cuda % 1000 // 10}" if cuda else None
        self.attached: dict[int, Attached] = {}
        self.unreadable: dict[int, str] = {}
        self._flags, self._bound, self._broken = flags, host.bound_gpus(), False

    def attach(self, indices: list[int]) -> None:
        # Events count only from registration on, so that comes before the slow questions.
        handles: dict[int, tuple[nvml.Handle, bool]] = {}
        for index in indices:
            try:
                handle = nvml.call("DeviceGetHandleByIndex", index)
                handles[index] = handle, self._register(handle)
            except nvml.Failure as failure:
                self.unreadable[index] = str(failure)
        for index, (handle, monitored) in handles.items():
            notices: list[Notice] = []
            try:
                gpu = discovery.describe(handle, index, self._flags, notices)
                self.attached[index] = Attached(handle, gpu, monitored, notices)
            except nvml.Failure as failure:
                self.unreadable[index] = str(failure)
        links = topology.links([(each.gpu, each.handle) for each in self.attached.values()])
        for each in self.attached.values():
            each.gpu = replace(each.gpu, links=links[each.gpu.uuid])

    def _register(self, handle: nvml.Handle) -> bool:
        # One unsupported type would register nothing.
        types = (nvml.try_ask("DeviceGetSupportedEventTypes", handle) or 0) & _WANTED_EVENTS
        if self._events is None or not types:
            return False
        try:
            nvml.call("DeviceRegisterEvents", handle, types, self._events)
        except nvml.Failure:
            return False
        return bool(types & _XID)

    def is_current(self) -> bool:
        with suppress(nvml.Failure):
            same_gpus = nvml.call("DeviceGetCount") == self.count and host.bound_gpus() == self._bound
            return same_gpus and not self._broken
        return False

    def poll(self, each: Attached) -> Reading:
        """Bring `each.gpu` up to date. Raises Failure if the GPU does not answer."""
        handle, gpu = each.handle, each.gpu
        if nvml.call("DeviceGetUUID", handle) != gpu.uuid:
            self._broken = True
            return Reading(lost=True)
        mode, pending = readings.mig_mode(handle)
        state = mode, pending, mig.devices(handle) if mode else []
        if state != each.mig_state:
            profiles = gpu.profiles
            with suppress(nvml.Failure):  # they need privilege, and only partitioning needs them
                profiles = mig.profiles(handle, gpu) if mode is not None else ()
            slices = mig.slices(handle, gpu, profiles) if mode else ()
            gpu = replace(gpu, mig=mode, mig_pending=pending, slices=slices, profiles=profiles)
        clique = discovery.clique(handle)
        each.gpu, each.mig_state = gpu if clique == gpu.clique else replace(gpu, clique=clique), state
        return readings.read(handle)

    def wait(self, seconds: float) -> tuple[list[Event], bool]:
        """The faults that come within `seconds`, and whether anything happened that calls for a poll."""
        events: list[Event] = []
        stirred = False
        for _ in range(_MOST_EVENTS):
            try:
                if self._events is None:
                    raise nvml.Failure("nvmlEventSetCreate", nvml.NOT_SUPPORTED)
                data = nvml.call("EventSetWait", self._events, 0 if stirred else int(seconds * 1000))
            except nvml.Failure as failure:
                if failure.code != nvml.TIMEOUT:
                    unsupported = failure.code in (nvml.NOT_SUPPORTED, nvml.NO_FUNCTION)
                    monitoring = any(each.monitored for each in self.attached.values())
                    self._broken |= monitoring and not failure.gone and not unsupported
                    time.sleep(0 if stirred else seconds)
                    stirred |= failure.gone
                break
            stirred = True
            instance = None if data.gpuInstanceId == _NO_INSTANCE else data.gpuInstanceId
            for each in self.attached.values():
                if _address(each.handle) == _address(data.device) and data.eventType in (
                    _XID,
                    _DOUBLE_BIT_ECC,
                ):
                    events.append(
                        Event(each.gpu.uuid, data.eventData if data.eventType == _XID else None, instance)
                    )
        return events, stirred

    def close(self) -> None:
        if self._events is not None:
            with suppress(nvml.Failure):
                nvml.call("EventSetFree", self._events)
        nvml.stop()


def _address(handle: nvml.Handle) -> int | None:
    return ctypes.cast(handle, ctypes.c_void_p).value
