"""Rows of text in aligned columns."""

import unicodedata
from collections.abc import Iterable, Sequence
from itertools import zip_longest


def format_table(rows: Iterable[Sequence[object]], align: str = "<>", indent: str = "") -> str:
    """Format rows in columns. `align` has a `<` or `>` per column; its last character applies to further columns."""
    cells = [[str(cell) for cell in row] for row in rows]
    widths = [max(map(_compute_display_width, column)) for column in zip_longest(*cells, fillvalue="")]
    alignments = align.ljust(len(widths), align[-1])
    return "\n".join((indent + "  ".join(map(_pad_cell, row, alignments, widths))).rstrip() for row in cells)


def _pad_cell(text: str, alignment: str, width: int) -> str:
    padding = " " * (width - _compute_display_width(text))
    return text + padding if alignment == "<" else padding + text


def _compute_display_width(text: str) -> int:
    """Count terminal columns: two for a wide East Asian character and none for a combining mark."""
    characters = [character for character in text if not unicodedata.combining(character)]
    return sum(2 if unicodedata.east_asian_width(character) in "WF" else 1 for character in characters)
