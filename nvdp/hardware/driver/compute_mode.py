"""This module puts a GPU that MPS shares in exclusive mode, so that no process can bypass MPS's limits.

Only `nvdp mps-daemon` uses this module, and it must outlive a GPU whose calls hang or crash: its end is the
end of every MPS client. So a short-lived child runs this module to set the modes. It says which GPU it is
about to ask, and a child that hangs or dies there is followed by one that skips that GPU.
"""

import json
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import NamedTuple

import pynvml

from nvdp.hardware.driver import nvml
from nvdp.support.errors import MachineError

_TIMEOUT_SECONDS = 6.0  # below the age at which the plugin stops believing the MPS report


class _Request(NamedTuple):
    driver_roots: Sequence[str]
    uuids: Sequence[str]
    mode: int
    skipped_indices: Sequence[int]


class _Progress(NamedTuple):
    """One line of the child's output. Only the last counts."""

    results: dict[str, str]  # by UUID: the problem, or "" once the mode is set
    asking: int | None = None
    driver_problem: str = ""


class ComputeModes:
    def __init__(self, timeout_seconds: float = _TIMEOUT_SECONDS) -> None:
        self._timeout_seconds = timeout_seconds
        # By GPU index, or None for the driver itself. Not even SIGKILL ends a process that is stuck there.
        self._killed: dict[int | None, subprocess.Popen[bytes]] = {}

    def set(self, driver_roots: Sequence[str], uuids: Sequence[str], *, exclusive: bool) -> None:
        """Sets it on every GPU that allows it, and then raises MachineError for the rest."""
        mode = pynvml.NVML_COMPUTEMODE_EXCLUSIVE_PROCESS if exclusive else pynvml.NVML_COMPUTEMODE_DEFAULT
        self._killed = {index: child for index, child in self._killed.items() if child.poll() is None}
        if None in self._killed:
            raise MachineError("cannot set the compute mode: the last attempt is still stuck in the driver")
        skipped = [index for index in self._killed if index is not None]
        while (progress := self._run(_Request(driver_roots, uuids, mode, skipped))).asking is not None:
            skipped.append(progress.asking)
        if progress.driver_problem:
            raise MachineError(f"cannot set the compute mode: {progress.driver_problem}")
        # A GPU that does not answer needs a reset, and comes back from that in the default mode.
        results = dict.fromkeys(uuids, "it does not answer" if exclusive else "") | progress.results
        if problems := [f"{uuid} ({problem})" for uuid, problem in results.items() if problem]:
            raise MachineError(f"cannot set the compute mode of {', '.join(problems)}")

    def _run(self, request: _Request) -> _Progress:
        command = [sys.executable, "-P", "-m", __name__, json.dumps(request)]
        try:
            child = subprocess.Popen(command, stdout=subprocess.PIPE)
        except OSError as error:
            raise MachineError(f"cannot start a process to set the compute mode: {error}") from error
        try:
            return _last_progress(child.communicate(timeout=self._timeout_seconds)[0])
        except subprocess.TimeoutExpired as timeout:
            child.kill()
            progress = _last_progress(timeout.output or b"")
            self._killed[progress.asking] = child
            return progress


def _last_progress(output: bytes) -> _Progress:
    if not output:
        return _Progress({}, driver_problem="the driver hangs or crashes when it is opened")
    return _Progress(*json.loads(output.splitlines()[-1]))


def _set_modes(request: _Request) -> Iterator[_Progress]:
    """GPUs are found by index, because a search by UUID asks the sick ones too."""
    try:
        nvml.start(*request.driver_roots)
        count = nvml.call("DeviceGetCount")
    except (nvml.DriverUnavailable, nvml.Failure) as error:
        yield _Progress({}, driver_problem=str(error))
        return
    results: dict[str, str] = {}
    for index in range(count):
        if index not in request.skipped_indices and len(results) < len(request.uuids):
            yield _Progress(results, asking=index)
            with suppress(nvml.Failure):
                handle = nvml.call("DeviceGetHandleByIndex", index)
                uuid = nvml.call("DeviceGetUUID", handle)
                if uuid in request.uuids:
                    results[uuid] = _set_mode(handle, request.mode)
    yield _Progress(results)


def _set_mode(handle: nvml.Handle, mode: int) -> str:
    try:
        nvml.call("DeviceSetComputeMode", handle, mode)
    except nvml.Failure as failure:
        if failure.gone:
            raise
        return f"{failure}; it needs a privileged pod"
    return ""


if __name__ == "__main__":
    for line in _set_modes(_Request(*json.loads(sys.argv[1]))):
        print(json.dumps(line), flush=True)
