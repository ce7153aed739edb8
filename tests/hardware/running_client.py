"""This module runs a DriverClient at its real timings without waiting them out, in one of two ways.

`OnSimulatedChildren` is in virtual time. `OnRealChildren` has real processes on the stand-in library, and
skips to the client's next timer whenever every child is idle or hangs.
"""

import time
from concurrent.futures import ThreadPoolExecutor, wait

from nvdp.config.settings import Flags
from nvdp.hardware.driver import supervisor
from nvdp.hardware.driver.child_process import ChildProcess
from nvdp.hardware.driver.client import POLL_SECONDS, DriverClient
from nvdp.hardware.driver.interface import GpuInventory
from tests.hardware.simulated_child import SimulatedChild
from tests.support.gpu_node import HANGS
from tests.support.skipping_time import SkippingWorkers
from tests.support.virtual_time import VirtualWorkers


class _Running:
    """A client, with every event that it has given and every child that it has started."""

    def __init__(self, gpus, state_dir, monkeypatch):
        self.gpus = gpus
        self.state_dir = state_dir
        self.client = None
        self.children = []
        self.start_error = None
        self._events = []
        monkeypatch.setattr(supervisor, "ChildProcess", self._start_child)

    def _start_child(self, workers, deliver):
        if self.start_error:
            raise self.start_error
        self.children.append(self._new_child(workers, deliver))
        return self.children[-1]

    def start(self, poll_seconds=POLL_SECONDS):
        self.stop()
        self.client = DriverClient(self.workers, self.state_dir, poll_seconds)
        self.client.configure(Flags())
        return self

    def stop(self):
        if self.client:
            self.blocking(self.client.stop, 10)
        assert not self.workers.failures()

    def until(self, read, expected=True, seconds=300):
        """`seconds` are on the client's clock."""
        deadline = self.workers.clock() + seconds
        real_deadline = time.monotonic() + 60
        while (seen := read()) != expected:
            is_in_time = self.workers.clock() < deadline and time.monotonic() < real_deadline
            assert is_in_time, f"expected {expected}, saw {seen}"
            self.tick()

    def steadily(self, read, expected, seconds):
        end = self.workers.clock() + seconds
        while self.workers.clock() < end:
            assert (seen := read()) == expected, f"expected {expected} to last, saw {seen}"
            self.tick()

    def snapshot(self):
        snapshot, events = self.client.take()
        self._events += events
        return snapshot

    def events(self):
        self.snapshot()
        return self._events

    def inventory(self):
        return self.snapshot().inventory or GpuInventory()

    def answering(self):
        """The last digit of each one's UUID, by index."""
        inventory = self.inventory()
        well = [uuid for uuid, reading in inventory.readings.items() if not reading.lost]
        return {gpu.index: int(gpu.uuid[-1]) for gpu in inventory.node.gpus if gpu.uuid in well}

    def expect(self, *indices):
        self.until(self.answering, {index: index for index in indices})
        return self

    def is_any_gpu_blamed(self):
        return any(reading.lost for reading in self.inventory().readings.values())

    def warnings(self):
        return [notice.text.code for notice in self.inventory().notices if notice.level == "warning"]

    def supervision(self):
        return self.client._supervisor.state

    def living(self):
        return list(self.client._supervisor.processes.values())


class OnSimulatedChildren(_Running):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.workers = VirtualWorkers()
        self.children_stick_in_kernel = False

    def _new_child(self, workers, deliver):
        return SimulatedChild(self.gpus, workers, deliver, sticks_in_kernel=self.children_stick_in_kernel)

    def tick(self):
        self.workers.advance(0.1)

    def blocking(self, call, *arguments):
        """Time must go on while the call waits."""
        with ThreadPoolExecutor() as pool:
            future = pool.submit(call, *arguments)
            while wait([future], 0.002).not_done:
                self.tick()
        return future.result()


class OnRealChildren(_Running):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.workers = SkippingWorkers()
        self._rested_until = None

    def _new_child(self, workers, deliver):
        return ChildProcess(workers, deliver)

    def tick(self):
        """It skips only if nothing has happened since the last tick, so the test has seen all that did."""
        if (due_at := self._rests_until()) and due_at == self._rested_until:
            self.workers.skip(max(min(due_at - self.workers.clock(), 1), 0))
        time.sleep(0.005)
        self._rested_until = self._rests_until()

    def _rests_until(self):
        job = self.workers.job("driver")
        due_at = job.due_at
        is_at_rest = all(map(self._is_at_rest, self.supervision().children))
        return due_at if is_at_rest and job.due_at == due_at > 0 else None

    def blocking(self, call, *arguments):
        return call(*arguments)

    def _is_at_rest(self, child):
        cards = [card for card in self.gpus.gpus[: self.gpus.state.count] if not card.removed]
        if child.is_killed or child.pending is None:
            return not child.is_killed
        if child.asking:
            return cards[child.asking.driver_index].lost == HANGS
        return child.report is None and any(card.spoils_init and card.lost == HANGS for card in cards)
