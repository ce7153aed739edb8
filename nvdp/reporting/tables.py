"""Tables in kubectl's style."""

from collections.abc import Iterable, Sequence

from nvdp.support.errors import one_line


def table(header: str, rows: Iterable[Sequence[object]]) -> str:
    cells = [
        header.split(),
        *(["-" if cell in (None, "") else one_line(str(cell)) for cell in row] for row in rows),
    ]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("   ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
