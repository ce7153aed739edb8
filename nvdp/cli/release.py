"""`nvdp release` closes the driver for a while, since a GPU that NVML has open cannot be reset."""

from pathlib import Path

from nvdp.cli import options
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
@options.state_dir
def command(seconds: int, state_dir: Path) -> None:
    control_socket.ask(state_dir, control_socket.Release(seconds))
    if seconds:
        print(f"nvdp has closed the driver for {seconds} s. To end that sooner: nvdp release --seconds 0")
    else:
        print("nvdp is opening the driver again.")
