"""Lays out the tables that `compare` and `status` print."""

from collections.abc import Sequence


def as_table(titles: Sequence[object], rows: Sequence[Sequence[object]]) -> str:
    """Aligned columns, or nothing if there is no row."""
    lines = [[str(cell).replace("\n", "\\n") for cell in row] for row in (titles, *rows)]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join("  ".join(map(str.ljust, line, widths)).rstrip() for line in lines) if rows else ""
