"""Having the container toolkit's nvidia-ctk write a CDI spec. Only it knows the driver's files."""

import json
import os
import posixpath
import shutil
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from nvdp.config.settings import Flags
from nvdp.hardware import host
from nvdp.support.errors import MachineError, one_line
from nvdp.support.files import under

# Not the stock plugin's vendor: two specs that define one name make it unresolvable.
VENDOR = "nvdp.local"
ABSENT = (
    "nvidia-ctk was not found; install the NVIDIA Container Toolkit where nvdp can run it, or run "
    "`nvidia-ctk cdi generate --output=/var/run/cdi/nvidia.yaml` on the host"
)
_SECONDS = 120


def find(flags: Flags) -> str | None:
    folders = (posixpath.dirname(flags.cdi_hook_path), "/usr/bin", "/usr/local/nvidia/toolkit")
    roots = ("/", flags.container_driver_root)
    path = [*os.get_exec_path(), *(str(under(root, folder)) for root in roots for folder in folders)]
    return shutil.which("nvidia-ctk", path=os.pathsep.join(path))


def generate(program: str, flags: Flags, kind: str, device_ids: Sequence[str] = ()) -> str:
    """The spec for the class `kind`, as JSON, with the host's paths. Raises MachineError."""
    mounted = os.path.isdir(flags.container_driver_root)
    driver_root = flags.container_driver_root if mounted else flags.driver_root
    dev_root = str(host.dev_root(flags))
    with tempfile.TemporaryDirectory() as folder:
        spec = Path(folder, "spec.json")
        _run(
            *(program, "cdi", "generate", f"--output={spec}", f"--vendor={VENDOR}", f"--class={kind}"),
            f"--mode={'auto' if kind == 'gpu' else kind}",
            "--device-name-strategy=uuid",
            f"--driver-root={driver_root}",
            f"--dev-root={dev_root}",
            f"--nvidia-cdi-hook-path={flags.cdi_hook_path}",
            *(f"--feature-flag={flag}" for flag in flags.cdi_feature_flags),
            *(f"--disable-hook={hook}" for hook in flags.cdi_disabled_hooks),
            *(f"--device-id={device_id}" for device_id in device_ids),
        )
        # nvdp may see the driver at other paths than the runtime does.
        devices = posixpath.join(dev_root, "dev"), posixpath.join(flags.host_dev_root, "dev")
        for seen, real in (devices, (driver_root, flags.driver_root)):
            if seen != real:
                transform = (program, "cdi", "transform", "root", "--relative-to=host")
                _run(*transform, f"--from={seen}", f"--to={real}", f"--input={spec}", f"--output={spec}")
        try:
            return json.dumps(json.loads(spec.read_bytes()), indent=1) + "\n"
        except (OSError, ValueError) as error:
            raise MachineError(f"nvidia-ctk wrote no usable spec: {error}") from None


def _run(*command: str) -> None:
    try:
        done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, timeout=_SECONDS)
    except (OSError, subprocess.TimeoutExpired) as error:
        raise MachineError(f"cannot run nvidia-ctk: {error}") from None
    if done.returncode:
        last_line = done.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MachineError(f"`nvidia-ctk {' '.join(command[1:3])}` failed: {one_line(last_line[-300:])}")
