"""`nvdp mps-daemon` is the process of the MPS pod: it runs the MPS controller until it is told to stop."""

import logging
import signal

from nvdp.cli import options
from nvdp.config import reader
from nvdp.config.fields import Field, Invalid
from nvdp.config.settings import Flags
from nvdp.mps import shared_files, shared_memory
from nvdp.mps.controller import MpsController, reap_orphans
from nvdp.reporting import logs
from nvdp.support.errors import InputError, quoted
from nvdp.support.workers import Workers

log = logging.getLogger(__name__)
_RECONCILE_SECONDS = 1.0


def _size(field: Field) -> str:
    size = shared_memory.tmpfs_size(field.text())
    if size is None:
        raise Invalid(f"expected a size such as 512Mi, 8Gi or 50%, but found {quoted(field.text())}")
    return size


@options.command(
    "Run one MPS control daemon for each resource that `nvdp serve` shares with MPS. It follows that "
    "daemon's plan through the MPS root, and reads the config only for the roots."
)
@options.flag(
    "--shm-size",
    "mount a tmpfs of this size for the clients' /dev/shm, such as 8Gi or 50% (of the node's memory)",
    _size,
    "50%",
    variables="MPS_SHM_SIZE",
)
@options.config
@options.log
def command(shm_size: str, config: options.ConfigOptions, log_format: str, log_level: str) -> None:
    logs.set_up(log_format, log_level)
    flags = _read_flags(config)
    root = shared_files.root(flags)
    if warning := shared_memory.prepare(root, shm_size):
        log.warning("%s", warning)

    workers = Workers()
    signal.signal(signal.SIGTERM, lambda *_: workers.wake("stop"))
    signal.signal(signal.SIGINT, lambda *_: workers.wake("stop"))
    signal.signal(signal.SIGHUP, lambda *_: workers.wake("SIGHUP"))
    controller = MpsController(root, flags)
    log.info("following the plugin's orders in %s", root)
    controller.reconcile()
    while "stop" not in workers.wait(_RECONCILE_SECONDS):
        controller.reconcile()
        reap_orphans()
    controller.stop()


def _read_flags(config: options.ConfigOptions) -> Flags:
    """A broken config must not keep the daemons from running, since the plugin serves its last good one."""
    try:
        return config.settings().flags
    except InputError as error:
        log.warning("taking the roots from flags and variables alone: %s", error)
        return reader.read_text("", config.overrides).flags
