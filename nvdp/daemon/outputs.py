"""This module writes the labels file, the reboot marker and the orders for MPS.

Other programs follow the plan through them. A write that fails costs a warning, and is tried again.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from nvdp.config.settings import Flags
from nvdp.daemon.serve_options import Options
from nvdp.model import Plan
from nvdp.mps import shared_files as mps_files
from nvdp.reporting import labels
from nvdp.support.files import replace_file
from nvdp.support.reasons import Reason, ReasonType

OUTPUT_NOT_WRITTEN = ReasonType(
    "OutputNotWritten",
    "cannot write {path} ({error}); mount it writable",
    "The labels file, the reboot marker or the orders for MPS could not be written. Each pass tries again.",
)


class Outputs:
    def __init__(self, options: Options) -> None:
        self._labels_file = options.labels_file
        self._reboot_marker = options.reboot_marker or options.state_dir / "reboot-required"
        self._written: Plan | None = None

    def write(self, plan: Plan, flags: Flags) -> list[Reason]:
        if plan is self._written and (self._labels_file is None or self._labels_file.exists()):
            return []
        mps_root = mps_files.root(flags)
        writers: dict[Path, Callable[[], object]] = {
            self._reboot_marker: partial(self._write_reboot_marker, plan),
            mps_root: partial(mps_files.write_orders, mps_root, plan.mps_daemons),
        }
        if self._labels_file:
            writers[self._labels_file] = partial(labels.write, self._labels_file, plan, flags)
        problems = []
        for path, write in writers.items():
            try:
                write()
            except OSError as error:
                problems.append(OUTPUT_NOT_WRITTEN(path=str(path), error=error.strerror))
        self._written = None if problems else plan
        return problems

    def _write_reboot_marker(self, plan: Plan) -> None:
        if plan.resets_needed:
            replace_file(self._reboot_marker, "".join(f"{gpu.uuid}\n" for gpu in plan.resets_needed))
        elif self._reboot_marker.exists():
            self._reboot_marker.unlink()
