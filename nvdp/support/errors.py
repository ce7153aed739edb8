"""This module declares the failures that a command reports, and helps to word them.

Each becomes a message and an exit status, so that a user never sees a traceback.
"""

from collections.abc import Iterable
from difflib import get_close_matches

from nvdp.support.reasons import Reason


class NvdpError(Exception):
    exit_status: int


class MachineError(NvdpError):
    """The machine or the cluster failed."""

    exit_status = 1


class InputError(NvdpError):
    """The input is wrong. Carries every problem that was found, one to a line."""

    exit_status = 2

    def __init__(self, *problems: Reason | str) -> None:
        self.reasons = tuple(Reason(each) if isinstance(each, str) else each for each in problems)
        self.problems = tuple(map(str, problems))
        super().__init__("\n".join(self.problems))


def closest(word: str, known: Iterable[str]) -> str | None:
    by_folded = {name.lower(): name for name in known}
    matches = get_close_matches(word[:200].lower(), by_folded, n=1, cutoff=0.7)
    return by_folded[matches[0]] if matches else None


def quoted(text: str) -> str:
    """Foreign text, made safe and short enough for a one-line message."""
    return f'"{one_line(text if len(text) <= 80 else text[:77] + "...")}"'


def one_line(text: str) -> str:
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)
