"""This module lays out every command's tables, so that they all look like kubectl's."""

from collections.abc import Iterable, Sequence

from nvdp.support.errors import one_line


def table(header: str, rows: Iterable[Sequence[object]]) -> str:
    """`header` has one word for each column. Text from outside is escaped, so a row stays one line."""
    cells = [
        header.split(),
        *(["-" if cell in (None, "") else one_line(str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
