"""This is the reconciler: it observes its parts, computes one plan, and brings the outside in line with it.

It is level-triggered: each pass starts from what is wanted and what is, and nothing that an earlier pass
decided waits in a queue. It starts no thread and opens no socket, so it can be tested alone.
"""

import logging
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

from nvdp.config.settings import Flags, Settings
from nvdp.daemon.config.config_store import ConfigStore
from nvdp.daemon.cordons import CordonStore
from nvdp.daemon.health_tracker import HealthTracker
from nvdp.daemon.history_files import HistoryFiles
from nvdp.daemon.outputs import Outputs
from nvdp.features.fence.state import Serving
from nvdp.features.steering.steering import Steering
from nvdp.hardware.driver.interface import Driver, DriverSnapshot, GpuInventory
from nvdp.hardware.runtime import RuntimeFiles
from nvdp.kubelet.manager import Plugins
from nvdp.kubelet.paths import KubeletPaths
from nvdp.kubelet.plan_store import PlanStore
from nvdp.kubelet.watcher import KubeletWatcher
from nvdp.model import Event, Notice, Plan, State
from nvdp.mps import shared_files as mps_files
from nvdp.planning.facts import Cdi, Facts, Mps, PodWatch
from nvdp.planning.holders import allocation_state, processes
from nvdp.planning.holders.allocation_state import AllocationState
from nvdp.planning.holders.processes import ProcessListing
from nvdp.planning.steps import imex, partitioning
from nvdp.planning.withdrawals import Gate
from nvdp.reporting import logs
from nvdp.reporting.view import View
from nvdp.support.errors import MachineError
from nvdp.support.reasons import Reason, ReasonType
from nvdp.support.workers import NEVER, side_job_failure

if TYPE_CHECKING:
    from nvdp.features.fence.node_fence import NodeFence

log = logging.getLogger(__name__)

DRIVER_UNAVAILABLE = ReasonType(
    "DriverUnavailable",
    "waiting for the driver: {problem}",
    "NVML does not answer, so no GPU is offered. Set `runtimeClassName: nvidia` or `nvidiaDriverRoot`, and "
    "check that `nvidia-smi` works on the host.",
)
NO_GPUS = ReasonType(
    "NoGpus",
    "the driver shows no usable GPU; waiting for one",
    "This is normal on a node without GPUs. On any other, check `nvidia-smi -L` and the kernel's log.",
)
KUBELET_UNAVAILABLE = ReasonType(
    "KubeletUnavailable",
    "waiting for the kubelet at {socket}",
    "nvdp registers as soon as the kubelet listens. If the kubelet is running, check the chart's "
    "`kubelet.devicePluginsDir`.",
)
POD_RESOURCES_UNAVAILABLE = ReasonType(
    "PodResourcesUnavailable",
    "{problem}; until then a GPU that was held cannot change form",
    "Idle and unchanged GPUs are served, but nvdp cannot see a pod end. Check the chart's `kubelet.root`.",
)
_REWRITE_SECONDS = 0.75
_RECHECK_SECONDS = 3.0  # for a write that has failed, and for what changes without a wake


@dataclass(frozen=True)
class Parts:
    driver: Driver
    plugins: Plugins
    kubelet: KubeletWatcher
    kubelet_paths: KubeletPaths
    config: ConfigStore
    plans: PlanStore
    health: HealthTracker
    cordons: CordonStore
    history: HistoryFiles
    outputs: Outputs
    runtime: RuntimeFiles
    cdi_names: Callable[[Flags, DriverSnapshot], Cdi | None]
    fence: "NodeFence | None" = None
    steering: Steering | None = None
    other_warnings: Callable[[], list[Reason]] = list  # those of the jobs that run beside the reconciler
    clock: Callable[[], float] = time.monotonic


class Reconciler:
    def __init__(self, parts: Parts) -> None:
        self.view = View(waiting_for="the first plan")
        self.may_exit = False
        self._parts = parts
        self._settings: Settings | None = None  # those of the plan in force
        self._is_stopping = False
        self._unjudged_events: list[Event] = []
        self._rewritten_at = -_REWRITE_SECONDS
        self._warnings: list[Reason] = []
        self._log = logs.Once()

    @property
    def mps_root(self) -> Path | None:
        """Set while MPS is in use. Its report should then wake the reconciler."""
        return (
            mps_files.root(self._settings.flags)
            if self._settings and self._parts.plans.plan.mps_daemons
            else None
        )

    def begin_stop(self) -> None:
        """From now on each pass works towards `may_exit`, and takes no other change."""
        self._is_stopping = True
        self.may_exit = self._parts.fence is None or self.view.plan is None

    def reconcile(self) -> float:
        """One pass. Returns when the next is due, unless a part wakes the reconciler sooner.

        Raises NvdpError only for a bad config or a missing driver at start.
        """
        if self.may_exit:
            return NEVER
        parts = self._parts
        now = parts.clock()
        self._warnings = []
        snapshot, events = parts.driver.take()
        self._unjudged_events += events
        inventory = snapshot.inventory
        # With no GPU to be seen every config would fit, so none can become the last good one.
        parts.config.refresh(inventory.node if inventory and inventory.node.gpus else None)
        settings = parts.config.settings
        state = parts.kubelet.state
        if settings and self._settings is None:
            parts.driver.configure(settings.flags)
        if settings is None or inventory is None or state is None:
            self._report_waiting(settings)
            return now + _RECHECK_SECONDS if self.view.warnings else NEVER
        if snapshot.problem and self.view.plan is None and settings.flags.fail_on_init_error:
            raise MachineError(
                f"{snapshot.problem}. To wait for the driver instead, set failOnInitError: false"
            )

        faults = parts.health.update(settings, inventory, self._unjudged_events, now)
        self._unjudged_events = []
        known = Facts(
            settings,
            inventory.node,
            faults,
            pod_watch=self._pod_watch(state),
            # In place of the time, so that the facts change only when a failed layout is due again.
            now=max((at for at in _mig_retry_times(snapshot) if at <= now), default=0.0),
        )
        try:
            facts = self._plan(self._facts(known, snapshot), inventory, state)
        except Exception as error:
            if (earlier := parts.config.reject_unplannable(error)) is None:
                raise
            known = known._replace(settings=earlier, faults=parts.health.faults(earlier))
            facts = self._plan(self._facts(known, snapshot), inventory, state)
        if not self._is_stopping:
            parts.config.keep()
        plan = parts.plans.plan
        self._apply(plan, facts, snapshot, state)
        if snapshot.released_until is None and self._wants_poll(facts, inventory, now):
            parts.driver.poll_now()
        self._report(plan, facts, snapshot, inventory, state)
        return min((at for at in self._due_times(facts, snapshot, now) if at > now), default=NEVER)

    def _due_times(self, facts: Facts, snapshot: DriverSnapshot, now: float) -> Iterator[float]:
        """When a pass may decide otherwise, though nothing has happened."""
        parts = self._parts
        yield parts.health.due_at
        yield from _mig_retry_times(snapshot)
        yield from processes.give_up_times(parts.plans.history.uses)
        if parts.fence:
            yield parts.fence.state.deadline
        if parts.steering:
            yield from parts.steering.due_times
        # Nothing announces that a warning has expired, a channel has come, or the MPS report is out of date.
        if self._warnings or facts.missing_channels or facts.mps != Mps():
            yield now + _RECHECK_SECONDS

    def _wants_poll(self, facts: Facts, inventory: GpuInventory, now: float) -> bool:
        """A poll that finds nothing new wakes nobody unless it was asked for."""
        parts = self._parts
        return (
            facts.faults != self.view.faults  # a hold-down begins with the next reading
            or inventory.polled_at < parts.health.due_at <= now
            or processes.awaits_listing(parts.plans.history.uses, inventory.polled_at)
        )

    def _pod_watch(self, state: AllocationState) -> PodWatch:
        fence, steering = self._parts.fence, self._parts.steering
        if steering is None:
            return PodWatch(is_blind=True)
        return steering.observe(state, is_writable=fence is None or fence.state.is_writable)

    def _plan(self, wanted: Facts, inventory: GpuInventory, state: AllocationState) -> Facts:
        """Adopts the next plan, unless it must wait for the fence. Gives the facts of the plan in force."""
        plans = self._parts.plans
        fence = self._parts.fence
        listing = ProcessListing(inventory.processes, inventory.polled_at)
        facts = wanted
        if fence is None or self._settings is None:
            plans.replan(wanted, state, listing)
        else:
            kept = self._with_settings(wanted, self._settings)._replace(cordons=plans.plan.cordons)
            plans.replan(wanted, state, listing, Gate(kept, self._is_stopping))
            may_withdraw = fence.may_withdraw(plans.losing)
            self.may_exit = self._is_stopping and may_withdraw
            if self._is_stopping or not may_withdraw:
                facts = kept
            elif plans.losing:
                plans.replan(wanted, state, listing)
        self._settings = facts.settings
        return facts

    def _facts(self, known: Facts, snapshot: DriverSnapshot) -> Facts:
        settings = known.settings
        cdi = Cdi() if settings.flags.uses_cdi else None
        with self._side_job("cdi"):
            cdi = self._parts.cdi_names(settings.flags, snapshot)
        missing_channels, mps = self._host_facts(settings)
        return known._replace(
            changing=snapshot.changing,
            mig_failures=snapshot.mig_failures,
            missing_channels=missing_channels,
            cdi=cdi,
            mps=mps,
            cordons=self._parts.cordons.reasons,
        )

    def _with_settings(self, facts: Facts, settings: Settings) -> Facts:
        if settings is facts.settings:
            return facts
        missing_channels, mps = self._host_facts(settings)
        faults = self._parts.health.faults(settings)
        return facts._replace(settings=settings, faults=faults, missing_channels=missing_channels, mps=mps)

    def _host_facts(self, settings: Settings) -> tuple[dict[int, str], Mps]:
        """The IMEX channels that are missing, and the report of the MPS daemons."""
        channels = imex.channels_wanted(settings)
        missing_channels = dict.fromkeys(channels, "nvdp cannot check it")
        mps = Mps()
        with self._side_job("imex"):
            missing_channels = self._parts.runtime.missing_channels(settings.flags, channels, create=True)
        with self._side_job("mps"):
            # Without its time, an unchanged report gives equal facts, which need no new plan.
            mps = replace(mps_files.read_report(mps_files.root(settings.flags), self._parts.clock()), at=0.0)
        return missing_channels, mps

    def _apply(self, plan: Plan, facts: Facts, snapshot: DriverSnapshot, state: AllocationState) -> None:
        parts = self._parts
        flags = facts.settings.flags
        # First, so that a crash cannot leave the kubelet with devices that no record shows.
        with self._side_job("state"):
            self._warnings += parts.history.save(parts.plans.history, state.admitted)
        with self._side_job("registration"):
            parts.plugins.serve(plan.resources)
        if parts.steering:
            parts.steering.follow(facts.pod_watch, parts.plugins.delivered())
        if parts.fence:
            with self._side_job("fence"):
                serving = Serving(
                    plan,
                    parts.plugins.delivered(),
                    own_names=parts.plans.history.names.difference(state.snapshot.others.advertised),
                    claims=parts.plans.holders.claims,
                    kubelet_run=state.snapshot.kubelet,
                    is_ending=self.may_exit,
                    paused=frozenset(facts.pod_watch.awaited),
                )
                parts.fence.follow(serving)
        with self._side_job("driver"):
            parts.driver.configure(flags)
            if plan.mig_changes and not (snapshot.changing or snapshot.released_until or self._is_stopping):
                parts.driver.repartition(*plan.mig_changes)
        with self._side_job("outputs"):
            self._warnings += parts.outputs.write(plan, flags)
        self._follow_holders(plan, state, is_fenced=bool(parts.plans.losing or facts.pod_watch.awaited))

    def _follow_holders(self, plan: Plan, state: AllocationState, *, is_fenced: bool) -> None:
        parts = self._parts
        awaited = [*plan.old_claims, *(parts.steering.unbacked_claims() if parts.steering else ())]
        is_waiting = bool(awaited) or any(offer.state is State.WAITING for offer in plan.offers)
        wants_rewrite = allocation_state.wants_rewrite(awaited, state)
        parts.kubelet.poll_fast(is_waiting or is_fenced or wants_rewrite)
        # Only a reading since the last time can have made the kubelet forget a pod.
        if state.snapshot.at < self._rewritten_at + _REWRITE_SECONDS:
            return
        waits_for_processes = any(claim in parts.plans.holders.processes for claim in awaited)
        if waits_for_processes:
            parts.driver.poll_now()
        if (wants_rewrite and parts.plugins.rewrite_checkpoint()) or waits_for_processes:
            self._rewritten_at = parts.clock()

    def _report_waiting(self, settings: Settings | None) -> None:
        config = self._parts.config
        waiting_for = "the driver and the kubelet to answer" if settings else config.waiting_for
        warnings = (*config.problems(), *self._parts.other_warnings())
        self._log.say(*(Notice("warning", warning) for warning in warnings))
        self.view = View(config=config.status, waiting_for=waiting_for, warnings=warnings)

    def _report(
        self,
        plan: Plan,
        facts: Facts,
        snapshot: DriverSnapshot,
        inventory: GpuInventory,
        state: AllocationState,
    ) -> None:
        parts = self._parts
        unsaved = (parts.health.file.problem, parts.cordons.save(), *parts.config.problems())
        self._warnings += [*filter(None, unsaved), *parts.other_warnings()]
        warnings = (*self._outages(snapshot, inventory, state), *self._warnings)
        notices = [Notice("warning", warning) for warning in warnings]
        notices += [Notice("warning", failed.reason) for failed in parts.health.failed_checks]
        notices += inventory.notices
        notices += (
            [Notice("warning", warning) for warning in parts.steering.warnings()] if parts.steering else []
        )
        self._log.say(*notices, *logs.notices_of(plan))
        if log.isEnabledFor(logging.DEBUG) and plan is not self.view.plan:
            for change in logs.changes_between(self.view.plan or Plan(), plan):
                log.debug("plan: %s", change)
        self.view = View(
            plan=plan,
            config=parts.config.status,
            registered=frozenset(parts.plugins.delivered()),
            faults=facts.faults,
            readings=inventory.readings,
            holders=parts.plans.holders,
            unmonitored=inventory.unmonitored,
            failed_checks=parts.health.failed_checks,
            xid_counts=parts.health.xid_counts,
            application_xids=parts.health.application_xids,
            driver_problem=snapshot.problem,
            warnings=tuple(notice.text for notice in notices if notice.level == "warning"),
            released_until=snapshot.released_until,
            fence=parts.fence.status if parts.fence else None,
        )

    def _outages(
        self, snapshot: DriverSnapshot, inventory: GpuInventory, state: AllocationState
    ) -> Iterator[Reason]:
        paths = self._parts.kubelet_paths
        if snapshot.problem:
            yield DRIVER_UNAVAILABLE(problem=snapshot.problem)
        elif not inventory.node.gpus:
            yield NO_GPUS()
        if state.snapshot.kubelet is None and paths.registers:
            yield KUBELET_UNAVAILABLE(socket=str(paths.socket))
        elif state.snapshot.blind_spot:
            yield POD_RESOURCES_UNAVAILABLE(problem=state.snapshot.blind_spot)

    @contextmanager
    def _side_job(self, name: str) -> Iterator[None]:
        """A failure in here becomes a warning of this pass, and the next pass tries again."""
        try:
            yield
        except Exception as error:
            self._warnings.append(side_job_failure(name, error))


def _mig_retry_times(snapshot: DriverSnapshot) -> Iterator[float]:
    return map(partitioning.retry_at, snapshot.mig_failures.values())
