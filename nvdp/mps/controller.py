"""This module makes the node's MPS control daemons match the plugin's orders, once a second.

It keeps a daemon that has clients even when the orders drop it, and it records each daemon in its report
before touching a GPU, so that its successor can restore the compute mode after a crash.
"""

import logging
import os
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from nvdp.config.names import name_problem
from nvdp.config.settings import Flags
from nvdp.hardware import gpu_operator
from nvdp.hardware.driver.compute_mode import ComputeModes
from nvdp.model import MpsDaemon, Notice
from nvdp.mps import shared_files
from nvdp.mps.client_queue import ClientQueue
from nvdp.mps.control_daemon import ControlDaemon
from nvdp.planning.facts import Mps
from nvdp.reporting.logs import Once
from nvdp.support.errors import MachineError
from nvdp.support.reasons import ReasonType

log = logging.getLogger(__name__)

DAEMON_PROBLEM = ReasonType(
    "MpsDaemonProblem",
    "{resource}: {problem}",
    "`nvdp mps-daemon` cannot start, limit or stop this resource's control daemon yet, and tries again every "
    "second. The control daemon's own log is in the folder `<resource>/log` of the MPS root.",
)


class _StillServing(MachineError):
    """An order cannot be carried out yet, but the daemon that runs is sound."""


class MpsController:
    def __init__(self, root: Path, flags: Flags, compute_modes: ComputeModes | None = None) -> None:
        self._root = root
        self._flags = flags
        # After a crash, daemons may still run and GPUs may still be in exclusive mode.
        last = shared_files.last_report(root)
        self._running = _with_valid_names(last.running)
        self._moving = last.moving
        self._orders: dict[str, MpsDaemon] | None = None
        self._limits_set: dict[str, MpsDaemon] = {}
        self._problems: dict[str, str] = {}
        self._problem_log = Once()
        self._queues: dict[str, ClientQueue] = {}
        self._waiting: dict[str, tuple[int, ...]] = {}
        self._faulty = set(last.faulty)
        self._compute_modes = compute_modes or ComputeModes()

    def reconcile(self) -> None:
        self._orders = shared_files.read_orders(self._root)
        self._apply(_with_valid_names(self._running if self._orders is None else self._orders), force=False)

    def stop(self) -> None:
        """Ends every daemon, and its clients with it."""
        self._apply({}, force=True)

    def _apply(self, orders: dict[str, MpsDaemon], *, force: bool) -> None:
        resources = dict.fromkeys((*self._running, *self._moving, *orders))
        self._problems = {name: problem for name, problem in self._problems.items() if name in resources}
        for resource in resources:
            try:
                self._apply_order(resource, orders.get(resource), force=force)
                self._problems.pop(resource, None)
            except MachineError as error:
                if not isinstance(error, _StillServing):
                    self._limits_set.pop(resource, None)
                self._problems[resource] = str(error)
            self._write_report()  # after each one, since a daemon that hangs takes seconds
        if not resources:
            self._write_report()
        reasons = (DAEMON_PROBLEM(resource=name, problem=problem) for name, problem in self._problems.items())
        self._problem_log.say(*(Notice("warning", reason) for reason in reasons))

    def _apply_order(self, resource: str, order: MpsDaemon | None, *, force: bool) -> None:
        if running := self._running.get(resource):
            self._queue(resource).read()
            self._control_daemon(resource).trim_logs()
            if order is None:
                self._stop_daemon(resource, force=force)
            elif order.gpus != running.gpus and not self._restart_daemon(resource, order):
                return
        if order:
            self._ensure_daemon(resource, order)
            self._watch_clients(resource)
        if resource in self._moving:
            self._write_report()
            served = order.gpus if order else ()
            with _while_serving():
                self._set_compute_mode(
                    [uuid for uuid in self._moving[resource] if uuid not in served], exclusive=False
                )
            del self._moving[resource]

    def _stop_daemon(self, resource: str, *, force: bool) -> None:
        daemon = self._control_daemon(resource)
        if force:
            # The container's end takes a daemon that does not obey, and the mode must be restored before.
            with suppress(MachineError):
                daemon.quit(force=True)
        elif daemon.is_running():
            _refuse_clients(daemon)
            daemon.quit(force=False)
        self._limits_set.pop(resource, None)
        self._waiting.pop(resource, None)
        self._faulty.discard(resource)
        self._set_compute_mode(self._running[resource].gpus, exclusive=False)
        del self._running[resource]
        log.info("%s: stopped the MPS daemon and restored the compute mode", resource)

    def _restart_daemon(self, resource: str, order: MpsDaemon) -> bool:
        """False if the orders have changed meanwhile, as they do when a pod is admitted.

        The replicas of the GPUs that stay are on offer throughout, so the slow steps come before and after.
        """
        daemon = self._control_daemon(resource)
        if not daemon.is_running():
            self._stop_daemon(resource, force=False)
            return True
        before = self._running[resource].gpus
        touched = {*before, *order.gpus, *self._moving.get(resource, ())}
        with _while_serving():
            self._refuse_taken_gpus(resource, order)
            _refuse_clients(daemon)
            self._moving[resource] = tuple(sorted(touched.difference(before)))
            self._write_report()  # first, so that a crash cannot hide GPUs in exclusive mode
            self._set_compute_mode([uuid for uuid in order.gpus if uuid not in before], exclusive=True)
        if shared_files.read_orders(self._root) != self._orders:
            return False
        daemon.quit(force=False)
        self._running[resource] = order
        self._moving[resource] = tuple(sorted(touched.difference(order.gpus)))
        self._write_report()
        daemon = self._control_daemon(resource)
        daemon.start()
        daemon.set_limits(order)
        self._limits_set[resource] = order
        log.info("%s: restarted the MPS daemon with other GPUs", resource)
        return True

    def _refuse_taken_gpus(self, resource: str, order: MpsDaemon) -> None:
        taken = {uuid for name, other in self._running.items() if name != resource for uuid in other.gpus}
        taken |= {uuid for name, uuids in self._moving.items() if name != resource for uuid in uuids}
        if taken & set(order.gpus):
            raise MachineError("another resource's daemon still has one of its GPUs")

    def _ensure_daemon(self, resource: str, order: MpsDaemon) -> None:
        self._refuse_taken_gpus(resource, order)
        daemon = ControlDaemon(self._root / resource, order.gpus)
        if self._limits_set.get(resource) == order and daemon.has_thread_limit(order):
            return
        self._limits_set.pop(resource, None)
        is_running = daemon.is_running()
        self._running[resource] = order
        if not is_running:
            self._write_report()  # first, so that a crash cannot hide GPUs in exclusive mode
            self._set_compute_mode(order.gpus, exclusive=True)
            daemon.start()
            log.info("%s: started an MPS daemon", resource)
        daemon.set_limits(order)
        self._limits_set[resource] = order
        log.info("%s: set the limits, with %d%% of the threads", resource, order.thread_percentage)

    def _watch_clients(self, resource: str) -> None:
        daemon = self._control_daemon(resource)
        with _while_serving():
            is_faulty = daemon.has_faulty_server(had_one=resource in self._faulty)
            self._faulty = self._faulty | {resource} if is_faulty else self._faulty - {resource}
            # While no client is served, the wait is only that for a server to start.
            users = self._queue(resource).users()
            self._waiting[resource] = users if users and daemon.has_clients() else ()

    def _queue(self, resource: str) -> ClientQueue:
        return self._queues.setdefault(resource, ClientQueue(self._root / resource / "log/control.log"))

    def _set_compute_mode(self, gpus: Sequence[str], *, exclusive: bool) -> None:
        if not gpus:
            return
        flags = gpu_operator.apply_driver_ready(self._flags)
        self._compute_modes.set((flags.container_driver_root, flags.driver_root), gpus, exclusive=exclusive)

    def _control_daemon(self, resource: str) -> ControlDaemon:
        return ControlDaemon(self._root / resource, self._running[resource].gpus)

    def _write_report(self) -> None:
        report = Mps(
            running=self._running,
            answering=tuple(self._limits_set),
            problems=self._problems,
            at=time.monotonic(),
            moving=self._moving,
            faulty=tuple(sorted(self._faulty & self._running.keys())),
            waiting={name: users for name in self._running if (users := self._waiting.get(name))},
        )
        with suppress(OSError):  # the plugin then withholds the replicas, and says that nothing answers
            shared_files.write_report(self._root, report)


def _refuse_clients(daemon: ControlDaemon) -> None:
    if daemon.has_clients():
        raise MachineError("the daemon is kept until its last client ends")


@contextmanager
def _while_serving() -> Iterator[None]:
    try:
        yield
    except MachineError as error:
        raise _StillServing(str(error)) from error


def reap_orphans() -> None:
    """A control daemon detaches itself, and so falls to this process wherever that is PID 1."""
    with suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            pass


def _with_valid_names(daemons: dict[str, MpsDaemon]) -> dict[str, MpsDaemon]:
    """A name becomes a path, so only real resource names count."""
    return {name: daemon for name, daemon in daemons.items() if not name_problem(name)}
