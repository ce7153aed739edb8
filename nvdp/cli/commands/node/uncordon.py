"""`nvdp uncordon` undoes `nvdp cordon`."""

import click

from nvdp.cli import daemon_access, options
from nvdp.cli.daemon_access import DaemonAddress
from nvdp.daemon import control_socket


@options.command("Put a cordoned GPU back in service. GPU is an index, a UUID, a PCI address, or all.")
@click.argument("gpu")
@daemon_access.flags
def command(gpu: str, daemon: DaemonAddress) -> None:
    reply = daemon.ask_for(control_socket.CordonReply, control_socket.Uncordon(gpu))
    for name in reply.gpus.values():
        print(f"{name} is no longer cordoned.")
    if not reply.gpus:
        print("There was no cordon to lift.")
    if reply.warning:
        options.warn(reply.warning)
