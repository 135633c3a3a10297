"""The functions of the language that make and combine tiles.

Those that combine give a Python number when all their operands are Python numbers, so that what is static stays
static. Their overloads say the same to a type checker.
"""

import math
import numbers
from collections.abc import Callable, Sequence
from typing import Protocol, cast, overload

from turnout.dsl.dtypes import DType, f32, i32, i64, u32
from turnout.dsl.ir import expressions as ir
from turnout.dsl.ir.expressions import Expr, Shape, Value
from turnout.dsl.ir.statements import Assign, Declare, Print, Share
from turnout.dsl.tracing.builder import builder, error
from turnout.dsl.tracing.extents import count_of_tiles, static_shape
from turnout.dsl.tracing.operands import (
    assigned,
    broadcast_shape,
    checked_dtype,
    convert,
    fitted,
    operand,
    static_condition,
    with_rank,
)
from turnout.dsl.tracing.products import record_product
from turnout.dsl.tracing.tiles import Index, Number, Tile, Var, pointwise, propagating_nan, tile_of

MAX_PRINTED = 32  # what the driver's printf takes


def full(shape: Sequence[Index] | Index, value: Number, dtype: DType = f32) -> Tile:
    """A tile that holds `value` in every element. Its sizes must be static, and `value` may be a run-time scalar."""
    sizes = static_shape(shape, "a tile's sizes")
    return tile_of(fitted(value, checked_dtype(dtype), sizes, "the tile"), sizes)


def zeros(shape: Sequence[Index] | Index, dtype: DType = f32) -> Tile:
    """A tile of zeros. Its sizes must be static."""
    return full(shape, 0, dtype)


def indices(shape: Sequence[Index] | Index) -> tuple[Tile, ...]:
    """For each axis, a tile of i32 that holds each element's coordinate along that axis, as `numpy.indices` gives.

    rows, columns = tn.indices((2, 3))       rows: 0 0 0       columns: 0 1 2
                                                   1 1 1                0 1 2
    """
    sizes = static_shape(shape, "a tile's sizes")
    return tuple(tile_of(ir.iota(sizes, axis), sizes) for axis in range(len(sizes)))


def var(initial: Number) -> Var:
    """A variable, with the shape and the dtype of `initial`. Change it with `.set(...)`, or `+=` and its like.

    It is the one thing that carries a value from one trip of a `tn.loop` to the next, or out of a `tn.when`.
    """
    value = operand(initial)
    variable = Value("", value.dtype, value.shape, mutable=True)
    builder().emit(Declare(variable))
    builder().emit(Assign(variable, value))
    return Var(variable)


def shared(tile: Tile, name: str = "shared") -> Tile:
    """A read-only copy of a tile in shared memory, where every thread can read every element.

    Each use reads it in whatever layout that use needs. Schedules know the buffer by `name`.
    """
    value = operand(tile)
    if not value.shape or value.dtype.kind == "bool":
        way_out = "convert it with .to(tn.i32)" if value.shape else "every thread has a scalar already"
        raise error(f"tn.shared takes a tile of numbers, not {tile!r}; {way_out}")
    result = Value("", value.dtype, value.shape, shared=True)
    builder().emit(Share(result, value, name))
    return Tile(result)


def matmul(a: Tile, b: Tile, *, precision: str | None = None) -> Tile:
    """`a @ b`. With `precision="tf32"` it takes two tiles of f32, and cuts each element to 10 bits of fraction."""
    return Tile(record_product(operand(a), operand(b), precision))


def _static(*items: object) -> bool:
    return all(isinstance(item, numbers.Real) for item in items)


@overload
def where(condition: Tile, if_true: Number, if_false: Number) -> Tile: ...
@overload
def where(condition: Tile | bool, if_true: Tile, if_false: Number) -> Tile: ...
@overload
def where(condition: Tile | bool, if_true: Number, if_false: Tile) -> Tile: ...
@overload
def where(condition: Tile | bool, if_true: Index, if_false: Index) -> Index: ...
@overload
def where(condition: Tile | bool, if_true: Number, if_false: Number) -> Number: ...
def where(condition: Tile | bool, if_true: Number, if_false: Number) -> Number:
    """For each element, `if_true` where the condition holds and `if_false` elsewhere. All three broadcast together."""
    if _static(condition, if_true, if_false):
        return if_true if static_condition(condition, "tn.where") else if_false
    return pointwise("where", condition, if_true, if_false)


class _Extreme(Protocol):
    """The type of `minimum` and its like: a tile if either operand is one, and an integer if both are."""

    @overload
    def __call__(self, a: Tile, b: Number) -> Tile: ...
    @overload
    def __call__(self, a: Number, b: Tile) -> Tile: ...
    @overload
    def __call__(self, a: int, b: int) -> int: ...
    @overload
    def __call__(self, a: Index, b: Index) -> Index: ...
    @overload
    def __call__(self, a: float, b: float) -> float: ...
    @overload
    def __call__(self, a: Number, b: Number) -> Number: ...


def _extreme(function: Callable[[Number, Number], Number]) -> _Extreme:
    """Gives a function the overloads of `_Extreme`. It changes nothing at run time."""
    return cast(_Extreme, function)


@_extreme
def minimum(a: Number, b: Number) -> Number:
    """The lesser of two values, or NaN if either is."""
    if _static(a, b):
        return b if b < a or math.isnan(b) else a
    return pointwise(propagating_nan("min", a, b), a, b)


@_extreme
def maximum(a: Number, b: Number) -> Number:
    """The greater of two values, or NaN if either is."""
    if _static(a, b):
        return b if b > a or math.isnan(b) else a
    return pointwise(propagating_nan("max", a, b), a, b)


@_extreme
def fmin(a: Number, b: Number) -> Number:
    """The lesser of two values. A NaN loses to a number, as in C's `fmin`."""
    if _static(a, b):
        return b if b < a or math.isnan(a) else a
    return pointwise("min", a, b)


@_extreme
def fmax(a: Number, b: Number) -> Number:
    """The greater of two values. A NaN loses to a number, as in C's `fmax`."""
    if _static(a, b):
        return b if b > a or math.isnan(a) else a
    return pointwise("max", a, b)


@overload
def clamp(x: Tile, low: Number, high: Number) -> Tile: ...
@overload
def clamp(x: int, low: int, high: int) -> int: ...
@overload
def clamp(x: Index, low: Index, high: Index) -> Index: ...
@overload
def clamp(x: Number, low: Number, high: Number) -> Number: ...
def clamp(x: Number, low: Number, high: Number) -> Number:
    """`x`, raised to `low` and then lowered to `high`. A NaN stays NaN."""
    return minimum(maximum(x, low), high)


@overload
def cdiv(a: int, b: int) -> int: ...
@overload
def cdiv(a: Tile, b: Index) -> Tile: ...
@overload
def cdiv(a: Index, b: Tile) -> Tile: ...
@overload
def cdiv(a: Index, b: Index) -> Index: ...
def cdiv(a: Index, b: Index) -> Index:
    """`a / b` rounded up: how many tiles of size `b` cover `a` elements. It does not overflow for any `a`."""
    for item in (a, b):
        is_integer = item.dtype.kind == "int" if isinstance(item, Tile) else isinstance(item, numbers.Integral)
        if not is_integer:
            raise error(f"tn.cdiv works on integers, not on {item!r}")
    if not isinstance(b, Tile) and b <= 0:
        raise error(f"tn.cdiv needs a positive divisor, not {b}")
    if isinstance(b, Tile) or (isinstance(a, Tile) and a.dtype is not i32):
        return a // b + (a % b != 0)
    return count_of_tiles(a, b)


def print(*items: object) -> None:
    """Prints a line from the kernel. If some items are tiles, each element gets a line, led by its coordinates."""
    values = {n: operand(item) for n, item in enumerate(items) if isinstance(item, Tile)}
    shape = broadcast_shape(*values.values())
    parts: list[str | Expr] = []
    if shape:
        for axis, coordinate in enumerate(indices(shape)):
            parts += [", " if axis else "[", coordinate.value]
        parts.append("] ")
    for n, item in enumerate(items):
        if n:
            parts.append(" ")
        parts.append(_printable(values[n], shape) if n in values else str(item))
    count = sum(isinstance(part, Expr) for part in parts)
    if count > MAX_PRINTED:
        raise error(f"a line has room for {MAX_PRINTED} run-time numbers, with its coordinates, and this has {count}")
    builder().emit(Print(tuple(parts) or ("",)))


def _printable(value: Expr, shape: Shape) -> Value:
    """A value as the f32, i32 or i64 that printf takes. Unless it is a scalar, it is broadcast to `shape`."""
    number = assigned(convert(value, i64 if value.dtype is u32 else value.dtype.carrier))
    return assigned(with_rank(number, len(shape)), shape if number.shape else ())


def rounded_mul(a: Number, b: Number) -> Tile:
    """`a * b` as a float, rounded before anything is added to it. A plain product may be fused into a sum instead."""
    return pointwise("rounded_mul", a, b)
