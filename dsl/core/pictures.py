"""Tables and pictures of layouts. Layouts draw themselves with these in a notebook, so this module lies below them."""

import html
from typing import NamedTuple, Protocol

import numpy as np

from turnout.dsl.core.integers import Integer, known
from turnout.dsl.core.tuples import IntTuple, product, wrap
from turnout.dsl.errors import LayoutError

MAX_CELLS = 1 << 15
MAX_NOTEBOOK_CELLS = 1 << 10
"""A notebook shows a larger layout as text."""

_CELL_HEIGHT = 24
_CHARACTER_WIDTH = 8


class Drawable(Protocol):
    """What a picture reads of a layout, plain or swizzled."""

    @property
    def shape(self) -> IntTuple: ...
    @property
    def size(self) -> Integer: ...
    @property
    def cosize(self) -> Integer: ...
    @property
    def rank(self) -> int: ...
    def __call__(self, *coordinate: IntTuple) -> Integer: ...


class Cell(NamedTuple):
    text: str
    group: int | None
    """Cells of one group share a colour; None leaves the cell white."""


Grid = list[list[Cell]]


def _check_count(count: int, what: str) -> None:
    if not 0 < count <= MAX_CELLS:
        raise LayoutError(f"a table or a picture holds from 1 to {MAX_CELLS} cells, but {what} has {count}")


def _offsets(layout: Drawable) -> list[list[int]]:
    """The first mode runs down, and the others across. A layout of one mode is one row."""
    size = known(layout.size)
    if size is None or known(layout.cosize) is None:
        raise LayoutError(f"cannot show {layout}: its sizes and strides are not all known")
    _check_count(size, str(layout))
    rows = known(product(wrap(layout.shape)[0])) if layout.rank > 1 else 1
    offsets: list[list[int]] = layout(np.arange(size)).reshape(-1, rows).T.tolist()
    return offsets


def offset_grid(layout: Drawable) -> Grid:
    """The offset of each coordinate. A run of offsets that a swizzle moves together has one colour."""
    run = 1 << layout.swizzle.base if hasattr(layout, "swizzle") else 1
    return [[Cell(str(offset), offset // run) for offset in row] for row in _offsets(layout)]


def thread_value_grid(layout: Drawable, rows: int, columns: int) -> Grid:
    """Who holds each element of a tile, when `layout` maps (thread, value) to a column-major index into it.

    An element with several holders shows the first, and a `+`.
    """
    if layout.rank != 2:
        raise LayoutError(f"a thread-value layout has two modes, but {layout} has {layout.rank}")
    _check_count(rows * columns, f"a tile of {rows}x{columns}")
    cells = [Cell(".", None)] * (rows * columns)
    for thread, indices in enumerate(_offsets(layout)):
        for value, index in enumerate(indices):
            if not 0 <= index < len(cells):
                raise LayoutError(
                    f"{layout} puts value {value} of thread {thread} at {index}, outside a tile of {rows}x{columns}"
                )
            text, holder = cells[index]
            if holder is None:
                cells[index] = Cell(f"T{thread}V{value}", thread)
            else:
                cells[index] = Cell(f"{text.rstrip('+')}+", holder)
    return [cells[row::rows] for row in range(rows)]


def _text_width(grid: Grid) -> int:
    return max(len(str(len(grid[0]) - 1)), *(len(cell.text) for row in grid for cell in row))


def table(grid: Grid) -> str:
    """The cells as text, with numbered rows and columns."""
    width, margin = _text_width(grid), len(str(len(grid) - 1))
    columns = range(len(grid[0]))
    lines = [
        f"{'':{margin}} |" + "".join(f" {column:>{width}}" for column in columns),
        f"{'':-<{margin}}-+" + "-" * (width + 1) * len(columns),
    ]
    for number, row in enumerate(grid):
        lines.append(f"{number:>{margin}} |" + "".join(f" {cell.text:>{width}}" for cell in row))
    return "\n".join(lines)


_PALETTE = ("#a9cdf0", "#f7c59a", "#b2dfa8", "#f2a9ad", "#cdb8ec", "#f3e698", "#a3e0dc", "#d9d2c7")


def svg(grid: Grid, title: str) -> str:
    """The cells as an SVG document, with numbered rows and columns."""
    step = max(_CELL_HEIGHT, _CHARACTER_WIDTH * (_text_width(grid) + 1))
    margin = _CHARACTER_WIDTH * (len(str(len(grid) - 1)) + 2)
    width, height = margin + step * len(grid[0]) + 1, _CELL_HEIGHT * (len(grid) + 1) + 1

    def label(x: int, y: int, text: object, colour: str) -> str:
        return f'<text x="{x}" y="{y + _CELL_HEIGHT * 2 // 3}" text-anchor="middle" fill="{colour}">{text}</text>'

    parts = [
        f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}"'
        ' font-family="monospace" font-size="12">',
        f"<title>{html.escape(title)}</title>",
        f'<rect width="{width}" height="{height}" fill="white"/>',
        *(label(margin + step * column + step // 2, 0, column, "gray") for column in range(len(grid[0]))),
    ]
    for number, row in enumerate(grid):
        y = _CELL_HEIGHT * (number + 1)
        parts.append(label(margin // 2, y, number, "gray"))
        for column, cell in enumerate(row):
            x = margin + step * column
            fill = "white" if cell.group is None else _PALETTE[cell.group % len(_PALETTE)]
            parts.append(f'<rect x="{x}" y="{y}" width="{step}" height="{_CELL_HEIGHT}" fill="{fill}" stroke="gray"/>')
            parts.append(label(x + step // 2, y, cell.text, "black"))
    return "\n".join([*parts, "</svg>\n"])


def for_notebook(layout: Drawable) -> str | None:
    """A picture of the offsets, or None if there is none that a page can hold."""
    if (known(layout.size) or 0) > MAX_NOTEBOOK_CELLS:
        return None
    try:
        return svg(offset_grid(layout), str(layout))
    except LayoutError:
        return None
