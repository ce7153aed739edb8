"""One step: take the latest inputs, compute one plan, and bring the outside in line with it."""

import time
from collections.abc import Iterator
from dataclasses import replace

from nvdp.config.settings import Settings
from nvdp.daemon.config_store import ConfigStore, LabelOf
from nvdp.daemon.config_watch import ConfigWatch
from nvdp.daemon.health_tracker import HealthTracker
from nvdp.daemon.options import Options
from nvdp.daemon.outputs import Outputs
from nvdp.daemon.planner import Planner
from nvdp.daemon.state import SavedForms, StateFile, boot_id
from nvdp.daemon.watch import FolderWatch
from nvdp.hardware.cdi_resolver import CdiResolver
from nvdp.hardware.driver import Driver, DriverSnapshot, GpuInventory
from nvdp.hardware.runtime import RuntimeFiles
from nvdp.kubelet.manager import PluginManager
from nvdp.kubelet.plan_store import PlanStore
from nvdp.kubelet.watcher import KubeletReader, KubeletWatcher
from nvdp.model import Event, Notice, Plan, State
from nvdp.mps import files as mps_files
from nvdp.planning import allocation_state, imex
from nvdp.planning.allocation_state import AllocationState
from nvdp.planning.facts import Facts
from nvdp.reporting import logs
from nvdp.reporting.calls import Calls
from nvdp.reporting.view import View
from nvdp.support.errors import MachineError
from nvdp.support.threads import Workers

_REWRITE_SECONDS = 0.75


class Reconciler:
    def __init__(
        self,
        options: Options,
        driver: Driver,
        machine: RuntimeFiles,
        workers: Workers,
        calls: Calls,
        label_of: LabelOf,
    ) -> None:
        self._options, self._machine, self._workers, self._calls = options, machine, workers, calls
        self.config_watch = ConfigWatch(options.config_path, workers.wake)
        self.config = ConfigStore(
            options.config_path, options.selection, options.overrides, options.state_dir, label_of
        )
        self.config.refresh(self.config_watch.settled, None)
        self.medic = HealthTracker(options.state_dir, options.hold_down_seconds)
        self.monitor = driver
        self.view = View(waiting_for="the first plan")

        self._forms_file = StateFile(options.state_dir / "served.json", SavedForms)
        self._no_forms = SavedForms(boot_id(), str(options.kubelet.socket))
        saved = self._forms_file.load()
        desk = PlanStore()
        self._planner = Planner(
            desk, saved.forms if saved and replace(saved, forms={}) == self._no_forms else {}
        )
        self._fleet = PluginManager(options.kubelet, desk, calls.record, workers)
        self._lookout = KubeletWatcher(KubeletReader(options.kubelet, self._fleet.own_names), workers)
        self._kubelet_watch = FolderWatch(self._on_kubelet_event)
        self._cdi, self._outputs, self._once = CdiResolver(machine, workers), Outputs(options), logs.Once()
        self._events: list[Event] = []
        self._rewritten_at = 0.0

    def step(self) -> None:
        self.config_watch.poll()
        self._kubelet_watch.follow([self._options.kubelet.folder])
        sight, events = self.monitor.take()
        self._events += events
        self.config.refresh(self.config_watch.settled, sight.inventory.node if sight.inventory else None)
        settings, book = self.config.settings, self._lookout.book
        if settings:
            self.monitor.configure(settings.flags)
        if settings is None or sight.inventory is None or book is None:
            waiting_for = (
                "the driver and the kubelet to answer"
                if settings
                else "the API server to give the node's label"
            )
            self.view = View(config=self.config.status, waiting_for=waiting_for)
            return
        if sight.problem and self.view.plan is None and settings.flags.fail_on_init_error:
            raise MachineError(f"{sight.problem}. To wait for the driver instead, set failOnInitError: false")

        facts = self._facts(settings, sight, sight.inventory)
        plan = self._planner.replan(facts, book)

        self._forms_file.save(replace(self._no_forms, forms=self._planner.forms))
        self._fleet.apply(plan.resources)
        if plan.mig_changes:
            self.monitor.repartition(plan.mig_changes[0])
        self._follow_holders(plan, book)
        self._calls.keep(plan.resources)
        unwritten = self._outputs.write(plan, settings.flags)
        self._once.say(
            *self._notices(sight, book), *sight.inventory.notices, *logs.notices_of(plan), *unwritten
        )
        self.view = View(
            plan,
            self.config.status,
            self._fleet.registered(),
            facts.faults,
            sight.inventory.unmonitored,
            self.medic.xid_counts,
            sight.problem,
        )

    def _facts(self, settings: Settings, sight: DriverSnapshot, survey: GpuInventory) -> Facts:
        events, self._events = self._events, []
        flags = settings.flags
        return Facts(
            settings,
            survey.node,
            faults=self.medic.step(settings, survey, events),
            changing=sight.changing,
            setbacks=sight.mig_failures,
            missing_channels=self._machine.missing_channels(
                flags, imex.channels_wanted(settings), create=True
            ),
            cdi=self._cdi.names(flags, survey.node),
            mps=replace(mps_files.read_report(mps_files.root(flags)), at=0.0),
            # Only a setback makes time matter. Without it equal facts stay equal, and need no new plan.
            now=time.monotonic() if sight.mig_failures else 0.0,
        )

    def _follow_holders(self, plan: Plan, book: AllocationState) -> None:
        self._lookout.set_eager(bool(plan.old_claims) or any(o.state is State.WAITING for o in plan.offers))
        # Only a look since the last time can have made the kubelet forget a pod.
        due = book.look.at > self._rewritten_at + _REWRITE_SECONDS
        if due and allocation_state.wants_rewrite(plan, book) and self._fleet.resend_one():
            self._rewritten_at = time.monotonic()

    def _notices(self, sight: DriverSnapshot, book: AllocationState) -> Iterator[Notice]:
        if sight.problem:
            yield Notice("warning", f"waiting for the driver: {sight.problem}")
        elif sight.inventory and not sight.inventory.node.gpus:
            yield Notice("warning", "the driver shows no usable GPU; waiting for one")
        if book.look.kubelet is None and self._options.kubelet.registers:
            yield Notice("warning", f"waiting for the kubelet at {self._options.kubelet.socket}")
        elif book.look.blind_spot:
            yield Notice(
                "warning", f"{book.look.blind_spot}; until then a GPU that was held cannot change form"
            )

    def _on_kubelet_event(self, kind: str, name: str) -> None:
        kubelet = self._options.kubelet
        if name.endswith(".sock") or name == kubelet.socket.name:
            self._fleet.poke()
        if name.endswith(".sock") or name == kubelet.checkpoint.name:
            self._lookout.poke()

    def stop(self, seconds: float) -> None:
        self._lookout.stop()
        self._cdi.stop()
        self._fleet.stop(seconds / 2)
        self.monitor.stop(seconds / 2)
        self.config_watch.stop()
        self._kubelet_watch.stop()
