"""One resource's nvidia-cuda-mps-control daemon, and the compute mode of its GPUs."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

from nvdp.config.settings import Flags
from nvdp.hardware import nvml
from nvdp.model import MpsDaemon
from nvdp.support.errors import MachineError, one_line

PROGRAM = "nvidia-cuda-mps-control"
_DEFAULT_MODE, _EXCLUSIVE_MODE = 0, 3
_SECONDS = 3
_CONTAINER_LABEL = b"system_u:object_r:container_file_t:s0"


class Control:
    """Every method but `answers` raises MachineError."""

    def __init__(self, root: Path, resource: str, gpus: tuple[str, ...], flags: Flags) -> None:
        self._folder, self._gpus, self._flags = root / resource, gpus, flags
        self._env = os.environ | {
            "CUDA_MPS_PIPE_DIRECTORY": str(self._folder / "pipe"),
            "CUDA_MPS_LOG_DIRECTORY": str(self._folder / "log"),
            # Else its server would take memory on GPUs that belong to other resources.
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        }

    def start(self) -> None:
        try:
            for name in ("pipe", "log"):
                (self._folder / name).mkdir(parents=True, exist_ok=True)
        except OSError as error:
            raise MachineError(f"cannot make {self._folder}: {error.strerror}; mount the MPS root") from None
        if os.path.exists("/sys/fs/selinux/enforce"):
            with suppress(OSError):
                os.setxattr(self._folder / "pipe", "security.selinux", _CONTAINER_LABEL)
        self._set_compute_mode(_EXCLUSIVE_MODE)
        # The daemon inherits the output and never closes it.
        self._run("-d", output=subprocess.DEVNULL)

    def limit(self, order: MpsDaemon) -> None:
        """Defaults bind only the next server, so running servers are told as well."""
        limits = [("active_thread_percentage", str(100 // order.replicas))]
        limits += [
            ("device_pinned_mem_limit", f"{position} {total // order.replicas}M")
            for position, total in enumerate(order.memory_mib)
            if total
        ]
        servers = self._servers()
        for name, value in limits:
            self._run(command=f"set_default_{name} {value}")
            for server in servers:
                self._run(command=f"set_{name} {server} {value}")

    def answers(self) -> bool:
        try:
            self._run(command="get_default_active_thread_percentage")
        except MachineError:
            return False
        return True

    def has_clients(self) -> bool:
        listings = (self._run(command=f"get_client_list {server}") for server in self._servers())
        return any(word.isdecimal() for listing in listings for word in listing.split())

    def stop(self) -> None:
        with suppress(MachineError):  # it may be dead already
            self._run(command="quit")
        self._set_compute_mode(_DEFAULT_MODE)

    def _servers(self) -> list[str]:
        return [word for word in self._run(command="get_server_list").split() if word.isdecimal()]

    def _run(self, *arguments: str, command: str = "", output: int = subprocess.PIPE) -> str:
        try:
            done = subprocess.run(
                [PROGRAM, *arguments],
                input=f"{command}\n".encode(),
                stdout=output,
                stderr=subprocess.STDOUT,
                env=self._env,
                timeout=_SECONDS,
            )
        except FileNotFoundError:
            raise MachineError(f"{PROGRAM} is not on PATH; use the nvidia runtime class") from None
        except (OSError, subprocess.TimeoutExpired) as error:
            raise MachineError(f"{PROGRAM}: {error}") from None
        said = (done.stdout or b"").decode(errors="replace").strip()
        if done.returncode:
            what = command or " ".join(arguments)
            raise MachineError(f"{PROGRAM} failed on `{what}`: {one_line(said) or f'see {self._folder}/log'}")
        return said

    def _set_compute_mode(self, mode: int) -> None:
        nvml.start(self._flags.container_driver_root, self._flags.driver_root)
        problems = []
        for uuid in self._gpus:
            try:
                nvml.call("DeviceSetComputeMode", nvml.call("DeviceGetHandleByUUID", uuid), mode)
            except nvml.Failure as failure:
                # A GPU that is gone comes back in the default mode.
                if mode != _DEFAULT_MODE or not (failure.gone or failure.code == nvml.NOT_FOUND):
                    problems.append(f"{uuid} ({failure})")
        nvml.stop()
        if problems:
            raise MachineError(
                f"cannot set the compute mode of {', '.join(problems)}; it needs a privileged pod"
            )
