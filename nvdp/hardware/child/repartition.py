"""This module brings one idle GPU to a MIG layout, or back to the one that it had.

Some GPUs name their profiles only once MIG is on, so the instances can be placed only half-way through the
change. That is why the child runs this part of nvdp's planning code.
"""

import ctypes
from time import sleep
from typing import Any, NamedTuple

import msgspec
import pynvml

from nvdp.hardware.child import queries
from nvdp.hardware.driver import mig_names, nvml
from nvdp.hardware.driver.messages import IN_USE_ON_HOST, InstanceProfile, Repartitioned
from nvdp.model import MigChange
from nvdp.planning.mig import placement

# Another client of the driver blocks a change of mode, but may be as brief as nvidia-smi or nvidia-ctk.
_MODE_TRIES = 10
_MODE_RETRY_SECONDS = 0.5
_UNLISTED = Repartitioned(
    "refused", "the driver lists no processes, so the GPU may be in use; upgrade the driver"
)


class Instance(NamedTuple):
    profile_id: int
    start: int
    size: int
    compute_profile_ids: tuple[int, ...] | None = None  # None: one that fills it


def change_layout(driver_index: int, change: MigChange) -> Repartitioned:
    attempt = _LayoutChange(driver_index, change)
    outcome = attempt.run()
    return msgspec.structs.replace(outcome, profiles=attempt.learnt_profiles)


class _LayoutChange:
    def __init__(self, driver_index: int, change: MigChange) -> None:
        self.learnt_profiles: tuple[InstanceProfile, ...] = ()
        self._driver_index = driver_index
        self._gpu = change.gpu
        self._layout = change.layout

    def run(self) -> Repartitioned:
        try:
            if in_use := self._why_not_idle():
                return in_use
            before = list(self._instances()) if self._is_mig_on() else None
        except nvml.Failure as failure:
            return _failed(failure, "nothing was changed")
        try:
            self._apply()
        except (nvml.Failure, placement.DoesNotFit) as failure:
            try:
                self._set_instances(before)
            except nvml.Failure as second:
                return Repartitioned("broken", f"{failure}; restoring the old layout failed too: {second}")
            return _failed(failure, "it keeps its old layout")
        return Repartitioned("done")

    def _apply(self) -> None:
        if not self._layout.mig:
            self._set_instances(None)
            return
        profiles = self._gpu.profiles
        if not profiles:
            if not self._set_mode(True):
                return
            self.learnt_profiles = queries.instance_profiles(self._handle())
            profiles = mig_names.named_profiles(self.learnt_profiles, self._gpu.memory_mib)
        if not profiles:
            raise placement.DoesNotFit("the driver names no MIG profiles")
        placements = placement.solve(self._layout, profiles)
        self._set_instances([Instance(profile.id, start, profile.size) for profile, start in placements])

    def _set_instances(self, wanted: list[Instance] | None) -> None:
        """None turns MIG off. Instances that are already right stay."""
        present = self._instances() if self._is_mig_on() else {}
        for instance, handle in present.items():
            if instance not in (wanted or ()):
                for _, compute_instance in _compute_instances(handle):
                    nvml.call("ComputeInstanceDestroy", compute_instance)
                nvml.call("GpuInstanceDestroy", handle)
        if self._set_mode(wanted is not None):
            for instance in wanted or ():
                if instance not in present:
                    self._create(instance)

    def _set_mode(self, enable: bool) -> bool:
        """False: the mode waits for a reset."""
        if queries.mig_mode(self._handle()) == (enable, False):
            return True
        for _ in range(_MODE_TRIES):
            activation = nvml.call("DeviceSetMigMode", self._handle(), int(enable))
            if activation != pynvml.NVML_ERROR_IN_USE:
                break
            sleep(_MODE_RETRY_SECONDS)
        enabled, pending = queries.mig_mode(self._handle())
        if enabled != enable and not pending:
            raise nvml.Failure("nvmlDeviceSetMigMode", activation or pynvml.NVML_ERROR_UNKNOWN)
        return enabled == enable

    def _create(self, instance: Instance) -> None:
        place = ctypes.byref(pynvml.c_nvmlGpuInstancePlacement_t(instance.start, instance.size))
        handle = nvml.call("DeviceCreateGpuInstanceWithPlacement", self._handle(), instance.profile_id, place)
        profile_ids = instance.compute_profile_ids
        if profile_ids is None:
            infos = _compute_profiles(handle)
            if not infos:
                function = "nvmlGpuInstanceGetComputeInstanceProfileInfo"
                raise nvml.Failure(function, pynvml.NVML_ERROR_NOT_SUPPORTED)
            profile_ids = (max(infos, key=lambda info: (info.sliceCount, info.multiprocessorCount)).id,)
        for profile_id in profile_ids:
            nvml.call("GpuInstanceCreateComputeInstance", handle, profile_id)

    def _instances(self) -> dict[Instance, nvml.Handle]:
        gpu = self._handle()
        instances = {}
        for info in queries.profile_infos(gpu).values():
            for handle in nvml.collect("DeviceGetGpuInstances", pynvml.c_nvmlGpuInstance_t, gpu, info.id):
                place = nvml.call("GpuInstanceGetInfo", handle).placement
                compute_profile_ids = tuple(profile_id for profile_id, _ in _compute_instances(handle))
                instances[Instance(info.id, place.start, place.size, compute_profile_ids)] = handle
        return instances

    def _why_not_idle(self) -> Repartitioned | None:
        gpu = self._handle()
        # In MIG mode only the slices run work.
        devices = queries.mig_handles(gpu).values() if self._is_mig_on() else (gpu,)
        listings = list(map(queries.process_ids, devices))
        if any(listings) or queries.process_ids(gpu):
            return IN_USE_ON_HOST
        return _UNLISTED if None in listings else None

    def _is_mig_on(self) -> bool:
        enabled, _ = queries.mig_mode(self._handle())
        return bool(enabled)

    def _handle(self) -> nvml.Handle:
        """Fetched anew each time, since a change of mode resets the GPU."""
        handle = nvml.call("DeviceGetHandleByIndex", self._driver_index)
        if nvml.call("DeviceGetUUID", handle) != self._gpu.uuid:
            raise nvml.Failure("nvmlDeviceGetHandleByIndex", pynvml.NVML_ERROR_NOT_FOUND)
        return handle


def _compute_instances(instance: nvml.Handle) -> list[tuple[int, nvml.Handle]]:
    """Each with its profile's ID."""
    item_type = pynvml.c_nvmlComputeInstance_t
    return [
        (info.id, handle)
        for info in _compute_profiles(instance)
        for handle in nvml.collect("GpuInstanceGetComputeInstances", item_type, instance, info.id)
    ]


def _compute_profiles(instance: nvml.Handle) -> list[Any]:
    infos = (
        nvml.call_if_supported(
            "GpuInstanceGetComputeInstanceProfileInfo",
            instance,
            index,
            pynvml.NVML_COMPUTE_INSTANCE_ENGINE_PROFILE_SHARED,
            queries.PROFILE_INFO_VERSION,
            absent=(pynvml.NVML_ERROR_INVALID_ARGUMENT,),
        )
        for index in range(pynvml.NVML_COMPUTE_INSTANCE_PROFILE_COUNT)
    )
    return [info for info in infos if info is not None]


def _failed(failure: nvml.Failure | placement.DoesNotFit, state: str) -> Repartitioned:
    if isinstance(failure, placement.DoesNotFit):
        return Repartitioned("refused", f"{failure}; {state}")
    if failure.code == pynvml.NVML_ERROR_NO_PERMISSION:
        return Repartitioned("denied", str(failure))
    is_busy = failure.code == pynvml.NVML_ERROR_IN_USE
    return Repartitioned("busy" if is_busy else "restored", f"{failure}; {state}")
