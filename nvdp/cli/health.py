"""`nvdp health clear` lets an operator put a repaired GPU back on offer without waiting for evidence."""

from pathlib import Path

import click

from nvdp.cli import options
from nvdp.daemon import control_socket


@options.command(
    "Tell the daemon to forget a GPU's faults. If a fault is still there, the GPU is withdrawn again. "
    "GPU is an index, a UUID, a PCI address, or all."
)
@click.argument("action", type=click.Choice(["clear"]), metavar="clear")
@click.argument("gpu")
@options.state_dir
def command(action: str, gpu: str, state_dir: Path) -> None:
    cleared = control_socket.ask_for(control_socket.ClearReply, state_dir, control_socket.Clear(gpu)).cleared
    for uuid, fault in cleared.items():
        print(f"{uuid}: cleared {fault}")
    if not cleared:
        print("There was no fault to clear.")
