"""This module reads this node's hardware, or the node that --node names, for several commands."""

from collections.abc import Iterable
from pathlib import Path

from nvdp.cli.options import warn
from nvdp.config.settings import Flags
from nvdp.hardware import catalog, gpu_operator
from nvdp.hardware.driver.client import read_inventory
from nvdp.hardware.runtime import HostRuntimeFiles, RuntimeFiles
from nvdp.model import Node, Notice
from nvdp.simulation.node import SimulatedNode

NODE_HELP = (
    f"a simulated node in place of this one: a file from `nvdp capture`, or {', '.join(catalog.NAMES)}"
)


def read_node(name: str | None, flags: Flags, state_dir: Path | None = None) -> tuple[Node, RuntimeFiles]:
    """With the daemon's `state_dir`, this node's GPUs have the indices that the daemon gave them."""
    if name:
        simulated = SimulatedNode(catalog.load("/dev/stdin" if name == "-" else name))
        return simulated.node, simulated
    inventory = read_inventory(gpu_operator.apply_driver_ready(flags), state_dir)
    tell(inventory.notices)
    return inventory.node, HostRuntimeFiles()


def tell(notices: Iterable[Notice]) -> None:
    for notice in notices:
        if notice.level == "warning":
            warn(notice.text.message)
