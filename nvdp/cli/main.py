"""The entry points pick a command, and turn its failure into a message and an exit status.

A command's module is imported only when that command runs, so the daemon carries none of the others.
"""

import importlib
import os
import signal
import sys
from typing import NamedTuple, NoReturn

import click
from click.shell_completion import CompletionItem, shell_complete

from nvdp import __version__
from nvdp.support.errors import InputError, NvdpError, closest, quoted


class Command(NamedTuple):
    module: str  # under cli/commands, with the attribute `command`
    summary: str


COMMANDS = {
    "serve": Command("programs.serve", "run the device plugin (the default)"),
    "controller": Command("programs.controller", "give pods their models, and move them off faulty GPUs"),
    "plan": Command("node.plan", "show what a config would offer and why, changing nothing"),
    "demo": Command("programs.demo", "watch the daemon work on a simulated node"),
    "capture": Command("node.capture", "write this node's GPUs as a file for --node"),
    "status": Command("node.status", "show what a node, or the whole cluster, offers and what waits"),
    "explain": Command("fleet.explain", "say why a pod has no GPU, and what would change that"),
    "health": Command("node.health", "tell the running daemon to forget a GPU's fault"),
    "cordon": Command("node.cordon", "take one GPU out of service"),
    "drain": Command("node.drain", "take one GPU out of service, and evict its pods"),
    "uncordon": Command("node.uncordon", "put a cordoned GPU back in service"),
    "release": Command("node.release", "close the driver for a while, so that a GPU can be reset"),
    "handover": Command("node.handover", "stop waiting for a pod that is gone, or a process of the host"),
    "usage": Command("fleet.usage", "show the cluster's GPU use by model and namespace"),
    "top": Command("fleet.top", "show what each container really uses of its GPUs, and which are idle"),
    "quota": Command("fleet.quota", "print a namespace's GPU quota as a manifest"),
    "cleanup": Command("fleet.cleanup", "remove what nvdp has left on the Nodes where it no longer runs"),
    "mps-daemon": Command("programs.mps_daemon", "run the MPS control daemons that the plugin needs"),
    "config-manager": Command("programs.config_manager", "pick the node's config in the GPU Operator's pods"),
    "completion": Command("completion", "print the script that completes nvdp's commands in a shell"),
}
COMPLETION_VARIABLE = "_NVDP_COMPLETE"
# No daemon runs beside kubectl.
_KUBECTL_DEFAULTS: dict[str, object] = {"status": {"cluster": True}, "top": {"cluster": True}}


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in COMMANDS:
            return None
        module = importlib.import_module(f"nvdp.cli.commands.{COMMANDS[cmd_name].module}")
        command: click.Command = module.command
        return command

    # The two methods below would otherwise import every command for its summary.
    def format_commands(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        with formatter.section("Commands"):
            formatter.write_dl([(name, command.summary) for name, command in COMMANDS.items()])

    def shell_complete(self, ctx: click.Context, incomplete: str) -> list[CompletionItem]:
        names = [name for name in COMMANDS if name.startswith(incomplete)]
        return [CompletionItem(name, help=COMMANDS[name].summary) for name in names]


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "terminal_width": 100},
    options_metavar="",
    subcommand_metavar="[COMMAND] [FLAGS]",
    epilog="Run `nvdp COMMAND --help` for its flags.",
)
@click.version_option(__version__, "-v", "--version", message="nvdp %(version)s")
def nvdp() -> None:
    """Offers NVIDIA GPUs to Kubernetes under per-model resource names."""


def _with_command(arguments: list[str], default: str) -> list[str]:
    """The stock plugin has no subcommand, so a line that starts with a flag gets the default one."""
    first = arguments[0] if arguments else "-"
    if first in ("-h", "--help", "-help", "help"):
        return [arguments[1], "--help"] if arguments[1:] and arguments[1] in COMMANDS else ["--help"]
    if first in ("-v", "--version", "-version", "version"):
        return ["--version"]
    if first.startswith("-"):
        return [default, *arguments]
    if first not in COMMANDS:
        guess = closest(first, COMMANDS)
        fix = f'did you mean "{guess}"?' if guess else "see `nvdp --help`"
        raise InputError(f"unknown command {quoted(first)}; {fix}")
    return arguments


def _dispatch(arguments: list[str], default_map: dict[str, object]) -> None:
    if arguments[0] == "serve":
        signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the daemon can reload
    try:
        with nvdp.make_context("nvdp", arguments, default_map=default_map) as context:
            nvdp.invoke(context)
    except click.UsageError as error:
        problem = " ".join(error.format_message().split()).rstrip(".")
        command = error.ctx.command_path if error.ctx else "nvdp"
        raise InputError(f"{problem[:1].lower()}{problem[1:]}; see `{command} --help`") from error
    finally:
        sys.stdout.flush()


def run(arguments: list[str], default: str = "serve") -> int:
    """Runs one command line, and gives its exit status."""
    try:
        if instruction := os.environ.get(COMPLETION_VARIABLE):
            return shell_complete(nvdp, {}, "nvdp", COMPLETION_VARIABLE, instruction)
        _dispatch(_with_command(arguments, default), _KUBECTL_DEFAULTS if default == "usage" else {})
    except NvdpError as error:
        for line in str(error).splitlines():
            print(f"error: {line}", file=sys.stderr)
        return error.exit_status
    except click.exceptions.Exit as ending:  # --help or --version
        return ending.exit_code
    except SystemExit as ending:  # a command that has reported for itself
        return int(ending.code or 0)
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except BrokenPipeError:
        return 128 + signal.SIGPIPE
    return 0


def main(default: str = "serve") -> NoReturn:
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its errors reach nvdp as exceptions
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")  # nvdp forks only to exec
    try:
        status = run(sys.argv[1:], default)
    except Exception:  # a bug: show it, and still leave promptly
        sys.excepthook(*sys.exc_info())
        status = 1
    sys.stderr.flush()
    os._exit(status)  # a normal exit would wait for threads, and one may be stuck in the driver


def kubectl_main() -> NoReturn:
    main("usage")
