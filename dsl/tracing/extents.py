"""Sizes and coordinates, each of which is a Python integer if it is static and a scalar tile if it is not.

A kernel sees them as i32, which wraps. Views compute with them as i64, so that an index far past an edge cannot wrap
round to one that is inside. Lowering narrows them again where it can prove that they fit.
"""

import numbers
from collections.abc import Sequence

from turnout.dsl.dtypes import I32_RANGE, i32, i64
from turnout.dsl.ir import expressions as ir
from turnout.dsl.ir.expressions import Const, Expr, Shape
from turnout.dsl.tracing.builder import builder, error
from turnout.dsl.tracing.tiles import Index, Tile, tile_of


class CutSize(Tile):
    """The size of a slice whose ends are a static `span` apart. It is less where the slice hangs over the end."""

    def __init__(self, size: Tile, span: int) -> None:
        super().__init__(size.value)
        self.span = span


def static_shape(shape: object, what: str) -> Shape:
    """One size or a sequence of them, each of which must be a static positive integer."""
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    sizes = tuple(size.span if isinstance(size, CutSize) else size for size in sizes)  # as a load of it would have
    if not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
        raise error(f"{what} must be static positive integers, not {sizes}")
    return tuple(map(int, sizes))


def index_of(expr: Expr) -> Index:
    """An expression as a Python integer if it is static, and otherwise as a tile."""
    return expr.value if isinstance(expr, Const) else tile_of(expr)


def widened(index: Index) -> Index:
    """An index as an i64, on which arithmetic cannot wrap.

    Outside a launch it stays an i32, since the host refuses a call that overflows.
    """
    if isinstance(index, Tile) and index.dtype is i32 and builder().in_launch:
        return index.to(i64)
    return index


def narrowed(index: Index) -> Index:
    """A widened size as the i32 that a kernel sees. It saturates."""
    if isinstance(index, Tile) and index.dtype is i64:
        return tile_of(ir.cast(ir.apply("min", index.value, I32_RANGE[-1]), i32))
    return index


def count_of_tiles(extent: Index, size: int) -> Index:
    """How many tiles cover an extent, as an i32. It is summed in i64, so it cannot overflow."""
    return narrowed((widened(extent) + (size - 1)) // size)
