"""A node that exists only in memory, for `--node` and the demo. It is never a fallback."""

import queue
from dataclasses import replace

from nvdp.config.settings import Flags
from nvdp.hardware.machine import Survey
from nvdp.model import Event, MigChange, Node, Reading
from nvdp.planning import geometry, placement
from nvdp.planning.facts import Cdi, Outcome, Setback


class SimulatedMachine:
    def __init__(self, node: Node) -> None:
        self.node = node
        self.readings: dict[str, Reading] = {}
        self.events: queue.SimpleQueue[Event] = queue.SimpleQueue()

    def survey(self, flags: Flags, released: frozenset[str]) -> Survey:
        return Survey(self.node, {gpu.uuid: Reading() for gpu in self.node.gpus} | self.readings)

    def wait(self, seconds: float) -> tuple[list[Event], bool]:
        try:
            return [self.events.get(timeout=seconds)], True
        except queue.Empty:
            return [], False

    def repartition(self, change: MigChange, flags: Flags, released: frozenset[str]) -> Setback | None:
        gpu, layout = change
        if layout.mig and not gpu.profiles:
            return Setback(str(layout), Outcome.REFUSED, "the captured GPU lists no MIG profiles")
        cut = geometry.cut(gpu, placement.solve(layout, gpu.profiles) if layout.mig else None)
        self.node = replace(self.node, gpus=tuple(cut if g.uuid == gpu.uuid else g for g in self.node.gpus))
        return None

    def close(self) -> None:
        """Nothing is open."""

    def missing_channels(self, flags: Flags, channels: list[int], *, create: bool) -> dict[int, str]:
        absent = [channel for channel in channels if not self.node.imex_channel_count]
        return dict.fromkeys(absent, "the simulated node's driver has no IMEX channels")

    def resolve_cdi(self, flags: Flags, node: Node, *, generate: bool) -> Cdi:
        ids = {unit.uuid: unit.index if flags.id_strategy == "index" else unit.uuid for unit in node.units()}
        return Cdi({uuid: f"nvidia.com/gpu={device}" for uuid, device in ids.items()})
