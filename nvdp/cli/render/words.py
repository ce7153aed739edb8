"""This module words the counts and lists in the commands' output, so that they stay short on any fleet."""

from collections.abc import Sequence

_MOST_NAMES = 3


def some_of(names: Sequence[str]) -> str:
    more = len(names) - _MOST_NAMES
    return ", ".join(names[:_MOST_NAMES]) + (f" and {more:,} more" if more > 0 else "")


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
