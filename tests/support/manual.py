"""The manual's commands are run as a reader pastes them, so that its examples cannot go stale.

Each `sh` block is run. A `text` block after it has lines that the commands print, among others.
"""

import re
import subprocess
from contextlib import contextmanager
from typing import NamedTuple

from tests import PROJECT

_DONE = "the block is done"
_PARTS = re.compile(
    r"^#+ (?P<heading>[^\n]*)"
    r"|^```yaml\n(?P<config>.*?)^```"
    r"|^```sh\n(?P<commands>.*?)^```\s*(?:```text\n(?P<output>.*?)^```)?",
    re.MULTILINE | re.DOTALL,
)


class Block(NamedTuple):
    heading: str
    commands: str
    output: str
    config: str  # the last `yaml` block above it, which the reader has saved as config.yaml


def blocks(page):
    heading = ""
    config = ""
    for part in _PARTS.finditer((PROJECT / page).read_text()):
        heading = part["heading"] or heading
        config = part["config"] or config
        if part["commands"]:
            yield Block(heading, part["commands"], part["output"] or "", config)


class Terminal:
    """One shell for all blocks of a page, which ends at the first command that fails."""

    def __init__(self, shell, folder, page):
        self._shell = shell
        self._folder = folder
        self._blocks = list(blocks(page))
        self.unused = set(self._blocks)
        self.paste("set -eo pipefail")

    def paste(self, commands):
        print(f"{{ {commands}\n}} </dev/null 2>&1\necho; echo {_DONE}", file=self._shell.stdin, flush=True)
        print(commands)
        lines = []
        for line in self._shell.stdout:
            if line.strip() == _DONE:
                return "".join(lines)
            print(line, end="")
            lines.append(line)
        raise AssertionError("a command failed")

    def follow(self, heading=None, block_count=None):
        """The blocks under one heading, or all of them."""
        section = [block for block in self._blocks if heading in (None, block.heading)]
        assert section
        for block in section[:block_count]:
            if block.config:
                (self._folder / "config.yaml").write_text(block.config)
            printed = " ".join(self.paste(block.commands).split())
            for line in block.output.splitlines():
                assert " ".join(line.split()) in printed, f"{block.heading}: nothing printed {line!r}"
            self.unused.discard(block)


@contextmanager
def terminal_for(page, folder):
    """In a folder that looks like a checkout."""
    folder.mkdir(exist_ok=True)
    (folder / "deployments").symlink_to(PROJECT / "deployments")
    with subprocess.Popen(
        ["timeout", "800", "bash"], cwd=folder, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as shell:
        yield Terminal(shell, folder, page)
