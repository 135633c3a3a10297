"""Records `tile[...]`. Static slices regroup a tile where it lies, and run-time indices read it from shared memory."""

import numbers

from turnout.dsl.dtypes import i32
from turnout.dsl.ir import expressions as ir
from turnout.dsl.ir.expressions import Expr, Value
from turnout.dsl.ir.regroups import Lookup
from turnout.dsl.ir.statements import Share
from turnout.dsl.tracing.builder import Traced, builder, error
from turnout.dsl.tracing.operands import as_index, assigned, broadcast_shape, convert, describe, with_rank
from turnout.dsl.tracing.regrouping import rearranged, sliced

Item = None | int | range | Expr
"""A new axis, a static index, a static slice, or run-time indices."""


def subscripted(tile: Value, key: object) -> Value:
    items = _items(tile, key)
    if any(isinstance(item, Expr) or (tile.shared and isinstance(item, int)) for item in items):
        return _looked_up(tile, items)
    axes: list[int | None] = []
    axis = 0
    for item in items:
        if item is not None:
            assert isinstance(item, int | range)
            tile = sliced(tile, axis, item if isinstance(item, range) else range(item, item + 1))
        if not isinstance(item, int):
            axes.append(None if item is None else axis)
        axis += item is not None
    return rearranged(tile, axes)


def _items(tile: Value, key: object) -> list[Item]:
    """One item for each axis of the tile, with the new axes among them."""
    given = list(key) if isinstance(key, tuple) else [key]
    if not any(item is ... for item in given):
        given.append(...)
    count = sum(item is not None for item in given) - 1
    if count > len(tile.shape):
        raise error(f"{describe(tile)} has {len(tile.shape)} axes, but got {count} indices")
    at = next(n for n, item in enumerate(given) if item is ...)
    given[at : at + 1] = [slice(None)] * (len(tile.shape) - count)
    sizes = iter(tile.shape)
    return [None if item is None else _item(tile, item, next(sizes)) for item in given]


def _item(tile: Value, item: object, size: int) -> Item:
    if isinstance(item, Traced):
        return as_index(item.read())
    if isinstance(item, numbers.Integral) and not isinstance(item, bool):
        if int(item) not in range(-size, size):
            raise error(f"index {item} is outside an axis of size {size} of {describe(tile)}")
        return int(item) % size
    if not isinstance(item, slice):
        raise error(f"a tile takes integers, slices, None and tiles of integers as indices, not {item!r}")
    if not all(isinstance(part, numbers.Integral | None) for part in (item.start, item.stop, item.step)):
        raise error(f"a slice of {describe(tile)} must be static; index it by `start + tn.indices(n)[0]` instead")
    if item.step == 0 or not range(size)[item]:
        raise error(f"this slice takes nothing from an axis of size {size} of {describe(tile)}")
    return range(size)[item]


def _looked_up(tile: Value, items: list[Item]) -> Value:
    """As with views, the tiles of indices broadcast together, and their axes replace the first one's."""
    index_tiles = [item for item in items if isinstance(item, Expr) and item.shape]
    index_shape = broadcast_shape(*index_tiles)
    shape: list[int] = []
    firsts = []  # for each item, the first of the result's axes that it runs along
    gathered_at = None
    for item in items:
        if isinstance(item, Expr) and item.shape:
            if gathered_at is None:
                gathered_at = len(shape)
                shape += index_shape
            firsts.append(gathered_at)
        else:
            firsts.append(len(shape))
            if isinstance(item, range | None):
                shape.append(1 if item is None else len(item))

    def index(item: int | range | Expr, first: int, size: int) -> Expr | int:
        if isinstance(item, int):
            return ir.as_expr(item)
        if isinstance(item, range):
            return first if item == range(size) else assigned(ir.iota(tuple(shape), first) * item.step + item.start)
        if item.dtype is not i32:  # Any index past the edge will do for one that an i32 cannot hold.
            item = assigned(ir.cast(ir.apply("unsigned_min", item, size), i32))
        if not item.shape:
            return item
        axes = [n - first if 0 <= n - first < len(index_shape) else None for n in range(len(shape))]
        return rearranged(with_rank(item, len(index_shape)), axes)

    taken = [(item, first) for item, first in zip(items, firsts) if item is not None]
    indices = tuple(index(item, first, size) for (item, first), size in zip(taken, tile.shape))
    result = Value("", tile.dtype.stored_as, tuple(shape))
    builder().emit(Lookup(result, _in_shared_memory(tile), indices))
    return assigned(convert(result, tile.dtype))


def _in_shared_memory(tile: Value) -> Value:
    if tile.shared:
        return tile
    copy = Value("", tile.dtype.stored_as, tile.shape, shared=True)
    builder().emit(Share(copy, assigned(convert(tile, copy.dtype)), "table"))
    return copy
