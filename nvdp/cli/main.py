"""Picks the command, and turns a failure into a message and an exit status."""

import gc
import importlib
import os
import re
import signal
import sys
from types import ModuleType
from typing import NoReturn

from nvdp import __version__
from nvdp.support.errors import InputError, NvdpError, closest, quoted

COMMANDS = {
    "serve": "run the device plugin (the default)",
    "plan": "show what a config would offer and why, changing nothing",
    "demo": "watch the daemon work on a simulated node",
    "capture": "write this node's GPUs as a file for --node",
    "status": "ask the running daemon what it offers and what waits",
    "health": "tell the running daemon to forget a GPU's fault",
    "usage": "show the cluster's GPU use by model and namespace",
    "quota": "print a namespace's GPU quota as a manifest",
    "mps-daemon": "run the MPS control daemons that the plugin needs",
}


def overview() -> str:
    commands = "".join(f"  {name:<12}{text}\n" for name, text in COMMANDS.items())
    return (
        "usage: nvdp [COMMAND] [FLAGS]\n\n"
        "Offers NVIDIA GPUs to Kubernetes under per-model resource names.\n\n"
        f"commands:\n{commands}\nRun `nvdp COMMAND --help` for its flags, or `nvdp --version`."
    )


def module_of(command: str) -> ModuleType:
    return importlib.import_module(f"nvdp.cli.{command.replace('-', '_')}")


def run(arguments: list[str], default: str = "serve") -> int:
    # Go programs take -flag for --flag, and manifests written for the stock plugin may too.
    arguments = [re.sub(r"^-(?=nvidia-|[a-mo-z][a-z]+-[a-z]|version$|help$)", "--", a) for a in arguments]
    first = arguments[0] if arguments else "-"
    try:
        if first in ("-h", "--help", "help", "-v", "--version", "version"):
            print(f"nvdp {__version__}" if "v" in first else overview())
            return 0
        name = default if first.startswith("-") else arguments.pop(0)
        if name not in COMMANDS:
            guess = closest(name, COMMANDS)
            fix = f'did you mean "{guess}"?' if guess else "see `nvdp --help`"
            raise InputError(f"unknown command {quoted(name)}; {fix}")
        if name == "serve":
            signal.signal(signal.SIGHUP, signal.SIG_IGN)  # until the daemon can reload
        gc.disable()  # imports make many objects and no garbage
        command = module_of(name)
        gc.freeze()
        gc.enable()
        command.main(arguments)
        sys.stdout.flush()
    except NvdpError as error:
        sys.stdout.flush()
        for line in str(error).splitlines():
            print(f"error: {line}", file=sys.stderr)
        return error.exit_status
    except SystemExit as ending:  # --help, or a command that has reported for itself
        sys.stdout.flush()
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
