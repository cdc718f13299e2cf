"""Draws a layout as a table: the first mode down, and the others across."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, Any

from fusewright.errors import KernelError

_MOST_CELLS = 1 << 14
_CELL_HEIGHT, _DIGIT_WIDTH, _COLOURS = 24, 8, 8


class Drawable:
    """A function of a coordinate, which has modes."""

    if TYPE_CHECKING:

        @property
        def modes(self) -> tuple[Any, ...]: ...

        def __call__(self, *coordinate: Any) -> Any: ...

    def table(self) -> str:
        """Its offsets as text, with the coordinates in the margins."""
        cells = self._cells()
        if cells is None:
            raise KernelError(f"{self} is too large to draw: take a tile of it")
        columns = range(len(cells[0]) if cells else 0)
        width = _digits(cells)
        margin = len(str(len(cells) - 1))

        def line(label: object, rule: str, numbers: range | list[int]) -> str:
            return f"{label:>{margin}} {rule}" + "".join(f" {n:>{width}}" for n in numbers)

        rule = " " * margin + " +" + "-" * (width + 1) * len(columns)
        rows = (line(number, "|", row) for number, row in enumerate(cells))
        return "\n".join([str(self), line("", " ", columns), rule, *rows])

    def _repr_svg_(self) -> str | None:
        """A notebook falls back on text if this gives None."""
        cells = self._cells()
        if not cells:
            return None
        width, height = (_digits(cells) + 2) * _DIGIT_WIDTH, _CELL_HEIGHT

        def text(row: int, column: int, number: int, colour: str) -> str:
            x, y = (column + 1.5) * width, (row + 1.5) * height + 4
            return f'<text x="{x:g}" y="{y:g}" fill="{colour}">{number}</text>'

        parts = [text(-1, column, column, "gray") for column in range(len(cells[0]))]
        for row, offsets in enumerate(cells):
            parts.append(text(row, -1, row, "gray"))
            for column, offset in enumerate(offsets):
                parts += (
                    f'<rect x="{(column + 1) * width}" y="{(row + 1) * height}" width="{width}" '
                    f'height="{height}" fill="hsl({offset % _COLOURS * 360 // _COLOURS},70%,85%)" '
                    'stroke="white"/>',
                    text(row, column, offset, "black"),
                )
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{(len(cells[0]) + 1) * width}" '
            f'height="{(len(cells) + 1) * height}" font-family="monospace" font-size="12" '
            f'text-anchor="middle"><title>{self}</title>{"".join(parts)}</svg>'
        )

    def _cells(self) -> list[list[int]] | None:
        sizes = [mode.size for mode in self.modes]
        total, rows = math.prod(sizes), sizes[0] if len(sizes) > 1 else 1
        if total > _MOST_CELLS:
            return None
        return [[self(n) for n in range(row, total, rows)] for row in range(rows)]


def _digits(cells: list[list[int]]) -> int:
    numbers = [n for row in cells for n in (*row, len(row) - 1)]
    return max((len(str(n)) for n in numbers), default=1)
