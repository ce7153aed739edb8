"""`nvdp handover` tells the daemon that a GPU is free, since it waits whenever it cannot be sure of that."""

from pathlib import Path

import click

from nvdp.cli import options
from nvdp.daemon import control_socket
from nvdp.support.errors import InputError


@options.command(
    "Stop waiting for a pod that is gone, or for a process of the host, and offer the GPU in its new form. "
    "Check first that nothing uses it. GPU is an index, a UUID, a PCI address, or all."
)
@click.argument("gpu")
@options.state_dir
def command(gpu: str, state_dir: Path) -> None:
    reply = control_socket.ask_for(control_socket.HandoverReply, state_dir, control_socket.Handover(gpu))
    for holder in reply.dropped:
        print(f"nvdp no longer waits for {holder}.")
    if reply.running:
        pods = ", ".join(reply.running)
        raise InputError(
            f"the kubelet still runs {pods} on that GPU, and nvdp waits for that; end the pod instead"
        )
    if not reply.dropped:
        print("That GPU waits for no pod or process; `nvdp status` shows its state.")
