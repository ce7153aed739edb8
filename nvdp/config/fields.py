"""This module reads a document through fields: each is one value with its file, line and key.

Reading through fields gathers every problem of a config in one pass, so that a user can fix them all at once.
"""

import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from nvdp.config.document import Mapping, Scalar, Sequence, Value, get, is_null
from nvdp.support.errors import closest, one_line, quoted
from nvdp.support.reasons import Reason, ReasonType

INVALID_VALUE = ReasonType(
    "InvalidValue",
    "{where}: {problem}",
    "A key, flag or variable has a value that it does not take. The message says what it takes.",
)
DUPLICATE_KEY = ReasonType(
    "DuplicateKey",
    "{where}: duplicate key {key}, first on line {first_line}; keep one",
    "One mapping has a key twice, perhaps in another letter case. Merge the two.",
)
EMPTY_ENTRY = ReasonType(
    "EmptyEntry",
    "{where}: this entry is empty, and is ignored",
    "A list has a dash with nothing after it. Fill it in or remove it.",
)

T = TypeVar("T")
BOOLEANS = dict.fromkeys(("true", "yes", "on", "t", "y", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "f", "n", "0"), False
)
AllowedKeys = dict[str, tuple[str, ...]]  # each with the words that people write in its place


class Invalid(Exception):
    """A value is wrong. The field that was being read adds where."""


class UnknownKey(NamedTuple):
    where: str
    section: str  # its path, which is "" at the top level
    key: str
    allowed: AllowedKeys


@dataclass
class Findings:
    errors: list[Reason] = field(default_factory=list)
    warnings: list[Reason] = field(default_factory=list)
    unknown_keys: list[UnknownKey] = field(default_factory=list)  # advice.py judges these


class Member(NamedTuple):
    key: str
    line: int
    field: "Field"


class Field(NamedTuple):
    value: Value
    source: str
    report: Findings
    path: str = ""

    @classmethod
    def of_text(cls, text: str, source: str, report: Findings) -> "Field":
        """A flag's or a variable's value."""
        return cls(Scalar(0, text), source, report)

    @property
    def where(self) -> str:
        return self._place(self.value.line)

    def _place(self, line: int) -> str:
        place = f"{self.source}:{line}" if line else self.source
        return f"{place}: {self.path}" if self.path else place

    def error(self, reason: ReasonType, **facts: Any) -> None:
        self.report.errors.append(reason(where=self.where, **facts))

    def warn(self, reason: ReasonType, **facts: Any) -> None:
        self.report.warnings.append(reason(where=self.where, **facts))

    def read(self, parse: Callable[["Field"], T]) -> T | None:
        """The parsed value, or None where it is absent or was reported as wrong."""
        if is_null(self.value):
            return None
        try:
            return parse(self)
        except Invalid as problem:
            self.error(INVALID_VALUE, problem=str(problem))
            return None

    def members(self) -> Iterator[Member]:
        """A mapping's keys, each once."""
        if not isinstance(self.value, Mapping):
            if not is_null(self.value):
                self.error(INVALID_VALUE, problem=f"expected keys with values, but found {self._found()}")
            return
        first_lines: dict[str, int] = {}
        for line, key, value in self.value.entries:
            if key.lower() in first_lines:
                self.report.errors.append(
                    DUPLICATE_KEY(
                        where=self._place(line), key=quoted(key), first_line=first_lines[key.lower()]
                    )
                )
                continue
            first_lines[key.lower()] = line
            yield Member(key, line, self._child(one_line(key[:80]), value))

    def section(self, allowed: AllowedKeys) -> dict[str, "Field"]:
        """A field for each allowed key, null where it is absent. Other keys go to the report."""
        spelling = {key.lower(): key for key in allowed}
        fields = {key: self._child(key, Scalar(self.value.line, None)) for key in allowed}
        for member in self.members():
            if known := spelling.get(member.key.lower()):
                fields[known] = self._child(known, member.field.value)
            else:
                unknown = UnknownKey(self._place(member.line), self.path, member.key, allowed)
                self.report.unknown_keys.append(unknown)
        return fields

    def at(self, path: str) -> "Field":
        """The field at a dotted path below this one, null if there is none."""
        return self._child(path, get(self.value, path) or Scalar(self.value.line, None))

    def items(self) -> list["Field"]:
        """A list's items. A lone value counts as a list of one."""
        if not isinstance(self.value, Sequence):
            return [] if is_null(self.value) else [self]
        return [
            Field(item, self.source, self.report, f"{self.path}[{n}]")
            for n, item in enumerate(self.value.items)
        ]

    def words(self) -> list["Field"]:
        """A list's items, where one text may also hold several with commas between."""
        if not isinstance(self.value, Scalar):
            return self.items()
        parts = (self.value.text or "").split(",")
        line = self.value.line
        return [Field(Scalar(line, p), self.source, self.report, self.path) for p in parts if p.strip()]

    def text(self) -> str:
        if not isinstance(self.value, Scalar) or self.value.text is None:
            hint = "; quote a value that has { }" if isinstance(self.value, Mapping) else ""
            raise Invalid(f"expected one value, but found {self._found()}{hint}")
        return self.value.text.strip()

    def plain(self) -> str:
        """The text, with a whole number as digits alone: some JSON writers put 7.0 for 7."""
        number = re.fullmatch(r"\+?([0-9]+)(\.0*)?", self.text())
        return number[1] if number else self.text()

    def boolean(self) -> bool:
        if (value := BOOLEANS.get(self.text().lower())) is None:
            raise Invalid(f"expected true or false, but found {self._found()}")
        return value

    def integer(self, least: int, most: int) -> int:
        digits = self.plain()
        if not re.fullmatch(r"[0-9]{1,12}", digits) or not least <= int(digits) <= most:
            raise Invalid(f"expected a whole number from {least} to {most}, but found {self._found()}")
        return int(digits)

    def choice(self, *options: str) -> str:
        if (word := self.text().lower()) in options:
            return word
        guess = closest(word, options)
        fix = f'; did you mean "{guess}"?' if guess else ""
        raise Invalid(f"{self._found()} is not one of {', '.join(options)}{fix}")

    def _child(self, key: str, value: Value) -> "Field":
        return Field(value, self.source, self.report, f"{self.path}.{key}".lstrip("."))

    def _found(self) -> str:
        if isinstance(self.value, Scalar):
            return "nothing" if self.value.text is None else quoted(self.value.text)
        return "a list" if isinstance(self.value, Sequence) else "a mapping"


def read_all(fields: Iterable[Field], parse: Callable[[Field], T | None]) -> tuple[T, ...]:
    """The entries of a list that could be read."""
    values = []
    for entry in fields:
        if is_null(entry.value):
            entry.warn(EMPTY_ENTRY)
        elif (value := entry.read(parse)) is not None:
            values.append(value)
    return tuple(values)
