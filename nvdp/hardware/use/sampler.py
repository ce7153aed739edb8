"""This module takes the NVML child's samples, on a thread of their own so that none delays a poll or a fault.

A sample follows a poll, and asks only the GPUs that have just answered it. So it is the poll that meets a
sick GPU first, and the supervision that knows which GPU to blame.
"""

import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from math import inf
from typing import NamedTuple

from nvdp.hardware.driver import nvml
from nvdp.hardware.use import queries
from nvdp.hardware.use.owners import Owners
from nvdp.hardware.use.samples import CardSample, DeviceSample, Owner, ProcessSample, Sample

_HUNG_SECONDS = 8.0
_SETTLE_SECONDS = 2.0


class Handles(NamedTuple):
    card: nvml.Handle
    slices: dict[str, nvml.Handle] | None  # by UUID; None while MIG is off


class _DeviceReading(NamedTuple):
    listed: queries.ProcessList | None
    work: int | None
    work_by_pid: dict[int, int] | None

    @property
    def pids(self) -> set[int]:
        return {*(self.listed.memory_bytes if self.listed else ()), *(self.work_by_pid or ())}


class Sampler:
    def __init__(self, send: Callable[[Sample], None]) -> None:
        self._send = send
        self._owners = Owners()
        self._slice_work: dict[str, queries.SliceWork] = defaultdict(queries.SliceWork)
        self._in_call: set[str] = set()  # by UUID; a GPU stays here while a call to it hangs
        self._thread: threading.Thread | None = None
        self._began_at = -inf

    def begin(self, gpus: dict[str, Handles], interval_seconds: float) -> None:
        """Starts a sample if one is due, and never waits. An interval of 0 means never."""
        age = time.monotonic() - self._began_at
        is_busy = self._thread and self._thread.is_alive() and age < _HUNG_SECONDS
        if not interval_seconds or age < interval_seconds or is_busy:
            return
        self._began_at = time.monotonic()
        since = time.time() - (interval_seconds if age == inf else age)
        thread = threading.Thread(target=self._sample, args=(gpus, int(since * 1e6)), name="sample")
        self._thread = thread
        try:
            thread.start()
        except RuntimeError:  # the pod's PID limit counts threads too
            self._thread = None

    def settle(self) -> None:
        """Lets a sample end before a change of layout takes its handles away."""
        if self._thread:
            self._thread.join(_SETTLE_SECONDS)

    def _sample(self, gpus: dict[str, Handles], since_microseconds: int) -> None:
        readings = {}
        for uuid, handles in gpus.items():
            if uuid in self._in_call:
                continue
            self._in_call.add(uuid)
            with suppress(nvml.Failure):
                readings[uuid] = queries.card(handles.card), self._devices(uuid, handles, since_microseconds)
            self._in_call.remove(uuid)
            if threading.current_thread() is not self._thread:
                return  # it hung, and a later sample has taken its place
        devices = [device for _, by_uuid in readings.values() for device in by_uuid.values()]
        owners = self._owners.find({pid for device in devices for pid in device.pids})
        cards: dict[str, CardSample] = {
            uuid: card._replace(devices={key: _with_owners(part, owners) for key, part in by_uuid.items()})
            for uuid, (card, by_uuid) in readings.items()
        }
        self._send(Sample(cards, self._owners.sees_pods()))

    def _devices(self, uuid: str, handles: Handles, since_microseconds: int) -> dict[str, _DeviceReading]:
        card, slices = handles
        slice_work = self._slice_work[uuid].measure(card, slices or {})
        if slices is not None:
            return {
                key: _DeviceReading(queries.processes(part), slice_work.get(key), None)
                for key, part in slices.items()
            }
        # In this order, a process that starts meanwhile shows in each later answer.
        work = queries.card_work(card)
        work_by_pid = queries.process_work(card, since_microseconds)
        return {uuid: _DeviceReading(queries.processes(card), work, work_by_pid)}


def _with_owners(reading: _DeviceReading, owners: dict[int, Owner]) -> DeviceSample:
    listed, work, work_by_pid = reading
    if listed is None:
        return DeviceSample(None, work)
    processes = (
        ProcessSample(
            owners.get(pid),
            listed.memory_bytes.get(pid, 0),
            None if work_by_pid is None else work_by_pid.get(pid, 0),
        )
        for pid in sorted(reading.pids)
    )
    return DeviceSample(tuple(processes), work, listed.lists_mps_clients)
