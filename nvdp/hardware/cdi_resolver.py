"""Keeps the CDI names current in a thread of its own, since nvidia-ctk takes seconds."""

import threading

from nvdp.config.settings import Flags
from nvdp.hardware.runtime import RuntimeFiles
from nvdp.model import Node
from nvdp.planning.facts import Cdi
from nvdp.support.threads import Workers, pause

_CHECK_SECONDS = 10.0


class CdiResolver:
    def __init__(self, machine: RuntimeFiles, workers: Workers) -> None:
        self._machine, self._workers = machine, workers
        self._poke = threading.Event()
        self._wanted: tuple[Flags, Node] | None = None
        self._resolved: tuple[Node, Cdi] = Node(), Cdi()
        self._thread: threading.Thread | None = None

    def names(self, flags: Flags, node: Node) -> Cdi | None:
        """What is known to resolve now. Whatever has changed is looked into in the background."""
        wanted = (flags, node) if flags.uses_cdi and node.gpus else None
        if wanted != self._wanted:
            self._wanted = wanted
            self._thread = self._thread or self._workers.start("cdi", self._run)
            self._poke.set()
        if wanted is None:
            return None
        resolved_for, cdi = self._resolved
        if resolved_for == node:
            return cdi
        before = {unit.uuid: (unit.index, unit.nodes) for unit in resolved_for.units()}
        moved = {unit.uuid for unit in node.units() if before.get(unit.uuid) != (unit.index, unit.nodes)}
        return Cdi({uuid: name for uuid, name in cdi.names.items() if uuid not in moved}, cdi.extras)

    def stop(self) -> None:
        self._wanted = None

    def _run(self) -> None:
        generated_for = None
        while True:
            if wanted := self._wanted:
                flags, node = wanted
                cdi = self._machine.resolve_cdi(flags, node, generate=False)
                known = self._resolved[1]
                self._publish(node, cdi._replace(problem=known.problem) if wanted == generated_for else cdi)
                needed = {unit.uuid for unit in node.units() if unit.runs_work}
                if wanted != generated_for or not needed <= cdi.names.keys():
                    self._publish(node, self._machine.resolve_cdi(flags, node, generate=True))
                    generated_for = wanted
            pause(self._poke, _CHECK_SECONDS)

    def _publish(self, node: Node, cdi: Cdi) -> None:
        self._resolved = node, cdi
        self._workers.wake()
