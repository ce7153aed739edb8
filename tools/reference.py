"""Prints docs/commands.md from the commands' own --help."""

import io
from contextlib import redirect_stdout

from nvdp.cli import main

INTRODUCTION = """\
# Commands

`make reference` writes this page from `--help`. Every flag has the variable in brackets. Warnings and
errors go to standard error. The exit status is 0 if all is well, 1 if the machine or the cluster failed,
and 2 if the input is wrong. `nvidia-device-plugin` is another name for `nvdp`, and `kubectl-nvdp` is one
whose default command is `usage`.
"""


def help_of(*command):
    with redirect_stdout(io.StringIO()) as text:
        main.run([*command, "--help"])
    return text.getvalue()


def reference():
    heading = "\nFlags that override the config:\n"
    parts = [INTRODUCTION, f"```\n{help_of()}```\n"]
    for name in main.COMMANDS:
        own, overrides, _ = help_of(name).partition(heading)
        more = "\nIt also takes the [flags that override the config](#flags-that-override-the-config).\n"
        parts.append(f"## nvdp {name}\n\n```\n{own}```\n{more if overrides else ''}")
    shared = help_of("plan").partition(heading)[2]
    return "\n".join([*parts, f"## Flags that override the config\n\n```\n{shared}```\n"])


if __name__ == "__main__":
    print(reference(), end="")
