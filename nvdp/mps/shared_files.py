"""This module reads and writes the two files through which the plugin and `nvdp mps-daemon` talk.

The plugin writes the orders: which control daemons should run, on which GPUs. `nvdp mps-daemon` renews its
report every second: which ones run, and which of those answer with their limits set.
"""

from dataclasses import dataclass, field
from pathlib import Path

from nvdp.config.settings import Flags
from nvdp.model import MpsDaemon
from nvdp.planning.facts import Mps
from nvdp.support import stored
from nvdp.support.files import read_text, replace_file

ORDERS = "orders.json"
REPORT = "report.json"
_VERSION = 1
_FRESH_SECONDS = 10.0


@dataclass(frozen=True)
class Orders:
    daemons: dict[str, MpsDaemon] = field(default_factory=dict)


def root(flags: Flags) -> Path:
    """In a pod the host's MPS root is mounted at /mps, as it is for the stock plugin."""
    return Path("/mps") if Path("/mps").is_dir() else Path(flags.mps_root)


def write_orders(folder: Path, daemons: dict[str, MpsDaemon]) -> None:
    if daemons or (folder / ORDERS).exists():
        replace_file(folder / ORDERS, stored.encode(Orders(daemons), _VERSION))


def read_orders(folder: Path) -> dict[str, MpsDaemon] | None:
    """None if there are none that this version can read."""
    try:
        return stored.decode(Orders, read_text(folder / ORDERS) or "", _VERSION).daemons
    except ValueError:
        return None


def write_report(folder: Path, report: Mps) -> None:
    replace_file(folder / REPORT, stored.encode(report, _VERSION))


def last_report(folder: Path) -> Mps:
    try:
        return stored.decode(Mps, read_text(folder / REPORT) or "", _VERSION)
    except ValueError:
        return Mps()


def read_report(folder: Path, now: float) -> Mps:
    """A report that is no longer renewed says nothing. Both processes share the monotonic clock."""
    report = last_report(folder)
    # It may have been written just after `now` was read.
    return report if abs(now - report.at) < _FRESH_SECONDS else Mps()
