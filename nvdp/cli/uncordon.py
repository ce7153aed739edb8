"""`nvdp uncordon` undoes `nvdp cordon`."""

from pathlib import Path

import click

from nvdp.cli import options
from nvdp.daemon import control_socket


@options.command("Put a cordoned GPU back in service. GPU is an index, a UUID, a PCI address, or all.")
@click.argument("gpu")
@options.state_dir
def command(gpu: str, state_dir: Path) -> None:
    reply = control_socket.ask_for(control_socket.CordonReply, state_dir, control_socket.Uncordon(gpu))
    for name in reply.gpus.values():
        print(f"{name} is no longer cordoned.")
    if not reply.gpus:
        print("There was no cordon to lift.")
    if reply.warning:
        options.warn(reply.warning)
