"""`nvdp handover` tells the daemon that a GPU is free, since it waits whenever it cannot be sure of that."""

import click

from nvdp.cli import daemon_access, options
from nvdp.cli.daemon_access import DaemonAddress
from nvdp.daemon import control_socket
from nvdp.support.errors import InputError


@options.command(
    "Stop waiting for a pod that is gone, or for a process of the host, and offer the GPU in its new form. "
    "Check first that nothing uses it. GPU is an index, a UUID, a PCI address, or all."
)
@click.argument("gpu")
@daemon_access.flags
def command(gpu: str, daemon: DaemonAddress) -> None:
    reply = daemon.ask_for(control_socket.HandoverReply, control_socket.Handover(gpu))
    for holder in reply.dropped:
        print(f"nvdp no longer waits for {holder}.")
    if reply.running:
        pods = ", ".join(reply.running)
        raise InputError(
            f"the kubelet still runs {pods} on that GPU, and nvdp waits for that; end the pod instead"
        )
    if not reply.dropped:
        print("That GPU waits for no pod or process; `nvdp status` shows its state.")
