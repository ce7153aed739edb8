"""`nvdp mps-daemon`: keeps running the MPS control daemons that the plugin's plan orders."""

import logging
import time
from contextlib import suppress
from pathlib import Path

from nvdp.config.names import name_problem
from nvdp.config.settings import Flags
from nvdp.model import MpsDaemon, Notice
from nvdp.mps import files as mps_files
from nvdp.mps.control import Control
from nvdp.planning.facts import Mps
from nvdp.reporting.logs import Once
from nvdp.support.errors import MachineError
from nvdp.support.reasons import Reason

log = logging.getLogger(__name__)


class MpsController:
    def __init__(self, root: Path, flags: Flags) -> None:
        self._root, self._flags, self._once = root, flags, Once()
        try:
            (root / "shm").mkdir(parents=True, exist_ok=True)
            (root / "shm").chmod(0o1777)
        except OSError as error:
            raise MachineError(
                f"cannot write to {root} ({error.strerror}); give a writable --mps-root"
            ) from None
        # After a crash, daemons may still run and GPUs may still be in exclusive mode.
        self._running = {n: d for n, d in mps_files.last_report(root).running.items() if not name_problem(n)}
        self._limited: dict[str, MpsDaemon] = {}
        self._problems: dict[str, str] = {}

    def step(self) -> None:
        orders = mps_files.read_orders(self._root)
        # A name becomes a path, so only real resource names count.
        orders = self._running if orders is None else {n: d for n, d in orders.items() if not name_problem(n)}
        self._reconcile(dict(orders), force=False)

    def stop(self) -> None:
        self._reconcile({}, force=True)

    def _reconcile(self, orders: dict[str, MpsDaemon], *, force: bool) -> None:
        self._problems = {name: why for name, why in self._problems.items() if name in orders}
        for name in dict.fromkeys((*self._running, *orders)):
            try:
                if name in self._running and (
                    name not in orders or orders[name].gpus != self._running[name].gpus
                ):
                    self._retire(name, force=force)
                if name in orders:
                    self._keep(name, orders[name])
                self._problems.pop(name, None)
            except MachineError as error:
                self._problems[name] = str(error)
            self._report()
        if not self._running and not orders:
            self._report()
        self._once.say(*(Notice("warning", Reason(f"{name}: {why}")) for name, why in self._problems.items()))

    def _retire(self, name: str, *, force: bool) -> None:
        control = self._control(name)
        if not force and control.answers() and control.has_clients():
            raise MachineError("the daemon is kept until its last client ends")
        self._limited.pop(name, None)
        control.stop()
        del self._running[name]
        log.info("%s: stopped the MPS daemon and restored the compute mode", name)

    def _keep(self, name: str, order: MpsDaemon) -> None:
        others = {uuid for other, daemon in self._running.items() if other != name for uuid in daemon.gpus}
        if others & set(order.gpus):
            raise MachineError("another resource's daemon still has one of its GPUs")
        self._running[name] = order
        control = self._control(name)
        if not control.answers():
            self._limited.pop(name, None)
            self._report()  # first, so that a crash cannot hide GPUs in exclusive mode
            control.start()
            log.info("%s: started an MPS daemon", name)
        if self._limited.get(name) != order:
            self._limited.pop(name, None)
            control.limit(order)
            self._limited[name] = order
            log.info("%s: set the limits for %d replicas", name, order.replicas)

    def _control(self, name: str) -> Control:
        return Control(self._root, name, self._running[name].gpus, self._flags)

    def _report(self) -> None:
        report = Mps(self._running, tuple(self._limited), self._problems, time.monotonic())
        with suppress(OSError):  # the plugin then withholds the replicas, and says that nothing answers
            mps_files.write_report(self._root, report)
