"""Prints docs/commands.md from the commands' own --help."""

import re

from nvdp.cli.arguments import Parser
from nvdp.cli.main import COMMANDS, module_of, overview

INTRODUCTION = """\
# Commands

`make reference` writes this page from `--help`. Every flag has the variable in brackets. Warnings and
errors go to standard error. The exit status is 0 if all is well, 1 if the machine or the cluster failed,
and 2 if the input is wrong. `nvidia-device-plugin` is another name for `nvdp`, and `kubectl-nvdp` is one
whose default command is `usage`.
"""


def flags_of(parser):
    return re.findall(r"(?m)^  -.*\n(?: {8}.*\n)+", parser.format_help())


def reference():
    common = Parser("", "")
    common.config_flags()
    shared = flags_of(common)[1:]
    parts = [INTRODUCTION, f"```\n{overview()}\n```\n"]
    for name in COMMANDS:
        text = module_of(name).parser().format_help()
        own = text.replace("".join(shared), "")
        more = "\nIt also takes the [flags that override the config](#flags-that-override-the-config).\n"
        parts.append(f"## nvdp {name}\n\n```\n{own}```\n{more * (own != text)}")
    return "\n".join([*parts, f"## Flags that override the config\n\n```\n{''.join(shared)}```\n"])


if __name__ == "__main__":
    print(reference(), end="")
