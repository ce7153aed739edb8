"""Typed reading of a parsed document, which gathers every problem with its file, line and key."""

import re
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple, TypeVar

from nvdp.config.document import Mapping, Scalar, Sequence, Value, is_null
from nvdp.config.keys import advice_for
from nvdp.support.errors import closest, one_line, quoted

T = TypeVar("T")
_MOST_PROBLEMS = 100
_BOOLEANS = dict.fromkeys(("true", "yes", "on", "t", "y", "1"), True) | dict.fromkeys(
    ("false", "no", "off", "f", "n", "0"), False
)


class Invalid(Exception):
    """A value is wrong. The field that was being read adds where."""


@dataclass
class Report:
    errors: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)


class Field(NamedTuple):
    value: Value
    source: str
    report: Report
    path: str = ""

    @classmethod
    def of_text(cls, text: str, source: str, report: Report) -> "Field":
        """A flag's or a variable's value."""
        return cls(Scalar(0, text), source, report)

    @property
    def where(self) -> str:
        return self._at(self.value.line)

    def _at(self, line: int) -> str:
        place = f"{self.source}:{line}" if line else self.source
        return f"{place}: {self.path}" if self.path else place

    def error(self, problem: str) -> None:
        self.report.errors.append(f"{self.where}: {problem}")

    def warn(self, problem: str) -> None:
        self.report.warnings.append(f"{self.where}: {problem}")

    def read(self, parse: Callable[["Field"], T]) -> T | None:
        """The parsed value, or None where it is absent or was reported as wrong."""
        if is_null(self.value):
            return None
        try:
            return parse(self)
        except Invalid as problem:
            self.error(str(problem))
            return None

    def read_each(self, parse: Callable[["Field"], T | None]) -> tuple[T, ...]:
        items = self.items()
        for item in items:
            if is_null(item.value):
                item.warn("this entry is empty, and is ignored")
        return tuple(value for item in items if (value := item.read(parse)) is not None)

    def entries(self) -> Iterator[tuple[str, int, "Field"]]:
        """Each key with its line and value."""
        if not isinstance(self.value, Mapping):
            if not is_null(self.value):
                self.error(f"expected keys with values, but found {self._found()}")
            return
        first_lines: dict[str, int] = {}
        for line, key, value in self.value.entries:
            if key.lower() in first_lines:
                problem = f"duplicate key {quoted(key)}, first on line {first_lines[key.lower()]}; keep one"
                self.report.errors.append(f"{self._at(line)}: {problem}")
                continue
            first_lines[key.lower()] = line
            yield key, line, self._child(one_line(key[:80]), value)

    def section(self, keys: Collection[str], *, strict: bool = True) -> dict[str, "Field"]:
        """A field for each of `keys`, null where absent. Other keys are errors, or else warnings."""
        spelling = {key.lower(): key for key in keys}
        found = {key: self._child(key, Scalar(self.value.line, None)) for key in keys}
        problems = self.report.errors if strict else self.report.warnings
        for key, line, child in self.entries():
            if known := spelling.get(key.lower()):
                found[known] = self._child(known, child.value)
            elif len(problems) < _MOST_PROBLEMS:
                ignored = "" if strict else " is ignored"
                problems.append(
                    f"{self._at(line)}: unknown key {quoted(key)}{ignored}; {advice_for(key, keys)}"
                )
        return found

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
        if (value := _BOOLEANS.get(self.text().lower())) is None:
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


def require(parent: Field, section: dict[str, Field], *keys: str) -> None:
    for key in keys:
        if isinstance(parent.value, Mapping) and is_null(section[key].value):
            parent.error(f'"{key}" is missing; add it')
