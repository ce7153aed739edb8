"""Bytes to a tree that remembers line numbers.

Scalars stay text, because YAML's own typing misreads this format: the MIG index `1:0` is the
number 60 to it, and the pattern `4090` is no string.
"""

import codecs
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

import yaml

from nvdp.support.errors import InputError, one_line, quoted

MAX_BYTES = 1 << 20
_MAX_VALUES = 200_000
_MAX_DEPTH = 50
_NULLS = {"", "~", "null", "Null", "NULL"}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)


class Scalar(NamedTuple):
    line: int
    text: str | None
    block: bool = False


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


def decode(data: bytes, file: str) -> str:
    if len(data) > MAX_BYTES:
        raise InputError(f"{file}: larger than 1 MiB, which no config needs; is it the right file?")
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InputError(f"{file}:{line}: not UTF-8 or UTF-16 text; save the file as UTF-8") from None


def parse(text: str, file: str, first_line: int = 1) -> list[Value]:
    """The documents in `text` that are not empty."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # copied from a web page, and never meant
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs; YAML may not
    try:
        documents = list(_Builder(text, file, first_line).documents())
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_error(error, text, file, first_line)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + first_line
        raise InputError(f"{file}:{line}: a control character is not allowed here; remove it") from None
    return [document for document in documents if not is_null(document)]


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str, first_line: int) -> str:
    mark = error.problem_mark or error.context_mark
    row, column = (mark.line, mark.column) if mark else (0, 0)
    lines = text.splitlines()[: row + 1]
    if "\t" in "".join(lines[row:]):
        fix = "indent with spaces, not tabs"
    elif any(line.lstrip().startswith(("```", "//")) for line in lines):
        fix = "remove Markdown fences, and start comments with #"
    elif "alias" in (error.context or ""):
        fix = 'put a pattern that starts with * in quotes: "*A100*"'
    else:
        fix = "check the indentation, quotes and brackets of this line and the one above"
    line = row + first_line
    problem = one_line(error.problem or "unreadable")
    return f"{file}:{line}: syntax error at line {line}, column {column + 1}: {problem}; {fix}"


class _Builder:
    def __init__(self, text: str, file: str, first_line: int) -> None:
        self._events: Iterator[yaml.Event] = yaml.parse(text, _LOADER)
        self._file, self._first_line = file, first_line
        self._anchors: dict[str | None, tuple[Value, int]] = {}
        self._count = 0

    def documents(self) -> Iterator[Value]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._value(event, 0)

    def _value(self, event: yaml.NodeEvent, depth: int) -> Value:
        line = (event.start_mark.line if event.start_mark else 0) + self._first_line
        if depth > _MAX_DEPTH:
            raise self._refusal(line, f"nested more than {_MAX_DEPTH} levels deep; check the brackets")
        before = self._count
        value: Value
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                pattern = quoted(f"*{event.anchor}")
                raise self._refusal(line, f"{pattern} names no anchor; if it is a pattern, quote it")
            value, size = self._anchors[event.anchor]
            self._count += size
        elif isinstance(event, yaml.ScalarEvent):
            null = not event.style and event.value in _NULLS
            value = Scalar(line, None if null else event.value, event.style in ("|", ">"))
            self._count += 1 + len(event.value) // 64
        else:
            children = tuple(self._children(depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            value = Sequence(line, children) if is_list else self._mapping(line, children)
            self._count += 1
        if self._count > _MAX_VALUES:
            raise self._refusal(line, f"more than {_MAX_VALUES} values, counting aliases; use fewer")
        if event.anchor:
            self._anchors[event.anchor] = value, self._count - before
        return value

    def _children(self, depth: int) -> Iterator[Value]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield self._value(event, depth)

    def _mapping(self, line: int, children: tuple[Value, ...]) -> Mapping:
        own: list[Entry] = []
        merged: dict[str, Entry] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, Scalar):
                raise self._refusal(key.line, "a key must be plain text; quote a value that has { }")
            if key.text != "<<":
                own.append(Entry(key.line, key.text or "", value))
                continue
            for source in value.items if isinstance(value, Sequence) else [value]:
                if not isinstance(source, Mapping):
                    raise self._refusal(key.line, "<< takes a mapping or a list of mappings")
                merged = {entry.key: entry for entry in source.entries} | merged
        for entry in own:
            merged.pop(entry.key, None)
        return Mapping(line, (*own, *merged.values()))

    def _refusal(self, line: int, problem: str) -> InputError:
        return InputError(f"{self._file}:{line}: {problem}")
