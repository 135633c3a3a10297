"""The functions of the language that make and combine tiles. On Python numbers they give Python numbers."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

from turnout.dsl.dtypes import DType, f32, i32, i64
from turnout.dsl.ir import expressions as ir
from turnout.dsl.ir.expressions import Expr, Shape, Value
from turnout.dsl.ir.statements import Assign, Declare, Print, Share
from turnout.dsl.tracing.builder import builder, error
from turnout.dsl.tracing.tiles import (
    Index,
    Tile,
    Var,
    checked_dtype,
    common_shape,
    convert,
    exact,
    fitted,
    keeping_nan,
    narrowed,
    operand,
    pointwise,
    ranked,
    tile_of,
    truth,
)

Number = Tile | float
MAX_PRINTED = 32  # what the driver's printf takes


def static_shape(shape: object, what: str) -> Shape:
    sizes = tuple(shape) if isinstance(shape, Sequence) else (shape,)
    if not all(isinstance(size, numbers.Integral) and int(size) > 0 for size in sizes):
        raise error(f"{what} must be static positive integers, not {sizes}")
    return tuple(map(int, sizes))


def full(shape: Sequence[int] | int, value: Number, dtype: DType = f32) -> Tile:
    sizes = static_shape(shape, "a tile's sizes")
    return tile_of(fitted(value, checked_dtype(dtype), sizes, "the tile"), sizes)


def zeros(shape: Sequence[int] | int, dtype: DType = f32) -> Tile:
    return full(shape, 0, dtype)


def indices(shape: Sequence[int] | int) -> tuple[Tile, ...]:
    """For each axis, a tile of its elements' coordinates along that axis."""
    sizes = static_shape(shape, "a tile's sizes")
    return tuple(tile_of(ir.iota(sizes, axis), sizes) for axis in range(len(sizes)))


def var(initial: Number) -> Var:
    """A variable: the one thing that carries between trips of a run-time loop, or out of a branch."""
    value = operand(initial)
    variable = Value("", value.dtype, value.shape, mutable=True)
    builder().emit(Declare(variable))
    builder().emit(Assign(variable, value))
    return Var(variable)


def shared(tile: Tile, name: str = "shared") -> Tile:
    """A read-only copy in shared memory: the one way for elements to move between threads."""
    value = operand(tile)
    if not value.shape or value.dtype.kind == "bool":
        way_out = "convert it with .to(tn.i32)" if value.shape else "every thread has a scalar already"
        raise error(f"tn.shared takes a tile of numbers, not {tile!r}; {way_out}")
    result = Value("", value.dtype, value.shape, shared=True)
    builder().emit(Share(result, value, name))
    return Tile(result)


def _static(*items: object) -> bool:
    return all(isinstance(item, numbers.Real) for item in items)


def where(condition: Tile | bool, if_true: Number, if_false: Number) -> Any:
    if _static(condition, if_true, if_false):
        return if_true if truth(condition, "tn.where") else if_false
    return pointwise("where", condition, if_true, if_false)


def minimum(a: Number, b: Number) -> Any:
    """The lesser of two values, or NaN if either is."""
    if _static(a, b):
        return b if b < a or math.isnan(b) else a
    return pointwise(keeping_nan("min", a, b), a, b)


def maximum(a: Number, b: Number) -> Any:
    """The greater of two values, or NaN if either is."""
    if _static(a, b):
        return b if b > a or math.isnan(b) else a
    return pointwise(keeping_nan("max", a, b), a, b)


def fmin(a: Number, b: Number) -> Any:
    """The lesser of two values. A NaN loses to a number."""
    if _static(a, b):
        return b if b < a or math.isnan(a) else a
    return pointwise("min", a, b)


def fmax(a: Number, b: Number) -> Any:
    """The greater of two values. A NaN loses to a number."""
    if _static(a, b):
        return b if b > a or math.isnan(a) else a
    return pointwise("max", a, b)


def clamp(x: Number, low: Number, high: Number) -> Any:
    return minimum(maximum(x, low), high)


def cdiv(a: Index, b: Index) -> Any:
    """The quotient rounded up."""
    for item in (a, b):
        if not isinstance(item, numbers.Integral) and getattr(item, "dtype", None) not in (i32, i64):
            raise error(f"tn.cdiv works on integers, not on {item!r}")
    if isinstance(b, Tile):
        return a // b + (a % b != 0)
    if b <= 0:
        raise error(f"tn.cdiv needs a positive divisor, not {b}")
    return narrowed((exact(a) + (b - 1)) // b)


def print(*items: object) -> None:
    """Prints a line from the kernel. If some items are tiles, each element gets a line, led by its coordinates."""
    values = {n: operand(item) for n, item in enumerate(items) if isinstance(item, Tile)}
    shape = common_shape(*values.values())
    if shape is None:
        raise error(f"shapes {' and '.join(str(value.shape) for value in values.values())} do not broadcast together")
    parts: list[str | Expr] = []
    for n, index in enumerate(indices(shape)):
        parts += [", " if n else "[", index.value]
    parts += ["] "] * bool(shape)
    for n, item in enumerate(items):
        part: str | Expr = str(item)
        if n in values:
            number = convert(values[n], f32 if values[n].dtype.kind == "float" else i32)
            part = tile_of(ranked(tile_of(number).value, len(shape)), shape if number.shape else ()).value
        parts += [" "] * bool(n) + [part]
    if (count := sum(isinstance(part, Expr) for part in parts)) > MAX_PRINTED:
        raise error(f"a line has room for {MAX_PRINTED} run-time numbers, with its coordinates, and this has {count}")
    builder().emit(Print(tuple(parts) or ("",)))
