"""This module asks one GPU what it and its processes use. Every answer is optional.

Each function raises nvml.Failure only for a GPU that is gone.
"""

import time
from collections import defaultdict
from statistics import fmean
from typing import Any, NamedTuple

import pynvml

from nvdp.hardware.driver import nvml
from nvdp.hardware.use.samples import CardSample

# A power cap, an idle clock and clocks that were set on purpose are no harm.
_THROTTLES = {
    "powerBrake": pynvml.nvmlClocksEventReasonHwPowerBrakeSlowdown,
    "hardwareThermal": pynvml.nvmlClocksEventReasonHwThermalSlowdown,
    "softwareThermal": pynvml.nvmlClocksEventReasonSwThermalSlowdown,
    "hardwareSlowdown": pynvml.nvmlClocksEventReasonHwSlowdown,
}
_SHORTEST_GPM_SECONDS = 0.15  # the driver wants two readings over 100 ms apart
_SLICE_ENGINES = (
    pynvml.NVML_GPM_METRIC_GRAPHICS_UTIL,
    *range(pynvml.NVML_GPM_METRIC_NVDEC_0_UTIL, pynvml.NVML_GPM_METRIC_NVDEC_7_UTIL + 1),
)


class ProcessList(NamedTuple):
    memory_bytes: dict[int, int | None]  # by PID
    lists_mps_clients: bool


def card(handle: nvml.Handle) -> CardSample:
    """All but its devices."""
    # The first version counts what the driver reserves as used.
    memory = nvml.try_call("DeviceGetMemoryInfo", handle, pynvml.nvmlMemory_v2)
    milliwatts = nvml.try_call("DeviceGetPowerUsage", handle)
    reasons = nvml.try_call("DeviceGetCurrentClocksEventReasons", handle)
    if reasons is None:  # its name before driver 535
        reasons = nvml.try_call("DeviceGetCurrentClocksThrottleReasons", handle)
    return CardSample(
        devices={},
        memory_used_bytes=memory.used if memory else None,
        memory_total_bytes=memory.total if memory else None,
        power_watts=None if milliwatts is None else milliwatts / 1000,
        celsius=nvml.try_call("DeviceGetTemperature", handle, pynvml.NVML_TEMPERATURE_GPU),
        throttles=None
        if reasons is None
        else {name: bool(reasons & bit) for name, bit in _THROTTLES.items()},
    )


def card_work(handle: nvml.Handle) -> int | None:
    rates = nvml.try_call("DeviceGetUtilizationRates", handle)
    return min(int(rates.gpu), 100) if rates else None


def processes(handle: nvml.Handle) -> ProcessList | None:
    """Of a GPU or a slice. None unless the lists are whole, since a holder that is left off would read 0."""
    try:
        compute, graphics, mps = (
            nvml.call_if_supported(f"DeviceGet{kind}RunningProcesses_v3", handle)
            for kind in ("Compute", "Graphics", "MPSCompute")
        )
    except nvml.Failure as failure:
        if failure.gone:
            raise
        return None
    if compute is None:
        return None
    # A process that is on two lists has all of its memory on each.
    listed = (*(graphics or ()), *compute, *(mps or ()))
    return ProcessList({process.pid: process.usedGpuMemory for process in listed}, mps is not None)


def process_work(handle: nvml.Handle, since_microseconds: int) -> dict[int, int] | None:
    """By PID, for its busiest engine. A process that did no work is left out."""
    try:
        samples = nvml.call("DeviceGetProcessUtilization", handle, since_microseconds)
    except nvml.Failure as failure:
        if failure.gone:
            raise
        return {} if failure.code in (nvml.NOT_FOUND, pynvml.NVML_SUCCESS) else None
    percents = defaultdict(list)
    for sample in samples:
        percent = max(sample.smUtil, sample.encUtil, sample.decUtil)
        if sample.pid and percent <= 100:  # unused entries of the driver's buffer come along
            percents[sample.pid].append(percent)
    return {pid: max(round(fmean(values)), 1) for pid, values in percents.items() if any(values)}


class SliceWork:
    """The work of one card's GPU instances. From Hopper on, the driver gives it from two readings."""

    def __init__(self) -> None:
        self._readings: dict[str, Any] = {}  # the last of each slice, by its UUID

    def measure(self, handle: nvml.Handle, slices: dict[str, nvml.Handle]) -> dict[str, int | None]:
        is_new = not slices.keys() <= self._readings.keys()
        work = self._measure(handle, slices)
        if is_new and self._readings:  # or each new child would leave a sample blank, and end all time idle
            time.sleep(_SHORTEST_GPM_SECONDS)
            return work | {
                uuid: again for uuid, again in self._measure(handle, slices).items() if work[uuid] is None
            }
        return work

    def _measure(self, handle: nvml.Handle, slices: dict[str, nvml.Handle]) -> dict[str, int | None]:
        earlier, self._readings = self._readings, {}
        try:
            support = nvml.try_call("GpmQueryDeviceSupport", handle) if slices else None
            if not (support and support.isSupportedDevice):
                return {}
            instances = {uuid: nvml.try_call("DeviceGetGpuInstanceId", part) for uuid, part in slices.items()}
            work = {}
            for uuid, instance in instances.items():
                percent = self._since(earlier.get(uuid), handle, uuid, instance)
                # Slices that divide one GPU instance cannot be told apart, unless none of them works.
                is_divided = list(instances.values()).count(instance) > 1
                work[uuid] = None if percent and is_divided else percent
            return work
        finally:
            for reading in earlier.values():
                nvml.try_call("GpmSampleFree", reading)

    def _since(self, earlier: Any, handle: nvml.Handle, uuid: str, instance: int | None) -> int | None:
        reading = None if instance is None else nvml.try_call("GpmSampleAlloc")
        if reading is None:
            return None
        self._readings[uuid] = reading
        if nvml.try_call("GpmMigSampleGet", handle, instance, reading) is None:
            nvml.try_call("GpmSampleFree", self._readings.pop(uuid))
            return None
        return None if earlier is None else _busiest_engine(earlier, reading)


def _busiest_engine(earlier: Any, later: Any) -> int | None:
    query = pynvml.c_nvmlGpmMetricsGet_t(
        pynvml.NVML_GPM_METRICS_GET_VERSION, len(_SLICE_ENGINES), earlier, later
    )
    engines = query.metrics[: len(_SLICE_ENGINES)]
    for engine, metric_id in zip(engines, _SLICE_ENGINES, strict=True):
        engine.metricId = metric_id
    if nvml.try_call("GpmMetricsGet", query) is None:
        return None
    known = [engine for engine in engines if engine.nvmlReturn == pynvml.NVML_SUCCESS and engine.value >= 0]
    return int(min(round(max(engine.value for engine in known)), 100)) if engines[0] in known else None
