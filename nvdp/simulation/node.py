"""This module simulates a node in memory, for `--node` and the demo.

It is never a fallback for a real one.
"""

import queue
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace

from nvdp.config.settings import Flags
from nvdp.hardware.driver.interface import DriverSnapshot, GpuInventory
from nvdp.hardware.use.samples import CardSample, DeviceSample, ProcessSample, Sample
from nvdp.model import Event, MigChange, Node, Reading
from nvdp.planning.facts import Cdi, MigFailure, Outcome
from nvdp.planning.mig import geometry, placement


class SimulatedNode:
    """Stands in for the driver and for the runtime's files. Each `take` is a poll, so it needs no thread."""

    def __init__(
        self,
        node: Node,
        wake: Callable[[str], None] = lambda _: None,
        clock: Callable[[], float] = time.monotonic,
    ) -> None:
        self.node = node
        self.readings: dict[str, Reading] = {}
        self.processes: dict[str, frozenset[int]] = {}
        self._wake = wake
        self._clock = clock
        self._polled_at = 0.0
        self._events: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self._mig_failures: dict[str, MigFailure] = {}
        self._released_until = 0.0
        self._on_sample: Callable[[Sample], None] = lambda _: None

    def raise_event(self, event: Event) -> None:
        self._events.put(event)
        self.poll_now()

    def send_sample(self, running: Mapping[str, Sequence[ProcessSample]]) -> None:
        """With these processes on the whole GPUs, by UUID. No sample comes by itself."""
        cards = {}
        for gpu in self.node.gpus:
            processes = tuple(running.get(gpu.uuid, ()))
            device = DeviceSample(processes, sum(process.work or 0 for process in processes))
            used = sum(process.memory_bytes or 0 for process in processes)
            cards[gpu.uuid] = CardSample({gpu.uuid: device}, used, gpu.memory_mib and gpu.memory_mib << 20)
        self._on_sample(Sample(cards))

    def inventory(self) -> GpuInventory:
        readings = {gpu.uuid: Reading() for gpu in self.node.gpus} | self.readings
        idle = {unit.uuid: frozenset[int]() for unit in self.node.units()}
        return GpuInventory(self.node, readings, processes=idle | self.processes, polled_at=self._polled_at)

    def configure(self, flags: Flags) -> None:
        """No flag concerns a simulated driver."""

    def follow_samples(self, seconds: float, on_sample: Callable[[Sample], None]) -> None:
        self._on_sample = on_sample

    def take(self) -> tuple[DriverSnapshot, list[Event]]:
        events = [self._events.get() for _ in range(self._events.qsize())]
        released_until = self._released_until if self._clock() < self._released_until else None
        if released_until is None:
            self._polled_at = self._clock()
        snapshot = DriverSnapshot(
            self.inventory(), mig_failures=self._mig_failures, released_until=released_until
        )
        return snapshot, events

    def repartition(self, change: MigChange, *upcoming: MigChange) -> None:
        gpu = change.gpu
        if change.layout.mig and not gpu.profiles:
            failure = MigFailure(
                str(change.layout), Outcome.REFUSED, "the captured GPU lists no MIG profiles"
            )
            self._mig_failures = self._mig_failures | {gpu.uuid: failure}
        else:
            placements = placement.solve(change.layout, gpu.profiles) if change.layout.mig else None
            cut = geometry.cut(gpu, placements)
            gpus = tuple(cut if other.uuid == gpu.uuid else other for other in self.node.gpus)
            self.node = replace(self.node, gpus=gpus)
        self.poll_now()

    def poll_now(self) -> None:
        self._wake("the simulated node")

    def release(self, seconds: float) -> None:
        self._released_until = self._clock() + seconds
        self.poll_now()

    def stop(self, seconds: float) -> None:
        """Nothing is open."""

    def missing_channels(self, flags: Flags, channels: list[int], *, create: bool) -> dict[int, str]:
        absent = [channel for channel in channels if not self.node.imex_channel_count]
        return dict.fromkeys(absent, "the simulated node's driver has no IMEX channels")

    def resolve_cdi(self, flags: Flags, node: Node, *, generate: bool) -> Cdi:
        ids = {unit.uuid: unit.index if flags.id_strategy == "index" else unit.uuid for unit in node.units()}
        return Cdi({uuid: f"nvidia.com/gpu={device}" for uuid, device in ids.items()})
