"""`nvdp capture` writes a node's GPUs to a file, so that a config can be tried on them from anywhere."""

from pathlib import Path

from nvdp.cli import nodes, options
from nvdp.hardware import catalog


@options.command("Print this node's GPUs as JSON, for --node and for bug reports. It includes their UUIDs.")
@options.flag("--node", nodes.NODE_HELP)
@options.state_dir
@options.config
def command(node: str | None, state_dir: Path, config: options.ConfigOptions) -> None:
    captured, _ = nodes.read_node(node, config.settings().flags, state_dir)
    print(catalog.capture(captured), end="")
