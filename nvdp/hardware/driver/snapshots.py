"""This module makes the driver's snapshots from the supervision's state, and says which are news."""

import logging
from dataclasses import replace
from pathlib import Path

from nvdp.config.settings import Flags
from nvdp.hardware.driver.interface import DriverSnapshot, GpuInventory
from nvdp.hardware.driver.inventory import InventoryBuilder, KnownGpus, is_tegra, lone_device
from nvdp.hardware.driver.messages import Repartitioned
from nvdp.hardware.driver.supervision_state import PollResult, Supervision
from nvdp.model import MigChange, Node, Notice
from nvdp.planning.facts import MigFailure, Outcome
from nvdp.planning.steps import partitioning
from nvdp.support.reasons import Reason, ReasonType
from nvdp.support.state_file import StateFile, boot_id
from nvdp.support.workers import side_job_failure

log = logging.getLogger(__name__)

DRIVER_STALLED = ReasonType(
    "DriverStalled",
    "the driver does not answer ({cause}), so health is not being watched",
    "No single GPU is to blame, so those that were offered stay on offer. Check whether `nvidia-smi` hangs "
    "on the host too. If it does, the node needs a reboot.",
)

# A poll that finds nothing new wakes nobody, except these first ones: a GPU recovers by staying well.
_WAKING_REPEATS = 6
_REPEATS_PER_FILE_READ = 5  # after those, for the files in /dev and /proc, which cost as much as a poll


class SnapshotMaker:
    """It keeps gpus.json. Its snapshots lack `changing` and `released_until`, which the client adds."""

    def __init__(self, state_dir: Path) -> None:
        self.snapshot = DriverSnapshot()
        self.builder = InventoryBuilder(known_gpus(state_dir))
        self._known_file = _known_file(state_dir)
        self._result: PollResult | None = None
        self._made_from: object = None
        self._repeats = 0

    def update(self, state: Supervision, flags: Flags, now: float) -> bool:
        """Says whether the reconciler should see the new snapshot."""
        is_stalled = now >= state.stalled_at
        warning = _warning(state, is_stalled)
        made_from = (flags, why_no_driver(state), warning)
        if state.result is self._result and made_from == self._made_from:
            return False
        before = self.snapshot
        if is_tegra(flags, state.no_driver):
            self.snapshot = replace(before, inventory=lone_device("tegra", "tegra"), problem=None)
        elif problem := why_no_driver(state):
            self.snapshot = replace(before, inventory=self.builder.without_driver(flags), problem=problem)
        elif state.result or warning:
            inventory = self._inventory(state.result, flags, warning, is_stalled)
            self.snapshot = replace(before, inventory=inventory, problem=None)
        self._result = state.result
        self._made_from = made_from
        self._repeats = self._repeats + 1 if _timeless(self.snapshot) == _timeless(before) else 0
        return self._repeats <= _WAKING_REPEATS

    def end_change(self, change: MigChange, outcome: Repartitioned, now: float) -> None:
        """After the `update` with the first poll since the change."""
        failures = dict(self.snapshot.mig_failures)
        before = failures.pop(change.gpu.uuid, None)
        if failure := mig_failure(change, outcome, (self.snapshot.inventory or GpuInventory()).node):
            if before and before.layout == failure.layout and before.outcome is not Outcome.BUSY:
                failure = failure._replace(tries=before.tries + 1)
            failures[change.gpu.uuid] = failure._replace(at=now)
        else:
            log.info("%s: applied the MIG layout %s", change.gpu, change.layout)
        self.snapshot = replace(self.snapshot, mig_failures=failures)
        self._repeats = 0

    def _inventory(
        self, result: PollResult | None, flags: Flags, warning: Reason | None, is_stalled: bool
    ) -> GpuInventory:
        if result:
            reads_files = self._repeats <= _WAKING_REPEATS or self._repeats % _REPEATS_PER_FILE_READ == 0
            inventory = self.builder.from_report(result.report, flags, reads_files=reads_files)
            inventory = replace(inventory, polled_at=result.asked_at)
            self._known_file.save(self.builder.known)
        else:
            inventory = self.builder.remembered(flags)
        if result is self._result:
            inventory = replace(inventory, readings={})  # nothing recovers on old evidence
        if is_stalled:
            inventory = replace(inventory, unmonitored=frozenset(gpu.uuid for gpu in inventory.node.gpus))
        notices = [Notice("warning", reason) for reason in (warning, self._known_file.problem) if reason]
        return replace(inventory, notices=(*inventory.notices, *notices))


def known_gpus(state_dir: Path | None) -> KnownGpus:
    known = _known_file(state_dir).load() if state_dir else None
    return known if known and known.boot == boot_id() else KnownGpus(boot_id())


def why_no_driver(state: Supervision) -> str | None:
    if state.no_driver:
        return state.no_driver.problem
    if state.start_error and not state.result:
        cause = state.start_error.strerror
        return f"cannot start the process that asks the driver ({cause}); raise the pod's memory or PID limit"
    return None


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


def _known_file(state_dir: Path) -> StateFile[KnownGpus]:
    return StateFile(state_dir / "gpus.json", KnownGpus)


def _warning(state: Supervision, is_stalled: bool) -> Reason | None:
    if state.start_error and state.result:
        return side_job_failure("driver", state.start_error)
    return DRIVER_STALLED(cause=state.trouble or "its calls hang") if is_stalled else None


def _timeless(snapshot: DriverSnapshot) -> DriverSnapshot:
    return replace(snapshot, inventory=snapshot.inventory and replace(snapshot.inventory, polled_at=0.0))
