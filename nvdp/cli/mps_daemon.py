"""`nvdp mps-daemon`"""

import logging
import signal

from nvdp.cli import arguments
from nvdp.config import reader
from nvdp.mps import files as mps_files
from nvdp.mps.controller import MpsController
from nvdp.reporting import logs
from nvdp.support.errors import InputError
from nvdp.support.threads import Workers

log = logging.getLogger(__name__)
_STEP_SECONDS = 1.0


def parser() -> arguments.Parser:
    text = (
        "Run one MPS control daemon for each resource that `nvdp serve` shares with MPS. It follows that "
        "daemon's plan through the MPS root, and reads the config only for the roots."
    )
    parser = arguments.Parser("mps-daemon", text)
    parser.config_flags()
    parser.log_flags()
    return parser


def main(argv: list[str]) -> None:
    found = parser().read(argv)
    logs.set_up(found.log_format, found.log_level)
    try:
        flags = arguments.settings_of(found, found.config_file).flags
    except InputError as error:
        flags = reader.read_text("", found.overrides).flags
        log.warning("taking the roots from flags and variables alone: %s", error)
    root, workers, stopping = mps_files.root(flags), Workers(), False

    def stop(*_: object) -> None:
        nonlocal stopping
        stopping = True
        workers.wake()

    signal.signal(signal.SIGTERM, stop)
    signal.signal(signal.SIGINT, stop)
    signal.signal(signal.SIGHUP, lambda *_: workers.wake())
    keeper = MpsController(root, flags)
    log.info("following the plugin's orders in %s", root)
    while not stopping:
        keeper.step()
        workers.wait(_STEP_SECONDS)
    keeper.stop()
