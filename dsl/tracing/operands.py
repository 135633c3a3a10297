"""Turns what a kernel passes to the language, a tile or a Python number, into an expression of the IR.

Each function checks what it is given, and raises an error at the user's line. None of them knows the class `Tile`,
which is built on top of them.
"""

import functools
import numbers

import numpy as np

from turnout.dsl.dtypes import I32_RANGE, TENSOR_DTYPES, DType, boolean, f32, i32, i64, u32
from turnout.dsl.ir import expressions as ir
from turnout.dsl.ir.expressions import Const, Expr, Shape, Value
from turnout.dsl.ir.statements import Assign
from turnout.dsl.operations import integer_range, wrapped
from turnout.dsl.switches import one_of
from turnout.dsl.tracing.builder import Traced, builder, error, name_of


def operand(item: object) -> Expr:
    """A tile's value as it is now, or a Python number as a constant of boolean, i32, i64 or f32."""
    if isinstance(item, Traced):
        return item.read()
    if isinstance(item, bool | np.bool_):
        return ir.const(item, boolean)
    if isinstance(item, numbers.Integral):
        return bit_pattern(int(item), i32 if int(item) in I32_RANGE else i64)
    if isinstance(item, numbers.Real):
        return ir.const(item, f32)
    if is_array(item):
        raise error(f"expected a tile or a number, not {type(item).__name__}; {NO_CAPTURE}")
    if hasattr(item, "tiled"):  # It is a view, whose class is built on top of this module too.
        raise error(f"expected a tile or a number, not {item!r}; index it, and read it with tn.load")
    if isinstance(item, tuple) and len(item) == 1:
        raise error(f"expected a tile or a number, not the tuple {item!r}; unpack it, as in `(i,) = tn.indices(n)`")
    raise error(f"expected a tile or a number, not {item!r}")


def integer(number: int, dtype: DType, way_out: str = "") -> Const:
    """A Python integer as a constant of a dtype that must hold it, as NumPy asks too."""
    if number not in integer_range(dtype):
        raise error(f"{number} does not fit {'an' if dtype.signed else 'a'} {dtype}{way_out}")
    return ir.const(number, dtype)


def bit_pattern(number: int, dtype: DType, or_else: str = "") -> Const:
    """The same, for a number that may be a mask or a hash's constant, and so have the right bits but the wrong sign."""
    if not -(2 ** (dtype.bits - 1)) <= number < 2**dtype.bits:
        return integer(number, dtype)
    same = wrapped(number, dtype)
    return integer(number, dtype, f"; for the same bits write {same if same < 0 else hex(same)}{or_else}")


NO_CAPTURE = "a kernel cannot capture one, so make it a parameter, annotated with tn.In"


def is_array(item: object) -> bool:
    """Whether this is a tensor or an array from outside the kernel."""
    return hasattr(item, "__dlpack__")


def scalar(item: object, dtype: DType, what: str) -> Expr:
    """An operand that must be a scalar of one dtype. `what` names it in the error."""
    expr = operand(item)
    if isinstance(expr, Const) and expr.dtype.kind == dtype.kind == "int":
        return integer(expr.value, dtype)
    if expr.shape or expr.dtype is not dtype:
        way_out = f"; convert it with .to(tn.{dtype})" if expr.dtype.kind == dtype.kind and not expr.shape else ""
        raise error(f"{what} must be a scalar of {dtype}, not {describe(expr)}{way_out}")
    return expr


def fitted(item: object, dtype: DType, shape: Shape, what: str) -> Expr:
    """An operand that must hold `dtype` and broadcast to `shape`. Only a Python number changes its dtype to fit."""
    value = operand(item)
    if isinstance(value, Const) and value.dtype.kind == dtype.kind == "int":
        value = bit_pattern(value.value, dtype)
    elif isinstance(value, Const) and (value.dtype.kind != "float" or dtype.kind == "float"):
        value = ir.const(value.value, dtype)
    if value.dtype is not dtype:
        raise error(f"{what} holds {dtype}, but this is {describe(value)}; convert it with .to(tn.{dtype})")
    if common_shape(value, Value("", dtype, shape)) != shape:
        raise error(f"{what} has shape {shape}, but this is {describe(value)}")
    return with_rank(value, len(shape))


def static_condition(condition: object, what: str) -> bool:
    """A condition that Python knows. Python's `~True` is -2 and `~False` is -1, and both of those are true."""
    if type(condition) is int and condition in (-1, -2):
        raise error(f"the condition of {what} is {condition}, which is `~` of a Python bool; write `not` for that")
    return bool(condition)


def checked_dtype(dtype: object) -> DType:
    if not isinstance(dtype, DType):
        known = one_of(f"tn.{each}" for each in TENSOR_DTYPES)
        raise error(f"{dtype!r} is not a dtype; use {known}")
    return dtype


def describe(value: Expr) -> str:
    """A value's type, as messages give it, with the kernel's name for it if it has one."""
    kind = f"a {value.shape} tile of {value.dtype}" if value.shape else f"a scalar of {value.dtype}"
    return f"{kind} ({name})" if (name := name_of(value)) else kind


def assigned(expr: Expr, shape: Shape | None = None) -> Value:
    """Gives an expression a statement of its own, which broadcasts it to `shape`. A value of that shape needs none."""
    shape = expr.shape if shape is None else shape
    if isinstance(expr, Value) and expr.shape == shape:
        return expr
    result = Value("", expr.dtype, shape)
    builder().emit(Assign(result, expr))
    return result


def convert(value: Expr, dtype: DType) -> Expr:
    """A cast in steps that the hardware has: narrow types go through 32 bits, and a boolean is a comparison."""
    if value.dtype is dtype:
        return value
    if value.dtype.computed_in is not dtype:
        value = ir.cast(value, value.dtype.computed_in)
    if dtype.is_narrow:
        value = convert(value, f32)
    if value.dtype is i64 and dtype.kind == "int":
        value = ir.cast(value, i32)
    if dtype is boolean:
        return ir.apply("ne", value, 0)
    if value.dtype is boolean:
        return ir.apply("where", value, ir.const(1, dtype), ir.const(0, dtype))
    return ir.cast(value, dtype)


def as_index(value: Expr) -> Value:
    """Integers of any type as i32 or i64, which are what coordinates are worked out in."""
    if value.dtype.kind != "int":
        way_out = "; for a mask, write tn.where(mask, index, -1)" if value.dtype is boolean else ""
        raise error(f"a tile of indices must hold integers, not {value.dtype}{way_out}")
    return assigned(convert(value, i64 if value.dtype is u32 else value.dtype.computed_in))


def with_rank(value: Expr, rank: int) -> Expr:
    """Adds leading axes of size 1 until there are `rank` axes, as NumPy's broadcasting does. A scalar stays one."""
    missing = rank - len(value.shape)
    if not (value.shape and missing):
        return value
    new_axes = (None,) * missing
    return assigned(ir.rearrange(value, (*new_axes, *range(len(value.shape)))))


def common_shape(*values: Expr) -> Shape | None:
    """The shape that these broadcast to, if there is one."""
    return _common_shape(*[value.shape for value in values])


@functools.lru_cache(maxsize=1024)
def _common_shape(*shapes: Shape) -> Shape | None:
    try:
        return np.broadcast_shapes(*shapes)
    except ValueError:
        return None


def broadcast_shape(*values: Expr) -> Shape:
    """The shape that these broadcast to. There must be one."""
    shape = common_shape(*values)
    if shape is None:
        shapes = [f"{value.shape} of {name}" if (name := name_of(value)) else str(value.shape) for value in values]
        raise error(f"shapes {' and '.join(shapes)} do not broadcast together")
    return shape
