"""This module holds a parsed file's tree, and the lookups that ask what a file is without judging it.

The tree is of text that remembers its lines, so that every message can name one.
"""

from typing import NamedTuple, TypeAlias

MAX_BYTES = 1 << 20  # also the most that a ConfigMap holds


class Scalar(NamedTuple):
    line: int
    text: str | None
    block: bool = False  # written after | or >, so the text starts on the next line


class Sequence(NamedTuple):
    line: int
    items: tuple["Value", ...]


class Entry(NamedTuple):
    line: int
    key: str
    value: "Value"


class Mapping(NamedTuple):
    line: int
    entries: tuple[Entry, ...]


Value: TypeAlias = Scalar | Sequence | Mapping


def is_null(value: Value) -> bool:
    return isinstance(value, Scalar) and value.text is None


def entries(value: Value | None) -> tuple[Entry, ...]:
    return value.entries if isinstance(value, Mapping) else ()


def items(value: Value | None) -> tuple[Value, ...]:
    return value.items if isinstance(value, Sequence) else ()


def elements(value: Value | None) -> tuple[Value, ...]:
    """A list's items. Where `--set a[0]=b` gave them, they are a mapping by index."""
    indexed = entries(value) if all(entry.key.isdigit() for entry in entries(value)) else ()
    return items(value) or tuple(entry.value for entry in indexed)


def get(value: Value | None, path: str) -> Value | None:
    """The value at a dotted path, in any letter case. None if it is absent or null."""
    for key in filter(None, path.lower().split(".")):
        value = next((entry.value for entry in entries(value) if entry.key.lower() == key), None)
    return None if value is None or is_null(value) else value


def text_at(value: Value | None, path: str = "") -> str:
    """The text at a dotted path, or "" if something else is there."""
    scalar = get(value, path)
    return scalar.text or "" if isinstance(scalar, Scalar) else ""
