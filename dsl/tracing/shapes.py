"""The functions that join tiles."""

from collections.abc import Sequence
from typing import Any, overload

from turnout.dsl import core
from turnout.dsl.core import Layout
from turnout.dsl.ir.expressions import Expr
from turnout.dsl.tracing.builder import error
from turnout.dsl.tracing.promotion import in_common_dtype
from turnout.dsl.tracing.regrouping import concatenated, rearranged
from turnout.dsl.tracing.tiles import Tile, axis_of


@overload
def concatenate(tiles: Sequence[Tile], /, axis: int = 0) -> Tile: ...
@overload
def concatenate(*layouts: Layout) -> Layout: ...
def concatenate(*items: Any, axis: int = 0) -> Tile | Layout:
    """Joins a list of tiles along an axis that they have, as NumPy does.

    Given layouts, it makes the layout whose modes they are.
    """
    if items and isinstance(items[0], Tile):
        raise error("tn.concatenate takes its tiles in a list, as in tn.concatenate([a, b], axis=1)")
    if not (items and isinstance(items[0], list | tuple)):
        return core.concatenate(*items)
    values = _values("concatenate", items[0])
    return Tile(concatenated(values, axis_of(items[0][0], items[1] if len(items) > 1 else axis)))


def stack(tiles: Sequence[Tile], axis: int = 0) -> Tile:
    """Joins tiles of one shape along a new axis. `tn.stack([a, b], -1).reshape(rows, -1)` interleaves their columns."""
    values = _values("stack", tiles)
    if len({value.shape for value in values}) > 1:
        raise error(f"tn.stack needs tiles of one shape, not {' and '.join(str(value.shape) for value in values)}")
    axes: list[int | None] = list(range(len(values[0].shape)))
    if type(axis) is not int or not -len(axes) - 1 <= axis <= len(axes):
        raise error(f"tn.stack gives {len(axes) + 1} axes here, so the new one cannot be {axis!r}")
    axis %= len(axes) + 1
    axes.insert(axis, None)
    return Tile(concatenated([rearranged(value, axes) for value in values], axis))


def _values(function: str, tiles: Sequence[Tile]) -> list[Expr]:
    if not (isinstance(tiles, list | tuple) and tiles and all(isinstance(tile, Tile) for tile in tiles)):
        raise error(f"tn.{function} takes a list of tiles, not {tiles!r}")
    return in_common_dtype([tile.read() for tile in tiles])
