"""The files that follow the plan. One that cannot be written costs a warning, and is tried again."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from nvdp.config.settings import Flags
from nvdp.daemon.options import Options
from nvdp.model import Notice, Plan
from nvdp.mps import files as mps_files
from nvdp.reporting import labels
from nvdp.support.files import replace_file


class Outputs:
    def __init__(self, options: Options) -> None:
        self._labels_file = options.labels_file
        self._marker = options.reboot_marker or options.state_dir / "reboot-required"
        self._written: Plan | None = None

    def write(self, plan: Plan, flags: Flags) -> list[Notice]:
        if plan is self._written and (self._labels_file is None or self._labels_file.exists()):
            return []
        mps_root = mps_files.root(flags)
        jobs: dict[Path, Callable[[], object]] = {
            self._marker: partial(self._mark, plan),
            mps_root: partial(mps_files.write_orders, mps_root, plan.mps_daemons),
        }
        if self._labels_file:
            jobs[self._labels_file] = partial(labels.write, self._labels_file, plan, flags)
        problems = []
        for path, job in jobs.items():
            try:
                job()
            except OSError as error:
                problems.append(
                    Notice("warning", f"cannot write {path} ({error.strerror}); mount it writable")
                )
        self._written = None if problems else plan
        return problems

    def _mark(self, plan: Plan) -> None:
        if plan.resets_needed:
            replace_file(self._marker, "".join(f"{gpu.uuid}\n" for gpu in plan.resets_needed))
        elif self._marker.exists():
            self._marker.unlink()
