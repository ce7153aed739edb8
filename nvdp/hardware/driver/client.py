"""This module is the daemon's side of the driver: one job that runs the supervisor and publishes snapshots.

The reconciler leaves requests for that job and takes its latest snapshot, so it never waits for a GPU.
"""

import logging
import threading
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

from nvdp.config.settings import Flags
from nvdp.hardware import host
from nvdp.hardware.driver.child_state import INIT_SECONDS
from nvdp.hardware.driver.interface import DriverSnapshot, GpuInventory
from nvdp.hardware.driver.inventory import InventoryBuilder, is_tegra, lone_device
from nvdp.hardware.driver.messages import Fault, Poll, Repartition, Repartitioned
from nvdp.hardware.driver.snapshots import SnapshotMaker, known_gpus, why_no_driver
from nvdp.hardware.driver.supervision import EXIT_SECONDS
from nvdp.hardware.driver.supervision_state import ChangeLayout, Configure, PollNow, Stop
from nvdp.hardware.driver.supervisor import Supervisor
from nvdp.hardware.use.samples import Sample
from nvdp.model import Event, MigChange
from nvdp.support.errors import MachineError
from nvdp.support.workers import NEVER, Job, Workers

log = logging.getLogger(__name__)

POLL_SECONDS = 3.0
_RELEASE_SECONDS = 10.0
_NOT_YET_CLOSED = "the job driver has not got to it; see `nvdp status`"


def read_inventory(flags: Flags, state_dir: Path | None = None) -> GpuInventory:
    """Poll every GPU once, for a command. Raises MachineError without a driver.

    With the daemon's state folder, the GPUs have the daemon's indices.
    """
    if is_tegra(flags, None):
        return lone_device("tegra", "tegra")
    workers = Workers()
    supervisor = Supervisor(workers, POLL_SECONDS, workers.wake)
    deadline = workers.clock() + INIT_SECONDS
    try:
        while True:
            due = supervisor.step(Configure(_poll_for(flags)))
            state = supervisor.state
            if state.result:
                return InventoryBuilder(known_gpus(state_dir)).from_report(state.result.report, flags)
            if is_tegra(flags, state.no_driver):
                return lone_device("tegra", "tegra")
            if problem := why_no_driver(state):
                raise MachineError(problem)
            if state.trouble or workers.clock() >= deadline:
                cause = state.trouble or "its calls hang"
                raise MachineError(f"the NVIDIA driver does not answer ({cause}); check `nvidia-smi`")
            workers.wait(min(due, deadline) - workers.clock())
    finally:
        deadline = workers.clock() + EXIT_SECONDS
        supervisor.step(Configure(None))
        while supervisor.processes and workers.clock() < deadline:
            workers.wait(deadline - workers.clock())
            supervisor.step(Configure(None))


class DriverClient:
    def __init__(self, workers: Workers, state_dir: Path, poll_seconds: float = POLL_SECONDS) -> None:
        self._workers = workers
        self._state_dir = state_dir
        self._supervisor = Supervisor(workers, poll_seconds, self._wake_job, self._note)
        self._job: Job | None = None
        self._sample_seconds = 0.0
        self._outcome: Repartitioned | None = None  # only the job uses it

        # The lock guards these. It is never held for I/O, and is notified after each step.
        self._lock = threading.Condition()
        self._flags = Flags()
        self._snapshot = DriverSnapshot()
        self._events: list[Event] = []
        self._change: MigChange | None = None
        self._wanted_poll_at = NEVER
        self._is_stopping = False
        self._close_by = NEVER  # while a caller waits for the driver to close
        self._why_open: str | None = None

    def configure(self, flags: Flags) -> None:
        if self._job and flags == self._flags:
            return
        self._flags = flags
        if self._job is None:
            # Only now is this the node's one daemon, whose predecessor has stopped writing.
            maker = SnapshotMaker(self._state_dir)
            self._job = self._workers.side_job("driver", lambda now: self._step(maker, now))
        self._wake_job()

    def follow_samples(self, seconds: float, on_sample: Callable[[Sample], None]) -> None:
        self._supervisor.on_sample = on_sample
        self._sample_seconds = seconds

    def take(self) -> tuple[DriverSnapshot, list[Event]]:
        with self._lock:
            events = self._events
            self._events = []
            return self._snapshot, events

    def repartition(self, change: MigChange, *upcoming: MigChange) -> None:
        about_to_reset = (due.gpu.uuid for due in (change, *upcoming) if due.gpu.mig != due.layout.mig)
        with self._lock:
            if self._change or self._snapshot.released_until:
                return
            self._change = change
            self._snapshot = replace(self._snapshot, changing=frozenset({change.gpu.uuid}))
            self._supervisor.tell(ChangeLayout(Repartition(change), tuple(about_to_reset)))

    def poll_now(self) -> None:
        with self._lock:
            self._wanted_poll_at = self._workers.clock()
        self._supervisor.tell(PollNow())

    def release(self, seconds: float) -> None:
        with self._lock:
            if seconds:
                self._set_release(seconds + _RELEASE_SECONDS)
                if problem := self._await_closing(_RELEASE_SECONDS):
                    self._set_release(0)
                    raise MachineError(f"cannot close the driver: {problem}")
            self._set_release(seconds)  # the time counts from now
        if seconds:
            log.warning("the driver is closed for %g s; health is not watched meanwhile", seconds)

    def stop(self, seconds: float) -> None:
        with self._lock:
            self._is_stopping = True
            self._supervisor.tell(Stop())
            self._await_closing(seconds)
        if self._job:
            self._job.stop()

    def _set_release(self, seconds: float) -> None:
        released_until = self._workers.clock() + seconds if seconds else None
        self._snapshot = replace(self._snapshot, released_until=released_until)
        self._wake_job()
        self._workers.wake("the driver's release")

    def _await_closing(self, seconds: float) -> str | None:
        """Why the driver is still open after that time. Only a step can tell, as one may start a child."""
        self._close_by = deadline = self._workers.clock() + seconds
        self._why_open = _NOT_YET_CLOSED if self._job and not self._job.is_stopped else None
        self._lock.wait_for(lambda: not self._why_open or self._workers.clock() >= deadline, seconds)
        self._close_by = NEVER
        return self._why_open

    def _wake_job(self) -> None:
        if self._job:
            self._job.wake()

    def _note(self, news: Fault | Repartitioned) -> None:
        if isinstance(news, Repartitioned):
            self._outcome = news
            return
        with self._lock:
            self._events.append(Event(*news))
        self._workers.wake("a GPU's fault")

    def _step(self, maker: SnapshotMaker, now: float) -> float:
        with self._lock:
            if has_release_ended := now >= (self._snapshot.released_until or NEVER):
                self._set_release(0)
            flags = self._flags
            is_closed = self._is_stopping or self._snapshot.released_until or is_tegra(flags, None)
        if has_release_ended:
            log.info("the release has ended; opening the driver again")
        poll = None if is_closed else _poll_for(flags, self._sample_seconds)
        due = self._supervisor.step(Configure(poll, host.bound_gpus(), maker.builder.gpu_count))
        self._publish(maker, flags)
        with self._lock:
            self._why_open = self._find_why_open() if is_closed else _NOT_YET_CLOSED
            self._lock.notify_all()
            close_by = self._close_by if self._close_by > now else NEVER
            return min(due, close_by, self._snapshot.released_until or NEVER)

    def _find_why_open(self) -> str | None:
        if self._supervisor.state.is_repartitioning:
            return "a MIG layout is being changed; try again in a minute"
        if pids := [str(process.pid) for process in self._supervisor.processes.values()]:
            return f"nvdp's process {', '.join(pids)} is stuck in the kernel; only a reboot can end it"
        return None

    def _publish(self, maker: SnapshotMaker, flags: Flags) -> None:
        now = self._workers.clock()
        state = self._supervisor.state
        change, outcome = self._change, self._outcome
        if change and outcome and outcome.profiles:
            maker.builder.learn_profiles(change.gpu, outcome.profiles)
        is_news = maker.update(state, flags, now)
        if change and outcome:
            maker.end_change(change, outcome, now)
        with self._lock:
            if outcome:
                self._change = self._outcome = None
            is_wanted = state.result and state.result.asked_at >= self._wanted_poll_at
            if is_wanted:
                self._wanted_poll_at = NEVER
            changing = frozenset({self._change.gpu.uuid} if self._change else ())
            released_until = self._snapshot.released_until
            self._snapshot = replace(maker.snapshot, changing=changing, released_until=released_until)
        if is_news or is_wanted or outcome:
            self._workers.wake("the driver")


def _poll_for(flags: Flags, sample_seconds: float = 0.0) -> Poll:
    return Poll(
        (flags.container_driver_root, flags.driver_root),
        numa_by_socket=flags.numa_scope == "socket",
        sample_seconds=sample_seconds,
    )
