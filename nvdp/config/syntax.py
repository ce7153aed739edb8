"""This module builds a tree from the YAML parser's events, and bounds a file's size, anchors included.

YAML's own typing misreads this format: to it the MIG index `1:0` is the number 60, and the pattern `4090` is
no string. Here every scalar stays text and keeps its line.
"""

import codecs
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import yaml

from nvdp.config.document import MAX_BYTES, Entry, Mapping, Scalar, Sequence, Value, is_null
from nvdp.support.errors import InputError, one_line, quoted
from nvdp.support.reasons import Reason, ReasonType

MAX_VALUES = 200_000
_MAX_DEPTH = 50
_MAX_KEYS = 5000  # in one mapping
_CHARACTERS_PER_VALUE = 16  # long text counts as several values
_NULLS = {"", "~", "null", "Null", "NULL"}
_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

SYNTAX_ERROR = ReasonType(
    "ConfigSyntax",
    "{where}: {problem}",
    "The file is not one YAML or JSON document. The message gives the line and the likely fix.",
)
TOO_LARGE = ReasonType(
    "ConfigTooLarge",
    "{where}: {problem}",
    "The config is past one of the limits on size and rule counts. Check that it is the right file, "
    "or use patterns and placeholders in place of long lists.",
)


@dataclass
class Budget:
    """How many more values may be read. The configs of one ConfigMap share one."""

    values: int = MAX_VALUES


def decode(data: bytes, file: str) -> str:
    if len(data) > MAX_BYTES:
        problem = "larger than 1 MiB, which no config needs; is it the right file?"
        raise InputError(TOO_LARGE(where=file, problem=problem))
    encoding = "utf-8-sig"
    if data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)):
        encoding = "utf-16"
    elif b"\0" in data[:2]:
        encoding = "utf-16-be" if data[0] == 0 else "utf-16-le"
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise _refusal(file, line, "not UTF-8 or UTF-16 text; save the file as UTF-8") from None


def parse(text: str, file: str, first_line: int = 1, budget: Budget | None = None) -> list[Value]:
    """The documents in `text` that are not empty."""
    text = text.replace("\N{NO-BREAK SPACE}", " ")  # copied from a web page, and never meant
    if text.lstrip().startswith("{"):
        text = text.replace("\t", " ")  # JSON may be indented with tabs; YAML may not
    try:
        documents = list(_TreeBuilder(text, file, first_line, budget or Budget()).documents())
    except yaml.MarkedYAMLError as error:
        raise InputError(_syntax_error(error, text, file, first_line)) from None
    except yaml.reader.ReaderError as error:
        line = text.count("\n", 0, error.position) + first_line
        raise _refusal(file, line, "a control character is not allowed here; remove it") from None
    return [document for document in documents if not is_null(document)]


def only_document(documents: list[Value], file: str) -> Value:
    if len(documents) > 1:
        raise _refusal(file, documents[1].line, "a second document starts here; merge the two")
    return documents[0] if documents else Scalar(1, None)


def embedded(value: Value, file: str, budget: Budget | None = None) -> Value:
    """The document that a text holds, as in a ConfigMap, with lines counted from the top of the file."""
    if not isinstance(value, Scalar):
        return value
    return only_document(parse(value.text or "", file, value.line + value.block, budget), file)


def _refusal(file: str, line: int, problem: str, reason: ReasonType = SYNTAX_ERROR) -> InputError:
    return InputError(reason(where=f"{file}:{line}", problem=problem))


def _syntax_error(error: yaml.MarkedYAMLError, text: str, file: str, first_line: int) -> Reason:
    mark = error.problem_mark or error.context_mark
    row = mark.line if mark else 0
    column = mark.column if mark else 0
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
    return SYNTAX_ERROR(
        where=f"{file}:{line}", problem=f"syntax error at line {line}, column {column + 1}: {problem}; {fix}"
    )


class _Anchored(NamedTuple):
    value: Value
    size: int


class _TreeBuilder:
    def __init__(self, text: str, file: str, first_line: int, budget: Budget) -> None:
        self._events: Iterator[yaml.Event] = yaml.parse(text, _LOADER)
        self._file = file
        self._first_line = first_line
        self._budget = budget
        self._anchors: dict[str | None, _Anchored] = {}

    def documents(self) -> Iterator[Value]:
        for event in self._events:
            if isinstance(event, yaml.NodeEvent):
                yield self._value(event, 0)

    def _value(self, event: yaml.NodeEvent, depth: int) -> Value:
        line = (event.start_mark.line if event.start_mark else 0) + self._first_line
        if depth > _MAX_DEPTH:
            raise _refusal(self._file, line, f"nested more than {_MAX_DEPTH} levels deep; check the brackets")
        budget_before = self._budget.values
        value: Value
        if isinstance(event, yaml.AliasEvent):
            if event.anchor not in self._anchors:
                pattern = quoted(f"*{event.anchor}")
                raise _refusal(self._file, line, f"{pattern} names no anchor; if it is a pattern, quote it")
            value = self._anchors[event.anchor].value
            self._budget.values -= self._anchors[event.anchor].size
        elif isinstance(event, yaml.ScalarEvent):
            null = not event.style and event.value in _NULLS
            text = None if null else event.value
            value = Scalar(line, text, block=event.style in ("|", ">"))
            self._budget.values -= 1 + len(event.value) // _CHARACTERS_PER_VALUE
        else:
            children = tuple(self._children(depth + 1))
            is_list = isinstance(event, yaml.SequenceStartEvent)
            value = Sequence(line, children) if is_list else self._mapping(line, children)
            self._budget.values -= 1
        if self._budget.values < 0:
            problem = f"more than {MAX_VALUES} values, counting aliases; use fewer"
            raise _refusal(self._file, line, problem, TOO_LARGE)
        if event.anchor:
            self._anchors[event.anchor] = _Anchored(value, budget_before - self._budget.values)
        return value

    def _children(self, depth: int) -> Iterator[Value]:
        while isinstance(event := next(self._events), yaml.NodeEvent):
            yield self._value(event, depth)

    def _mapping(self, line: int, children: tuple[Value, ...]) -> Mapping:
        if len(children) > 2 * _MAX_KEYS:
            raise _refusal(
                self._file, line, f"a mapping has more than {_MAX_KEYS} keys; use fewer", TOO_LARGE
            )
        own: list[Entry] = []
        merged: dict[str, Entry] = {}
        for key, value in zip(children[::2], children[1::2], strict=True):
            if not isinstance(key, Scalar):
                raise _refusal(self._file, key.line, "a key must be plain text; quote a value that has { }")
            if key.text != "<<":
                own.append(Entry(key.line, key.text or "", value))
                continue
            for source in value.items if isinstance(value, Sequence) else [value]:
                if not isinstance(source, Mapping):
                    raise _refusal(self._file, key.line, "<< takes a mapping or a list of mappings")
                for entry in source.entries:
                    merged.setdefault(entry.key, entry)
        for entry in own:
            merged.pop(entry.key, None)
        return Mapping(line, (*own, *merged.values()))
