"""This module runs the installed nvidia-ctk, with the flags that its release has, to write a CDI spec.

Only the container toolkit knows which of the driver's files a container needs. nvdp turns the paths that it
sees into the host's by itself, because `nvidia-ctk cdi transform root` fails on a spec whose version is too
old for the field that it adds.
"""

import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import Any

import msgspec

from nvdp.config.settings import Flags
from nvdp.hardware import gpu_operator, host
from nvdp.support.errors import MachineError, one_line
from nvdp.support.files import under
from nvdp.support.reasons import Reason, ReasonType

FLAG_NOT_SUPPORTED = ReasonType(
    "ToolkitLacksFlag",
    "the installed nvidia-ctk has no {flag}, so the CDI spec is written without {values}",
    "cdi.featureFlags and the disabled hooks need NVIDIA Container Toolkit 1.18. The GPUs stay on offer. "
    "Upgrade the toolkit, or remove the setting.",
)
# Not the stock plugin's vendor: two specs that define one name make it unresolvable.
VENDOR = "nvdp.local"
ABSENT = (
    "nvidia-ctk was not found; install the NVIDIA Container Toolkit where nvdp can run it, or run "
    "`nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml` on the host"
)
OPERATOR_FOLDER = "/usr/local/nvidia/toolkit"
_VERSIONS_WITHOUT_HOST_PATH = ("0.1.0", "0.2.0", "0.3.0", "0.4.0")
_TIMEOUT_SECONDS = 120


class NotInstalled(MachineError):
    pass


def find(flags: Flags) -> str | None:
    folders = (os.path.dirname(flags.cdi_hook_path), "/usr/bin", OPERATOR_FOLDER)
    roots = ("/", gpu_operator.HOST_MOUNT, flags.container_driver_root)
    search = [*os.get_exec_path(), *(str(under(root, folder)) for root in roots for folder in folders)]
    program = shutil.which("nvidia-ctk", path=os.pathsep.join(search))
    # The Operator's is a script that calls nvidia-ctk.real by its path on the host.
    return program and (shutil.which(f"{program}.real") or program)


class Toolkit:
    """The installed nvidia-ctk. Making one, and `generate`, raise MachineError."""

    def __init__(self, flags: Flags) -> None:
        program = find(flags)
        if program is None:
            raise NotInstalled(ABSENT)
        self._program = program
        self._flags = flags
        self._known_flags = set(re.findall(r"--[\w-]+", self._run("--help")))
        is_mounted = os.path.isdir(flags.container_driver_root)
        self._driver_root = flags.container_driver_root if is_mounted else flags.driver_root

    def warnings(self) -> tuple[Reason, ...]:
        return tuple(
            FLAG_NOT_SUPPORTED(flag=flag, values=list(values))
            for flag, values in self._configured_options().items()
            if values and flag not in self._known_flags
        )

    def generate(self, device_class: str, device_ids: Sequence[str] = ()) -> str:
        """The spec for one class of devices, as JSON, with the host's paths."""
        with tempfile.TemporaryDirectory() as folder:
            output = Path(folder, "spec.json")
            self._run(
                f"--output={output}",
                f"--vendor={VENDOR}",
                f"--class={device_class}",
                f"--mode={'auto' if device_class == 'gpu' else device_class}",
                "--device-name-strategy=uuid",
                f"--driver-root={self._driver_root}",
                self._hook_argument(),
                *self._optional_arguments(device_ids),
            )
            try:
                written = output.read_bytes()
            except OSError as error:
                raise MachineError(f"nvidia-ctk wrote no usable spec: {error}") from error
        return spec_for_host(written, self._flags, self._driver_root)

    def _configured_options(self) -> dict[str, Sequence[str]]:
        return {
            "--feature-flag": self._flags.cdi_feature_flags,
            "--disable-hook": self._flags.cdi_disabled_hooks,
        }

    def _optional_arguments(self, device_ids: Sequence[str]) -> Iterator[str]:
        options = {"--dev-root": [str(host.dev_root(self._flags))], "--device-id": device_ids}
        for flag, values in (self._configured_options() | options).items():
            if flag in self._known_flags:
                yield from (f"{flag}={value}" for value in values)

    def _hook_argument(self) -> str:
        hook = PurePosixPath(self._flags.cdi_hook_path)
        is_default = self._flags.cdi_hook_path == Flags().cdi_hook_path
        if is_default and os.path.dirname(self._program).endswith(OPERATOR_FOLDER):
            hook = PurePosixPath(OPERATOR_FOLDER, "nvidia-cdi-hook")
        if "--nvidia-cdi-hook-path" in self._known_flags:
            return f"--nvidia-cdi-hook-path={hook}"
        # Before release 1.16, nvidia-ctk is its own hook.
        return f"--nvidia-ctk-path={hook.with_name('nvidia-ctk')}"

    def _run(self, *arguments: str) -> str:
        try:
            process = subprocess.Popen(
                [self._program, "cdi", "generate", *arguments],
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                process_group=0,
            )
        except OSError as error:
            raise MachineError(f"cannot run nvidia-ctk: {error}") from error
        with process:
            try:
                output = process.communicate(timeout=_TIMEOUT_SECONDS)[0]
            except subprocess.TimeoutExpired:
                with suppress(ProcessLookupError):
                    os.killpg(process.pid, signal.SIGKILL)  # with the child of a wrapper script
                raise MachineError(f"nvidia-ctk did not end within {_TIMEOUT_SECONDS} s") from None
        if process.returncode:
            last_line = output.strip().rpartition("\n")[2]
            raise MachineError(f"`nvidia-ctk cdi generate` failed: {one_line(last_line[-300:])}")
        return output


def spec_for_host(written: bytes, flags: Flags, seen_driver_root: str) -> str:
    """Rewrite a spec that was made where the driver lies at `seen_driver_root`. Raises MachineError."""
    try:
        spec = msgspec.json.decode(written, type=dict[str, Any])
        _use_host_paths(spec, flags, seen_driver_root)
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError) as error:
        raise MachineError(f"nvidia-ctk wrote no usable spec: {error}") from error
    return json.dumps(spec, indent=1) + "\n"


def _use_host_paths(spec: dict[str, Any], flags: Flags, seen_driver_root: str) -> None:
    for owner in (spec, *spec["devices"]):
        edits = owner.get("containerEdits") or {}
        for mount in edits.get("mounts") or ():
            path = PurePosixPath(mount["hostPath"])
            if path.is_relative_to(seen_driver_root):
                mount["hostPath"] = str(flags.driver_root / path.relative_to(seen_driver_root))
        for device_node in edits.get("deviceNodes") or ():
            device_node.pop("hostPath", None)
            host_path = str(under(flags.host_dev_root, device_node["path"]))
            if host_path != device_node["path"]:
                device_node["hostPath"] = host_path
                if spec["cdiVersion"] in _VERSIONS_WITHOUT_HOST_PATH:
                    spec["cdiVersion"] = "0.5.0"
