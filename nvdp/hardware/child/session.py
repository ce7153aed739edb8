"""This module polls the GPUs over the child's connection to the driver, and keeps what it learns of each.

A poll may hang on a sick GPU for good. The daemon then asks for another, which runs beside it on a new thread
and passes over that GPU. That tells a hung GPU from a hung driver even where no new process could get through
nvmlInit, which opens every GPU.
"""

import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from nvdp.hardware.child import check_queries, queries
from nvdp.hardware.child.event_listener import EventListener
from nvdp.hardware.child.repartition import change_layout
from nvdp.hardware.driver import nvml
from nvdp.hardware.driver.messages import (
    Answer,
    Asking,
    Description,
    Events,
    GpuState,
    ListChanged,
    Mig,
    Poll,
    PollReport,
    Position,
    Repartition,
    Repartitioned,
)
from nvdp.hardware.use.sampler import Handles, Sampler
from nvdp.hardware.use.samples import Sample
from nvdp.model import CheckReading

_HUNG_CALL_PATIENCE_SECONDS = 0.25
_XID_DELAY_SECONDS = 0.1
_POLLS_PER_SLOW_READING = 10


class _ListChangedError(Exception):
    pass


class _Gpu:
    def __init__(self, position: Position) -> None:
        self.position = position
        self.in_call = threading.Lock()
        self.handle: nvml.Handle = None  # None until it is attached
        self.uuid = ""
        self.listener: EventListener | None = None
        self.sends_xids = False
        self.description: Description | None = None
        self.described_beside: set[str] = set()  # the UUIDs of the GPUs whose links to it are known
        self.mig: Mig | None = None
        self.handles = Handles(None, None)  # as its last answer gave them
        self.ecc_errors: int | None = None
        self.checks = CheckReading()
        self.clique: tuple[str, int] | None = None
        self.poll_count = 0

    @property
    def needs_listener(self) -> bool:
        return self.listener is None or self.listener.has_failed


class Session:
    def __init__(self, first_poll: Poll, send: Callable[[Asking | Events | Sample], None]) -> None:
        """Raises DriverUnavailable."""
        nvml.start(*first_poll.driver_roots)
        try:
            count = nvml.call("DeviceGetCount")
            self._driver = nvml.try_call("SystemGetDriverVersion")
            self._cuda = nvml.try_call("SystemGetCudaDriverVersion")
            self._excluded = queries.excluded_bus_ids()
        except nvml.Failure as failure:
            raise nvml.DriverUnavailable(failure) from None
        self._gpus = [_Gpu(Position(index, count)) for index in range(count)]
        self._send = send
        self._sampler = Sampler(send)

    def poll(self, request: Poll) -> PollReport | ListChanged:
        gpus = [gpu for gpu in self._gpus if gpu.position not in request.skipped]
        try:
            if nvml.call("DeviceGetCount") != len(self._gpus):
                return ListChanged()
            # Events count only from registration on, so that comes before the slow questions.
            self._listen_to([gpu for gpu in gpus if gpu.needs_listener], request)
            answered: dict[str, nvml.Handle] = {}
            answers = {gpu: self._ask(gpu, partial(self._read, gpu, answered, request)) for gpu in gpus}
        except (nvml.Failure, _ListChangedError):
            return ListChanged()
        sampled = {gpu.uuid: gpu.handles for gpu, answer in answers.items() if answer.state}
        self._sampler.begin(sampled, request.sample_seconds)
        in_order = tuple(answers.get(gpu, Answer()) for gpu in self._gpus)
        return PollReport(self._driver, self._cuda, in_order, self._excluded)

    def repartition(self, request: Repartition) -> Repartitioned:
        gpu = next((gpu for gpu in self._gpus if gpu.uuid == request.uuid), None)
        if gpu is None:
            return Repartitioned("busy", "the GPU does not answer")
        self._send(Asking(gpu.position))
        self._sampler.settle()
        outcome = change_layout(gpu.position.driver_index, request.change)
        gpu.mig = None
        gpu.poll_count = 0
        if gpu.listener is None:
            gpu.handle = None  # a change of mode resets the GPU
        return outcome

    def _ask(self, gpu: _Gpu, calls: Callable[[], GpuState | None]) -> Answer:
        if not gpu.in_call.acquire(timeout=_HUNG_CALL_PATIENCE_SECONDS):
            return Answer()
        try:
            self._send(Asking(gpu.position))
            if gpu.handle is None:
                handle = nvml.call("DeviceGetHandleByIndex", gpu.position.driver_index)
                gpu.uuid = nvml.call("DeviceGetUUID", handle)
                gpu.handle = handle
            return Answer(calls())
        except nvml.Failure as failure:
            return Answer(error=str(failure))
        finally:
            gpu.in_call.release()

    def _listen_to(self, gpus: list[_Gpu], request: Poll) -> None:
        listener: EventListener | None = None

        def register(gpu: _Gpu) -> None:
            nonlocal listener
            if gpu.uuid in request.about_to_reset or not gpu.needs_listener:
                return
            gpu.sends_xids = False
            nvml.call("DeviceGetUUID", gpu.handle)  # no event set for a GPU that is gone
            if listener is None:
                listener = EventListener(self._send)
                listener.start()
            gpu.listener = listener
            gpu.sends_xids = listener.register(gpu.handle, gpu.uuid)

        for gpu in gpus:
            self._ask(gpu, partial(register, gpu))
        if listener:
            listener.end_registration()

    def _read(self, gpu: _Gpu, answered: dict[str, nvml.Handle], request: Poll) -> GpuState:
        """`answered` has the GPUs before this one, and gains it."""
        handle = gpu.handle
        if nvml.call("DeviceGetUUID", handle) != gpu.uuid:
            raise _ListChangedError
        if gpu.description is None or not answered.keys() <= gpu.described_beside:
            gpu.description = queries.describe(handle, answered, numa_by_socket=request.numa_by_socket)
            gpu.described_beside = set(answered)
        gpu.mig, mig_handles = _read_mig(handle, gpu.mig)
        gpu.handles = Handles(handle, mig_handles if gpu.mig and gpu.mig.enabled else None)
        ecc_errors = queries.ecc_errors(handle)
        if gpu.ecc_errors is not None and (ecc_errors or 0) > gpu.ecc_errors:
            time.sleep(_XID_DELAY_SECONDS)  # an XID says how far the damage goes, so it must arrive first
        gpu.ecc_errors = ecc_errors
        _read_checks(gpu)
        state = GpuState(
            description=gpu.description,
            mig=gpu.mig,
            clique=gpu.clique,
            ecc_errors=ecc_errors,
            recovery_action=queries.recovery_action(handle),
            sends_xids=gpu.sends_xids or gpu.uuid in request.about_to_reset,
            processes=_read_processes(gpu, mig_handles),
            checks=gpu.checks,
        )
        answered[gpu.uuid] = handle
        return state


def _read_checks(gpu: _Gpu) -> None:
    """Only a fabric is asked about at every poll, since GPUs may be held back until they have joined it."""
    if gpu.poll_count % _POLLS_PER_SLOW_READING == 0:
        gpu.checks = check_queries.slow_reading(gpu.handle)
    gpu.poll_count += 1
    if gpu.checks.fabric_state != check_queries.NO_FABRIC:
        state, status, gpu.clique, mask = check_queries.fabric(gpu.handle)
        gpu.checks = gpu.checks._replace(fabric_state=state, fabric_status=status, fabric_health=mask)


def _read_mig(handle: nvml.Handle, previous: Mig | None) -> tuple[Mig | None, dict[str, nvml.Handle]]:
    """With each MIG device's handle, by UUID. The details are read again only after a change."""
    enabled, pending = queries.mig_mode(handle)
    if enabled is None:
        return None, {}
    by_slot = queries.mig_handles(handle) if enabled else {}
    by_uuid = {nvml.call("DeviceGetUUID", device): device for device in by_slot.values()}
    instances = [nvml.try_call("DeviceGetGpuInstanceId", device) for device in by_slot.values()]
    if (
        previous
        and (previous.enabled, previous.pending) == (enabled, pending)
        and [device.uuid for device in previous.devices] == list(by_uuid)
        and [device.gpu_instance for device in previous.devices] == instances
    ):
        return previous, by_uuid
    profiles = previous.profiles if previous else ()
    with suppress(nvml.Failure):  # they need privilege, and only partitioning needs them
        profiles = queries.instance_profiles(handle)
    devices = tuple(queries.mig_device(handle, slot, device) for slot, device in by_slot.items())
    return Mig(enabled, pending, profiles, devices), by_uuid


def _read_processes(gpu: _Gpu, mig_handles: dict[str, nvml.Handle]) -> dict[str, tuple[int, ...]]:
    processes: dict[str, tuple[int, ...]] = {}
    for uuid, handle in ({gpu.uuid: gpu.handle} | mig_handles).items():
        with suppress(nvml.Failure):
            # A GPU lists the processes of its MIG devices too, so those of an idle one need not be asked.
            pids = () if processes.get(gpu.uuid) == () else queries.process_ids(handle)
            if pids is not None:
                processes[uuid] = pids
    return processes
