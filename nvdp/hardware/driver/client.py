"""This is the daemon's side of the driver. One thread follows the NVML children and publishes snapshots.

The reconciler leaves requests for that thread and takes its latest snapshot, so it never waits for a GPU.
"""

import logging
import os
import threading
import time
from dataclasses import replace
from pathlib import Path

import msgspec

from nvdp.config.settings import Flags
from nvdp.hardware.driver.interface import DriverSnapshot, GpuInventory
from nvdp.hardware.driver.inventory import InventoryBuilder, KnownGpus, is_tegra, lone_device
from nvdp.hardware.driver.messages import Poll, Repartition, Repartitioned
from nvdp.hardware.driver.supervisor import INIT_SECONDS, ChildSupervisor, PollResult
from nvdp.model import Event, MigChange, Node, Notice
from nvdp.planning.facts import MigFailure, Outcome
from nvdp.planning.steps import partitioning
from nvdp.support.errors import MachineError
from nvdp.support.reasons import Reason, ReasonType
from nvdp.support.state_file import StateFile, boot_id
from nvdp.support.workers import Workers, side_job_failure

log = logging.getLogger(__name__)

DRIVER_STALLED = ReasonType(
    "DriverStalled",
    "the driver does not answer ({cause}), so health is not being watched",
    "No single GPU is to blame, so those that were offered stay on offer. Check whether `nvidia-smi` hangs "
    "on the host too. If it does, the node needs a reboot.",
)

POLL_SECONDS = 3.0
_RELEASE_SECONDS = 10.0
_RELEASE_STEP_SECONDS = 0.02
# A poll that finds nothing new wakes nobody, except these first ones: a GPU recovers by staying well.
_WAKING_REPEATS = 6
_REPEATS_PER_FILE_READ = 5  # after those, for the files in /dev and /proc, which cost as much as a poll


def read_inventory(flags: Flags, state_dir: Path | None = None) -> GpuInventory:
    """Poll every GPU once, for a command. Raises MachineError without a driver.

    With the daemon's state folder, the GPUs have the daemon's indices.
    """
    if is_tegra(flags, None):
        return lone_device("tegra", "tegra")
    supervisor = ChildSupervisor(POLL_SECONDS)
    supervisor.configure(_poll_for(flags))
    deadline = time.monotonic() + INIT_SECONDS
    try:
        supervisor.step()
        while supervisor.result is None:
            if is_tegra(flags, supervisor.no_driver):
                return lone_device("tegra", "tegra")
            if problem := _problem(supervisor):
                raise MachineError(problem)
            if supervisor.trouble or time.monotonic() > deadline:
                cause = supervisor.trouble or "its calls hang"
                raise MachineError(f"the NVIDIA driver does not answer ({cause}); check `nvidia-smi`")
            supervisor.wait()
            supervisor.step()
    finally:
        supervisor.close()
    known = _load_known(_known_file(state_dir)) if state_dir else KnownGpus(boot_id())
    return InventoryBuilder(known).from_report(supervisor.result.report, flags)


class DriverClient:
    def __init__(self, workers: Workers, state_dir: Path, poll_seconds: float = POLL_SECONDS) -> None:
        self._workers = workers
        self._known_file = _known_file(state_dir)
        self._thread: threading.Thread | None = None

        # The lock guards these. Only the thread starts and ends children.
        self._lock = threading.Lock()
        self._supervisor = ChildSupervisor(poll_seconds)
        self._waker: int | None = None
        self._flags = Flags()
        self._snapshot = DriverSnapshot()
        self._events: list[Event] = []
        self._change: MigChange | None = None
        self._upcoming: tuple[MigChange, ...] = ()
        self._released_until: float | None = None
        self._wanted_poll_at: float | None = None
        self._is_stopping = False

        # Only the thread uses these.
        self._builder = InventoryBuilder(KnownGpus(boot_id()))
        self._result: PollResult | None = None
        self._published_for: object = None
        self._is_change_begun = False
        self._repeats = 0

    def configure(self, flags: Flags) -> None:
        if self._thread and flags == self._flags:
            return
        self._flags = flags
        if self._thread is None:
            # Only now is this the node's one daemon, whose predecessor has stopped writing.
            self._builder = InventoryBuilder(_load_known(self._known_file))
            self._waker = os.eventfd(0, os.EFD_CLOEXEC | os.EFD_NONBLOCK)
            self._thread = self._workers.start_side_job("driver", self._run)
        self._wake_thread()

    def take(self) -> tuple[DriverSnapshot, list[Event]]:
        with self._lock:
            events = self._events
            self._events = []
            return self._snapshot, events

    def repartition(self, change: MigChange, *upcoming: MigChange) -> None:
        with self._lock:
            if self._change or self._released_until:
                return
            self._change = change
            self._upcoming = upcoming
            self._snapshot = replace(self._snapshot, changing=frozenset({change.gpu.uuid}))
        self._wake_thread()

    def poll_now(self) -> None:
        with self._lock:
            self._wanted_poll_at = time.monotonic()
            self._supervisor.poll_now()
        self._wake_thread()

    def release(self, seconds: float) -> None:
        if not seconds:
            self._set_release(0)
            return
        self._set_release(seconds + _RELEASE_SECONDS)
        deadline = time.monotonic() + _RELEASE_SECONDS
        while problem := self._why_still_open():
            if time.monotonic() > deadline:
                self._set_release(0)
                raise MachineError(f"cannot close the driver: {problem}")
            time.sleep(_RELEASE_STEP_SECONDS)
        self._set_release(seconds)  # the time counts from now
        log.warning("the driver is closed for %g s; health is not watched meanwhile", seconds)

    def stop(self, seconds: float) -> None:
        self._is_stopping = True
        self._wake_thread()
        if self._thread:
            self._thread.join(seconds)

    def _set_release(self, seconds: float) -> None:
        with self._lock:
            self._released_until = time.monotonic() + seconds if seconds else None
            self._snapshot = replace(self._snapshot, released_until=self._released_until)
        self._wake_thread()
        self._workers.wake("the driver's release")

    def _why_still_open(self) -> str | None:
        with self._lock:
            if self._supervisor.is_repartitioning:
                return "a MIG layout is being changed; try again in a minute"
            if pids := [str(child.pid) for child in self._supervisor.children()]:
                return f"nvdp's process {', '.join(pids)} is stuck in the kernel; only a reboot can end it"
        return None

    def _wake_thread(self) -> None:
        with self._lock:
            if self._waker is not None:
                os.eventfd_write(self._waker, 1)

    def _run(self) -> None:
        assert self._waker is not None
        while not self._is_stopping:
            self._step()
            if self._supervisor.wait(self._waker):
                os.eventfd_read(self._waker)
        with self._lock:
            self._supervisor.close()
            os.close(self._waker)
            self._waker = None

    def _step(self) -> None:
        supervisor = self._supervisor
        flags = self._flags
        with self._lock:
            if self._released_until and time.monotonic() >= self._released_until:
                self._released_until = None
                log.info("the release has ended; opening the driver again")
            # A change that is cut off would leave the GPU with half a layout.
            is_released = self._released_until and not supervisor.is_repartitioning
            supervisor.configure(None if is_released or is_tegra(flags, None) else _poll_for(flags))
            supervisor.expected_gpus = self._builder.gpu_count
            if self._change and not self._is_change_begun:
                self._begin(self._change)
            supervisor.step()
            events = [Event(*fault) for fault in supervisor.take_faults()]
            self._events += events
        if events:
            self._workers.wake("a GPU's fault")
        inputs = (supervisor.result, flags, self._released_until, _problem(supervisor), self._warning())
        if inputs != self._published_for:
            self._publish(flags)
            self._published_for = inputs

    def _begin(self, change: MigChange) -> None:
        request = Repartition(change.gpu.uuid, msgspec.json.encode(change).decode())
        about_to_reset = (due.gpu.uuid for due in (change, *self._upcoming) if due.gpu.mig != due.layout.mig)
        self._supervisor.repartition(request, tuple(about_to_reset))
        self._is_change_begun = True

    def _warning(self) -> Reason | None:
        supervisor = self._supervisor
        if supervisor.spawn_error and supervisor.result:
            return side_job_failure("driver", supervisor.spawn_error)
        return DRIVER_STALLED(cause=supervisor.trouble or "its calls hang") if supervisor.is_stalled else None

    def _publish(self, flags: Flags) -> None:
        result = self._supervisor.result
        is_new_poll = result is not self._result
        outcome = result.repartitioned if result and is_new_poll else None
        change = self._change if outcome else None
        if change and outcome and outcome.profiles:
            self._builder.learn_profiles(change.gpu, outcome.profiles)
        inventory, problem = self._inventory(flags, is_new_poll)
        self._result = result
        with self._lock:
            before = self._snapshot
            snapshot = replace(
                before, inventory=inventory, problem=problem, released_until=self._released_until
            )
            if change and outcome and inventory:
                failures = _after_change(before.mig_failures, change, outcome, inventory.node)
                snapshot = replace(snapshot, changing=frozenset(), mig_failures=failures)
                self._change = None
                self._is_change_begun = False
            self._snapshot = snapshot
            is_wanted = bool(result and self._wanted_poll_at and result.asked_at >= self._wanted_poll_at)
            if is_wanted:
                self._wanted_poll_at = None
        self._repeats = self._repeats + 1 if _timeless(snapshot) == _timeless(before) else 0
        if is_wanted or self._repeats <= _WAKING_REPEATS:
            self._workers.wake("the driver")

    def _inventory(self, flags: Flags, is_new_poll: bool) -> tuple[GpuInventory | None, str | None]:
        """With the reason why there is no driver, if there is none."""
        supervisor = self._supervisor
        result = supervisor.result
        warning = self._warning()
        if is_tegra(flags, supervisor.no_driver):
            return lone_device("tegra", "tegra"), None
        if problem := _problem(supervisor):
            return self._builder.without_driver(flags), problem
        if result:
            reads_files = self._repeats <= _WAKING_REPEATS or self._repeats % _REPEATS_PER_FILE_READ == 0
            inventory = self._builder.from_report(result.report, flags, reads_files=reads_files)
            inventory = replace(inventory, polled_at=result.asked_at)
            self._known_file.save(self._builder.known)
        elif warning:
            inventory = self._builder.remembered(flags)
        else:
            return self._snapshot.inventory, self._snapshot.problem
        if not is_new_poll:
            inventory = replace(inventory, readings={})  # nothing recovers on old evidence
        if supervisor.is_stalled:
            inventory = replace(inventory, unmonitored=frozenset(gpu.uuid for gpu in inventory.node.gpus))
        notices = [Notice("warning", reason) for reason in (warning, self._known_file.problem) if reason]
        return replace(inventory, notices=(*inventory.notices, *notices)), None


def _poll_for(flags: Flags) -> Poll:
    return Poll((flags.container_driver_root, flags.driver_root), numa_by_socket=flags.numa_scope == "socket")


def _known_file(state_dir: Path) -> StateFile[KnownGpus]:
    return StateFile(state_dir / "gpus.json", KnownGpus)


def _load_known(file: StateFile[KnownGpus]) -> KnownGpus:
    known = file.load()
    return known if known and known.boot == boot_id() else KnownGpus(boot_id())


def _problem(supervisor: ChildSupervisor) -> str | None:
    if supervisor.no_driver:
        return supervisor.no_driver.problem
    if supervisor.spawn_error and not supervisor.result:
        cause = supervisor.spawn_error.strerror
        return f"cannot start the process that asks the driver ({cause}); raise the pod's memory or PID limit"
    return None


def _timeless(snapshot: DriverSnapshot) -> DriverSnapshot:
    return replace(snapshot, inventory=snapshot.inventory and replace(snapshot.inventory, polled_at=0.0))


def _after_change(
    failures: dict[str, MigFailure], change: MigChange, outcome: Repartitioned, node: Node
) -> dict[str, MigFailure]:
    others = dict(failures)
    before = others.pop(change.gpu.uuid, None)
    failure = mig_failure(change, outcome, node)
    if failure is None:
        log.info("%s: applied the MIG layout %s", change.gpu, change.layout)
        return others
    if before and before.layout == failure.layout and before.outcome is not Outcome.BUSY:
        failure = failure._replace(tries=before.tries + 1)
    return others | {change.gpu.uuid: failure._replace(at=time.monotonic())}


def mig_failure(change: MigChange, outcome: Repartitioned, node: Node) -> MigFailure | None:
    """`node` is from the first poll after the change."""
    layout = str(change.layout)
    if outcome.result == "denied":
        return MigFailure(layout, Outcome.REFUSED, f"{outcome.reason}: {partitioning.PRIVILEGE}")
    if outcome.result != "done":
        return MigFailure(layout, Outcome(outcome.result), outcome.reason)
    gpu = next((gpu for gpu in node.gpus if gpu.uuid == change.gpu.uuid), None)
    if gpu is None or gpu.mig_pending or partitioning.has_layout(gpu, change.layout):
        return None
    shown = ", ".join(part.profile for part in gpu.slices) or ("no slice" if gpu.mig else "no MIG")
    reason = f"the driver accepted it but then shows {shown}; edit the layout or restart nvdp to try again"
    return MigFailure(layout, Outcome.REFUSED, reason)
