"""`nvdp release` closes the driver for a while, since a GPU that NVML has open cannot be reset."""

from nvdp.cli import daemon_access, options
from nvdp.cli.daemon_access import DaemonAddress
from nvdp.daemon import control_socket


@options.command(
    "Close the driver for a while, so that a GPU can be reset. Pods are admitted meanwhile, "
    "but health is not watched."
)
@options.flag(
    "--seconds",
    "for how long; 0 opens it again now",
    options.integer(0, control_socket.LONGEST_RELEASE_SECONDS),
    120,
)
@daemon_access.flags
def command(seconds: int, daemon: DaemonAddress) -> None:
    daemon.ask(control_socket.Release(seconds))
    if seconds:
        ending = f"nvdp release --seconds 0{daemon.flag}"
        print(f"nvdp has closed the driver for {seconds} s. To end that sooner: {ending}")
    else:
        print("nvdp is opening the driver again.")
