"""`nvdp cordon` takes one card out of service, where `kubectl cordon` would take the whole node."""

import click

from nvdp.cli import daemon_access, options
from nvdp.cli.daemon_access import DaemonAddress
from nvdp.daemon import control_socket


@options.command(
    "Take one GPU out of service under every name, also after a reboot. Running pods stay. "
    "GPU is an index, a UUID or a PCI address."
)
@click.argument("gpu")
@options.flag("--reason", "why, for whoever reads `nvdp status` (required)")
@daemon_access.flags
def command(gpu: str, reason: str | None, daemon: DaemonAddress) -> None:
    if not reason:
        raise click.UsageError("--reason is required, so that others know why the GPU is out")
    print_cordon(daemon.ask_for(control_socket.CordonReply, control_socket.Cordon(gpu, reason)), daemon)


def print_cordon(reply: control_socket.CordonReply, daemon: DaemonAddress) -> None:
    for uuid, name in reply.gpus.items():
        print(f"{name} is cordoned. To put it back: nvdp uncordon {uuid}{daemon.flag}", flush=True)
    if reply.warning:
        options.warn(reply.warning)
