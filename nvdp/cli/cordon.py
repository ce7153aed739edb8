"""`nvdp cordon` takes one card out of service, where `kubectl cordon` would take the whole node."""

from pathlib import Path

import click

from nvdp.cli import options
from nvdp.daemon import control_socket


@options.command(
    "Take one GPU out of service under every name, also after a reboot. Running pods stay. "
    "GPU is an index, a UUID or a PCI address."
)
@click.argument("gpu")
@options.flag("--reason", "why, for whoever reads `nvdp status` (required)")
@options.state_dir
def command(gpu: str, reason: str | None, state_dir: Path) -> None:
    if not reason:
        raise click.UsageError("--reason is required, so that others know why the GPU is out")
    reply = control_socket.ask_for(control_socket.CordonReply, state_dir, control_socket.Cordon(gpu, reason))
    for uuid, name in reply.gpus.items():
        print(f"{name} is cordoned. To put it back: nvdp uncordon {uuid}")
    if reply.warning:
        options.warn(reply.warning)
