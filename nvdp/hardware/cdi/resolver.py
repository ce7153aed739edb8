"""This side job keeps the CDI names current, since nvidia-ctk takes seconds and a reconcile must not wait.

The job reads the node's specs again every few seconds, and has nvdp's own written whenever the hardware or
the flags have changed, or a device still lacks a name.
"""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from nvdp.config.settings import Flags
from nvdp.hardware.cdi import ctk
from nvdp.hardware.driver.interface import DriverSnapshot, GpuInventory
from nvdp.hardware.runtime import RuntimeFiles
from nvdp.model import Node
from nvdp.planning.facts import Cdi
from nvdp.support.errors import MachineError
from nvdp.support.pacing import Backoff
from nvdp.support.reasons import Reason
from nvdp.support.workers import NEVER, Job, Workers

_CHECK_SECONDS = 10.0
_BACKOFF = Backoff(first_seconds=_CHECK_SECONDS, longest_seconds=60.0)


class _Request(NamedTuple):
    flags: Flags
    node: Node
    lost: frozenset[str]

    def working_node(self) -> Node:
        """The node with its lost GPUs counted as unreadable, so that nvidia-ctk is kept away from them."""
        working = tuple(gpu for gpu in self.node.gpus if gpu.uuid not in self.lost)
        lost_indices = (str(gpu.index) for gpu in self.node.gpus if gpu.uuid in self.lost)
        return replace(self.node, gpus=working, unreadable=(*self.node.unreadable, *lost_indices))


class _Attempt(NamedTuple):
    """The last time that nvdp's own specs were written."""

    request: _Request | None = None
    tries: int = 0
    retry_at: float = NEVER


class _Resolution(NamedTuple):
    node: Node = Node()
    cdi: Cdi = Cdi()


class CdiResolver:
    def __init__(self, files: RuntimeFiles, workers: Workers) -> None:
        self._files = files
        self._workers = workers
        self._request: _Request | None = None
        self._released = False
        self._resolution = _Resolution()
        self._warnings: tuple[Reason, ...] = ()
        self._attempt = _Attempt()
        self._job: Job | None = None

    def names(self, flags: Flags, snapshot: DriverSnapshot) -> Cdi | None:
        """What is known to resolve now, or None if CDI is not in use. Never waits.

        While the driver is released, nvidia-ctk is not run, because it opens every GPU.
        """
        inventory = snapshot.inventory or GpuInventory()
        node = inventory.node
        lost = frozenset(uuid for uuid, reading in inventory.readings.items() if reading.lost)
        released = snapshot.released_until is not None
        request = _Request(flags, node, lost) if flags.uses_cdi and node.gpus else None
        if (request, released) != (self._request, self._released):
            self._released = released
            self._request = request
            if self._job:
                self._job.wake()
        if request is None:
            return None
        self._job = self._job or self._workers.side_job("cdi", self._step)
        resolution = self._resolution
        if resolution.node == node:
            return resolution.cdi
        places = {unit.uuid: (unit.driver_index, unit.nodes) for unit in resolution.node.units()}
        moved = {
            unit.uuid for unit in node.units() if places.get(unit.uuid) != (unit.driver_index, unit.nodes)
        }
        names = {uuid: name for uuid, name in resolution.cdi.names.items() if uuid not in moved}
        return Cdi(names, resolution.cdi.extras)

    def warnings(self) -> tuple[Reason, ...]:
        return self._warnings if self._request else ()

    def stop(self) -> None:
        if self._job:
            self._job.stop()

    def _step(self, now: float) -> float:
        request = self._request
        if request is None:
            return NEVER
        is_new = request != self._attempt.request
        is_complete = self._read_specs(request, keep_problem=not is_new)
        is_due = is_new or (not is_complete and now >= self._attempt.retry_at)
        if is_due and not self._released:
            self._write_specs(request)
            tries = 1 if is_new else self._attempt.tries + 1
            self._attempt = _Attempt(request, tries, self._workers.clock() + _BACKOFF.delay(tries))
        return self._workers.clock() + _CHECK_SECONDS

    def _read_specs(self, request: _Request, *, keep_problem: bool) -> bool:
        """Says whether every working device has a name."""
        resolved = self._files.resolve_cdi(request.flags, request.node, generate=False)
        if keep_problem:
            resolved = resolved._replace(problem=self._resolution.cdi.problem)
        self._publish(_Resolution(request.node, resolved))
        return all(unit.uuid in resolved.names for unit in request.working_node().units() if unit.runs_work)

    def _write_specs(self, request: _Request) -> None:
        flags = request.flags
        warnings: tuple[Reason, ...] = ()
        if flags.cdi_feature_flags or flags.cdi_disabled_hooks:
            with suppress(MachineError):  # generating fails too, and says why
                warnings = ctk.Toolkit(flags).warnings()
        resolved = self._files.resolve_cdi(flags, request.working_node(), generate=True)
        self._warnings = warnings
        self._publish(_Resolution(request.node, resolved))

    def _publish(self, resolution: _Resolution) -> None:
        if resolution != self._resolution:
            self._resolution = resolution
            self._workers.wake("cdi")
