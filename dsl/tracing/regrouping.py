"""Records reshapes, slices and concatenations. Like `operands.py`, it knows values and not the class `Tile`."""

import math
import numbers
from collections.abc import Sequence

from turnout.dsl.ir import expressions as ir
from turnout.dsl.ir.expressions import Expr, Shape, Value
from turnout.dsl.ir.regroups import Concatenate, Partner, Reshape, Slice
from turnout.dsl.tracing.builder import builder, error
from turnout.dsl.tracing.operands import assigned, describe


def rearranged(value: Expr, axes: Sequence[int | None]) -> Value:
    """Axis `n` of the result is axis `axes[n]` of the value, or a new one of size 1 where that is None."""
    shape = tuple(1 if axis is None else value.shape[axis] for axis in axes)
    return assigned(ir.rearrange(value, tuple(axes)), shape)


def reshaped(value: Expr, sizes: Sequence[object]) -> Value:
    shape = _new_shape(value, sizes)
    long_axes = [axis for axis, size in enumerate(value.shape) if size > 1]
    if [value.shape[axis] for axis in long_axes] == [size for size in shape if size > 1]:
        return rearranged(value, [long_axes.pop(0) if size > 1 else None for size in shape])
    result = Value("", value.dtype, shape)
    builder().emit(Reshape(result, (value,)))
    return result


def _new_shape(value: Expr, sizes: Sequence[object]) -> Shape:
    """As in NumPy, one size may be -1, and takes what the others leave."""
    given = [int(size) for size in sizes if isinstance(size, numbers.Integral) and (int(size) > 0 or size == -1)]
    if len(given) < len(sizes) or given.count(-1) > 1:
        raise error(f"reshape takes static positive sizes, of which one may be -1, not {tuple(sizes)}")
    count = math.prod(value.shape)
    shape = tuple(count // -math.prod(given) if size == -1 else size for size in given)
    if math.prod(shape) != count:
        raise error(f"{describe(value)} has {count:,} elements, so it cannot take the shape {tuple(given)}")
    return shape


def sliced(value: Expr, axis: int, taken: range) -> Value:
    if taken == range(value.shape[axis]):
        return assigned(value)
    result = Value("", value.dtype, _with_size(value.shape, axis, len(taken)))
    builder().emit(Slice(result, (value,), axis, taken))
    return result


def concatenated(values: Sequence[Expr], axis: int) -> Value:
    first = values[0]
    for other in values:
        if len(other.shape) != len(first.shape) or _with_size(other.shape, axis, first.shape[axis]) != first.shape:
            raise error(f"tiles that are joined may differ only in axis {axis}: {describe(first)}, {describe(other)}")
    if len(values) == 1:
        return assigned(first)
    result = Value("", first.dtype, _with_size(first.shape, axis, sum(value.shape[axis] for value in values)))
    builder().emit(Concatenate(result, tuple(values), axis))
    return result


def partner_of(value: Expr, axis: int, mask: int) -> Value:
    result = Value("", value.dtype, value.shape)
    builder().emit(Partner(result, (value,), axis, mask))
    return result


def _with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])
