"""This module drives one resource's MPS control daemon through NVIDIA's nvidia-cuda-mps-control.

That program exits 0 when a command is rejected, logs every query without end, makes `quit` wait for the
clients, and drops a command while someone else runs it.
"""

import os
import re
import shutil
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nvdp.model import MpsDaemon
from nvdp.support.errors import MachineError, one_line, quoted

PROGRAM = "nvidia-cuda-mps-control"
LOG_LIMIT_BYTES = 512 * 1024
_REPLY_SECONDS = 3
_FORCED_QUIT_SECONDS = 2
_ATTEMPTS = 5
_BUSY = "Cannot send command"
_SELINUX_LABEL = b"system_u:object_r:container_file_t:s0"


class _Limit(NamedTuple):
    name: str
    value: int
    device: str = ""  # the GPU's place in CUDA_VISIBLE_DEVICES, for a memory limit
    unit: str = ""

    def is_shown_by(self, reply: str) -> bool | None:
        """None if the reply holds no number. From 1024M on, a reply is rounded down to whole G."""
        match = re.fullmatch(r"(\d{1,12})(?:\.\d+)?([MG]?)", reply)
        if match is None:
            return None
        return int(match[1]) == (self.value // 1024 if match[2] == "G" else self.value)


def _thread_limit(order: MpsDaemon) -> _Limit:
    return _Limit("active_thread_percentage", order.thread_percentage)


def _memory_limits(order: MpsDaemon) -> list[_Limit]:
    return [
        _Limit("device_pinned_mem_limit", total_mib // order.replicas, device=str(position), unit="M")
        for position, total_mib in enumerate(order.memory_mib)
        if total_mib
    ]


def _numbers(reply: str) -> list[str]:
    return [word for word in reply.split() if word.isdecimal()]


class ControlDaemon:
    """Every method but `trim_logs` raises MachineError."""

    def __init__(self, folder: Path, gpus: tuple[str, ...]) -> None:
        self._pipe_folder = folder / "pipe"
        self._log_folder = folder / "log"
        self._env = os.environ | {
            "CUDA_MPS_PIPE_DIRECTORY": str(self._pipe_folder),
            "CUDA_MPS_LOG_DIRECTORY": str(self._log_folder),
            # Else its server would take memory on GPUs that belong to other resources.
            "CUDA_VISIBLE_DEVICES": ",".join(gpus),
        }

    def start(self) -> None:
        for folder in (self._pipe_folder, self._log_folder):
            try:
                folder.mkdir(parents=True, exist_ok=True)
            except OSError as error:
                raise MachineError(f"cannot make {folder}: {error.strerror}; mount the MPS root") from error
        if os.path.exists("/sys/fs/selinux/enforce"):
            with suppress(OSError):
                os.setxattr(self._pipe_folder, "security.selinux", _SELINUX_LABEL)
        # The daemon inherits the output and never closes it.
        # Before driver 555 it fails on the option, and then serves one user ID at a time.
        for options in (("-d", "-multiuser-server"), ("-d",)):
            if self._run(*options, output=subprocess.DEVNULL).returncode == 0:
                return
        raise MachineError(f"{PROGRAM} failed on `-d`: see {self._log_folder}")

    def is_running(self) -> bool:
        result = self._run_patiently("get_default_active_thread_percentage")
        return result.returncode == 0 or _BUSY in result.stdout

    def has_thread_limit(self, order: MpsDaemon) -> bool:
        """False also if no daemon runs, so this one query is the whole check of a healthy daemon."""
        reply = self._run_patiently("get_default_active_thread_percentage").stdout.strip()
        return bool(_thread_limit(order).is_shown_by(reply))

    def set_limits(self, order: MpsDaemon) -> None:
        """Defaults bind only the next server, so running servers are told as well."""
        servers = self._servers()
        for limit in (_thread_limit(order), *_memory_limits(order)):
            self._set_limit(limit, server=None)
            for server in servers:
                self._set_limit(limit, server)

    def has_clients(self) -> bool:
        replies = (self._send(f"get_client_list {server}") for server in self._servers())
        return any(line.strip().isdecimal() for reply in replies for line in reply.splitlines())

    def has_faulty_server(self, *, had_one: bool) -> bool:
        """Release 535 does not know the query, so its faults go unseen."""
        # An idle daemon's empty list looks like a dropped command, and is worth retries only to end a fault.
        listed = self._servers() if had_one else _numbers(self._run(command="get_server_list").stdout)
        return any(self._send(f"get_server_status {server}") == "FAULT" for server in listed)

    def quit(self, *, force: bool) -> None:
        """Returns only once the daemon is gone. Without `force`, it never cuts a client off."""
        grace = _FORCED_QUIT_SECONDS if force else 0
        self._run(command=f"quit -t {grace}" if force else "quit", seconds=grace + _REPLY_SECONDS)
        if self.is_running():
            raise MachineError(f"the daemon still runs after `quit`; see {self._log_folder}")

    def trim_logs(self) -> None:
        """Keeps one older copy of each. The daemon holds its logs open, so they are emptied in place."""
        for path in self._log_folder.glob("*.log"):
            with suppress(OSError):
                size = path.stat().st_size
                if size > LOG_LIMIT_BYTES:
                    try:
                        with path.open("rb") as log, open(f"{path}.1", "wb") as copy:
                            log.seek(size - LOG_LIMIT_BYTES)
                            shutil.copyfileobj(log, copy)
                    finally:
                        os.truncate(path, 0)

    def _set_limit(self, limit: _Limit, server: str | None) -> None:
        target = [f"{limit.name} {server}" if server else f"default_{limit.name}", limit.device]
        name = " ".join(filter(None, target))
        self._send(f"set_{name} {limit.value}{limit.unit}")
        reply = self._send(f"get_{name}")
        is_set = limit.is_shown_by(reply)
        # A server gives no number if it has ended meanwhile, and the next one takes the default.
        if is_set is False or (is_set is None and server is None):
            raise MachineError(
                f"the daemon did not take `set_{name} {limit.value}{limit.unit}`: it reads back as "
                f"{quoted(reply)}; check the driver's version, or use timeSlicing"
            )

    def _servers(self) -> list[str]:
        return _numbers(self._send("get_server_list"))

    def _send(self, command: str) -> str:
        result = self._run_patiently(command)
        reply = result.stdout.strip()
        if result.returncode:
            raise MachineError(
                f"{PROGRAM} failed on `{command}`: {one_line(reply) or f'see {self._log_folder}'}"
            )
        return reply

    def _run_patiently(self, command: str) -> subprocess.CompletedProcess[str]:
        """A command that was dropped gives either an error, or status 0 and no reply."""
        for _ in range(_ATTEMPTS):
            result = self._run(command=command)
            if _BUSY not in result.stdout and (result.stdout.strip() or not command.startswith("get_")):
                break
        return result

    def _run(
        self,
        *arguments: str,
        command: str = "",
        output: int = subprocess.PIPE,
        seconds: float = _REPLY_SECONDS,
    ) -> subprocess.CompletedProcess[str]:
        try:
            return subprocess.run(
                [PROGRAM, *arguments],
                input=f"{command}\n",
                stdout=output,
                stderr=subprocess.STDOUT,
                env=self._env,
                errors="replace",
                timeout=seconds,
            )
        except FileNotFoundError as error:
            raise MachineError(f"{PROGRAM} is not on PATH; use the nvidia runtime class") from error
        except OSError as error:
            raise MachineError(f"cannot run {PROGRAM}: {error}") from error
        except subprocess.TimeoutExpired as error:
            raise MachineError(
                f"{PROGRAM} gave no reply to `{command or '-d'}` within {seconds} s"
            ) from error
