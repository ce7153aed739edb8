"""This job runs the step on each sample, and keeps the latest report for the metrics and `nvdp top`.

It never wakes the reconciler. What belongs on the Node or in an Event goes out after the next routine pass.
"""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from nvdp.features.use.readings import Inputs
from nvdp.features.use.step import History, step
from nvdp.fleet.top.node_use import VERSION, NodeUse, UseReport
from nvdp.hardware.driver.interface import Driver
from nvdp.hardware.use.samples import Sample
from nvdp.kube.objects import Pod
from nvdp.reporting.view import View
from nvdp.support.state_file import StateFile
from nvdp.support.workers import NEVER, Workers

_LATE_SECONDS = 15.0  # a sample waits for a poll, and that may wait for a GPU that hangs


class MeterParts(NamedTuple):
    driver: Driver
    view: Callable[[], View]
    pods: Callable[[], Iterable[Pod]]  # those that are bound to the node, where it is known


class UseMeter:
    def __init__(
        self, workers: Workers, state_dir: Path, node_name: str | None, sample_seconds: float
    ) -> None:
        self.report = UseReport(NodeUse(VERSION, node_name, is_off=not sample_seconds))
        self._workers = workers
        self._node_name = node_name
        self._sample_seconds = sample_seconds
        self._file = StateFile(state_dir / "use.json", History)
        self._history = History()
        self._sample: Sample | None = None  # until the job has taken it
        self._stale_at = -NEVER

    def start(self, parts: MeterParts, boot: str) -> None:
        """Call it before the driver is configured, and only as the node's one daemon."""
        if not self._sample_seconds:
            return
        stored = self._file.load()
        self._history = stored if stored and stored.boot == boot else History(boot)
        job = self._workers.side_job("use", lambda now: self._step(parts, now))

        def take(sample: Sample) -> None:
            self._sample = sample
            job.wake()

        parts.driver.follow_samples(self._sample_seconds, take)

    def _step(self, parts: MeterParts, now: float) -> float:
        view = parts.view()
        if view.plan is None:
            return now + 1.0
        sample, self._sample = self._sample, None
        fresh_seconds = self._sample_seconds + _LATE_SECONDS
        if sample:
            self._stale_at = now + fresh_seconds
        elif now < self._stale_at:
            return self._stale_at
        pods = {pod.metadata.uid: pod for pod in parts.pods()}
        inputs = Inputs(view.plan, view.holders, sample, pods)
        self._history, report = step(self._history, inputs, now, fresh_seconds)
        self._file.save(self._history)
        self.report = report._replace(
            measured=replace(report.measured, node=self._node_name),
            warnings=(*report.warnings, *filter(None, [self._file.problem])),
        )
        return self._stale_at if sample else now + self._sample_seconds
