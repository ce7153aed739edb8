"""`nvdp completion` prints click's completion script, so that users need not know click's variable."""

import click
from click.shell_completion import shell_complete

from nvdp.cli import options
from nvdp.cli.main import COMPLETION_VARIABLE


@options.command(
    "Print the script that completes nvdp's commands and flags. To load it, run "
    "`source <(nvdp completion bash)`, the same with zsh, or `nvdp completion fish | source`."
)
@click.argument("shell", type=click.Choice(["bash", "zsh", "fish"]))
def command(shell: str) -> None:
    commands = click.get_current_context().find_root().command
    shell_complete(commands, {}, "nvdp", COMPLETION_VARIABLE, f"{shell}_source")
