"""Bringing one idle GPU to a MIG layout, or back to the one it had."""

import ctypes
from typing import Any, NamedTuple

import pynvml

from nvdp.hardware import mig, nvml, readings
from nvdp.model import Gpu, Layout, MigChange, MigProfile
from nvdp.planning import placement
from nvdp.planning.facts import MigFailure, Outcome
from nvdp.planning.partitioning import PRIVILEGE

_COMPUTE_PROFILE_INDICES = range(9)
_PROCESS_LISTS = [
    f"DeviceGet{kind}RunningProcesses_v{version}"
    for kind in ("Compute", "Graphics", "MPSCompute")
    for version in (3, 2)  # an old driver has only the second
]


class Instance(NamedTuple):
    profile_id: int
    start: int
    size: int
    compute_profile_ids: tuple[int, ...] | None = None  # None: one that fills it


class Repartition:
    def __init__(self, change: MigChange) -> None:
        self._gpu: Gpu = change.gpu
        self._layout: Layout = change.layout
        self.profiles: tuple[MigProfile, ...] = change.gpu.profiles

    def run(self) -> MigFailure | None:
        try:
            if self._is_busy():
                return self._setback(Outcome.BUSY, "a process on the host uses it")
            was_on = bool(readings.mig_mode(self._handle)[0])
            before = list(self._instances()) if was_on else None
        except nvml.Failure as failure:
            return self._failed(failure, "nothing was changed")
        try:
            self._apply()
        except (nvml.Failure, placement.DoesNotFit) as failure:
            try:
                self._reach(before)
            except nvml.Failure as second:
                return self._setback(
                    Outcome.BROKEN, f"{failure}; restoring the old layout failed too: {second}"
                )
            return self._failed(failure, "it keeps its old layout")
        return None

    def _apply(self) -> None:
        if not self._layout.mig:
            self._reach(None)
            return
        if not self.profiles:
            if not self._set_mode(True):
                return
            self.profiles = mig.profiles(self._handle, self._gpu)
        if not self.profiles:
            raise placement.DoesNotFit("the driver names no MIG profiles")
        placements = placement.solve(self._layout, self.profiles)
        self._reach([Instance(profile.id, start, profile.size) for profile, start in placements])

    def _reach(self, wanted: list[Instance] | None) -> None:
        """None turns MIG off. Instances that are already right stay."""
        present = self._instances() if readings.mig_mode(self._handle)[0] else {}
        for instance, handle in present.items():
            if instance not in (wanted or ()):
                for _, compute_instance in self._compute_instances(handle):
                    nvml.call("ComputeInstanceDestroy", compute_instance)
                nvml.call("GpuInstanceDestroy", handle)
        if self._set_mode(wanted is not None):
            for instance in wanted or ():
                if instance not in present:
                    self._create(instance)

    def _set_mode(self, on: bool) -> bool:
        """False: the mode waits for a reset."""
        if readings.mig_mode(self._handle) == (on, False):
            return True
        activation = nvml.call("DeviceSetMigMode", self._handle, int(on))
        now, pending = readings.mig_mode(self._handle)
        if now != on and not pending:
            raise nvml.Failure("nvmlDeviceSetMigMode", activation or nvml.UNKNOWN)
        return now == on

    def _create(self, instance: Instance) -> None:
        place = ctypes.byref(pynvml.c_nvmlGpuInstancePlacement_t(instance.start, instance.size))
        handle = nvml.call("DeviceCreateGpuInstanceWithPlacement", self._handle, instance.profile_id, place)
        profile_ids = instance.compute_profile_ids
        if profile_ids is None:
            infos = self._compute_profiles(handle)
            if not infos:
                raise nvml.Failure("nvmlGpuInstanceGetComputeInstanceProfileInfo", nvml.NOT_SUPPORTED)
            profile_ids = (max(infos, key=lambda info: (info.sliceCount, info.multiprocessorCount)).id,)
        for profile_id in profile_ids:
            nvml.call("GpuInstanceCreateComputeInstance", handle, profile_id)

    def _instances(self) -> dict[Instance, nvml.Handle]:
        found, gpu = {}, self._handle
        for info in mig.profile_infos(gpu).values():
            for handle in nvml.collect("DeviceGetGpuInstances", pynvml.c_nvmlGpuInstance_t, gpu, info.id):
                place = nvml.call("GpuInstanceGetInfo", handle).placement
                inner = tuple(profile_id for profile_id, _ in self._compute_instances(handle))
                found[Instance(info.id, place.start, place.size, inner)] = handle
        return found

    def _compute_instances(self, instance: nvml.Handle) -> list[tuple[int, nvml.Handle]]:
        kind = pynvml.c_nvmlComputeInstance_t
        return [
            (info.id, handle)
            for info in self._compute_profiles(instance)
            for handle in nvml.collect("GpuInstanceGetComputeInstances", kind, instance, info.id)
        ]

    def _compute_profiles(self, instance: nvml.Handle) -> list[Any]:
        function, absent = "GpuInstanceGetComputeInstanceProfileInfo", (nvml.INVALID_ARGUMENT,)
        infos = (
            nvml.ask(function, instance, index, 0, mig.PLAIN_VERSION, absent=absent)
            for index in _COMPUTE_PROFILE_INDICES
        )
        return [info for info in infos if info is not None]

    def _is_busy(self) -> bool:
        gpu = self._handle
        handles = [gpu, *(mig.handles(gpu).values() if readings.mig_mode(gpu)[0] else ())]
        return any(nvml.ask(function, handle) for handle in handles for function in _PROCESS_LISTS)

    @property
    def _handle(self) -> nvml.Handle:
        """Fetched anew each time, since a change of mode resets the GPU."""
        handle = nvml.call("DeviceGetHandleByIndex", self._gpu.index)
        if nvml.call("DeviceGetUUID", handle) != self._gpu.uuid:
            raise nvml.Failure("nvmlDeviceGetHandleByIndex", nvml.NOT_FOUND)
        return handle

    def _failed(self, failure: Exception, consolation: str) -> MigFailure:
        if not isinstance(failure, nvml.Failure):
            return self._setback(Outcome.REFUSED, f"{failure}; {consolation}")
        if failure.code == nvml.NO_PERMISSION:
            return self._setback(Outcome.REFUSED, f"{failure}: {PRIVILEGE}")
        outcome = Outcome.BUSY if failure.code == nvml.IN_USE else Outcome.RESTORED
        return self._setback(outcome, f"{failure}; {consolation}")

    def _setback(self, outcome: Outcome, reason: str) -> MigFailure:
        return MigFailure(str(self._layout), outcome, reason)
