"""`nvdp health clear` lets an operator put a repaired GPU back on offer without waiting for evidence."""

import click

from nvdp.cli import daemon_access, options
from nvdp.cli.daemon_access import DaemonAddress
from nvdp.daemon import control_socket


@options.command(
    "Tell the daemon to forget a GPU's faults. If a fault is still there, the GPU is withdrawn again. "
    "GPU is an index, a UUID, a PCI address, or all."
)
@click.argument("action", type=click.Choice(["clear"]), metavar="clear")
@click.argument("gpu")
@daemon_access.flags
def command(action: str, gpu: str, daemon: DaemonAddress) -> None:
    cleared = daemon.ask_for(control_socket.ClearReply, control_socket.Clear(gpu)).cleared
    for uuid, fault in cleared.items():
        print(f"{uuid}: cleared {fault}")
    if not cleared:
        print("There was no fault to clear.")
