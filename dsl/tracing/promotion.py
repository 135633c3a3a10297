"""Records one pointwise operation: broadcasts its operands, and decides the dtype in which it is done."""

import functools

import numpy as np

from turnout.dsl.dtypes import DTYPES, DType, boolean, f32, i32, i64
from turnout.dsl.ir import expressions as ir
from turnout.dsl.ir.expressions import Const, Expr, Value
from turnout.dsl.operations import COMPARISONS, OPERATIONS, integer_range
from turnout.dsl.tracing.builder import error
from turnout.dsl.tracing.operands import assigned, bit_pattern, broadcast_shape, convert, describe, operand, with_rank


def record_pointwise(op: str, *items: object) -> Value:
    """Applies a row of `OPERATIONS` with NumPy's broadcasting. Narrow types are computed in 32 bits."""
    args = [operand(item) for item in items]
    shape = broadcast_shape(*args)
    args = [with_rank(arg, len(shape)) for arg in args]
    if op == "where":
        return assigned(_select(*args), shape)

    dtype = _result_dtype(op, args)
    if op in COMPARISONS:
        dtype, args = _for_comparison(dtype, args)
    else:
        _check_constant_operand(op, dtype, args[-1])
        _check_integers_fit(dtype, args)
    result = ir.apply(op, *(convert(arg, dtype.computed_in) for arg in args))
    return assigned(result if op in COMPARISONS else convert(result, dtype), shape)


def in_common_dtype(values: list[Expr]) -> list[Expr]:
    dtype = _promoted(values)
    return [assigned(convert(value, dtype)) for value in values]


def _select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """`tn.where`. It does no arithmetic, so narrow floats stay as they are."""
    if condition.dtype is not boolean:
        raise error(f"tn.where needs a boolean condition, not {describe(condition)}")
    dtype = _promoted([if_true, if_false])
    _check_integers_fit(dtype, [if_true, if_false])
    return ir.apply("where", condition, convert(if_true, dtype), convert(if_false, dtype))


def _promoted(values: list[Expr]) -> DType:
    """The dtype that holds all of these. A Python number takes the width of the tiles that it meets."""
    kinds = {value.dtype.kind for value in values}
    if "float" in kinds:
        floats = {value.dtype for value in values if value.dtype.kind == "float" and not isinstance(value, Const)}
        return floats.pop() if len(floats) == 1 else f32
    integers = [value for value in values if value.dtype.kind == "int"]
    tiles = [value for value in integers if not isinstance(value, Const)]
    return _holding_all(*(value.dtype for value in tiles or integers)) if integers else boolean


@functools.cache
def _holding_all(*dtypes: DType) -> DType:
    """NumPy's rule for integers: a signed and an unsigned one give a signed one that is wide enough for both."""
    wanted = np.result_type(*(dtype.numpy for dtype in dtypes))
    return next(dtype for dtype in DTYPES.values() if dtype.long_name == wanted.name)


def _for_comparison(dtype: DType, args: list[Expr]) -> tuple[DType, list[Expr]]:
    """A Python float is rounded as the tile's elements were. A Python integer is compared exactly, however large."""
    if dtype.is_narrow:
        return dtype, [_literal_in(arg, dtype) for arg in args]
    if dtype.kind == "int" and any(number not in integer_range(dtype.computed_in) for number in _integers(args)):
        return i64, args
    return dtype, args


def _integers(args: list[Expr]) -> list[int]:
    return [arg.value for arg in args if isinstance(arg, Const) and arg.dtype.kind == "int"]


def _check_integers_fit(dtype: DType, args: list[Expr]) -> None:
    for number in _integers(args) if dtype.kind == "int" else ():
        bit_pattern(number, dtype, ", or convert the tile with .to(tn.u32)" if dtype is i32 else "")


def _result_dtype(op: str, args: list[Expr]) -> DType:
    """The operands' promoted dtype, raised further if the operation needs it, as in `True + True` and `1 / 2`."""
    dtype = _promoted(args)
    operation = OPERATIONS[op]
    if dtype.kind in operation.kinds:
        return dtype
    if dtype.kind == "float":
        raise error(f"{operation.symbol} works on integers, not on {dtype}")
    return i32 if "int" in operation.kinds else f32


def _check_constant_operand(op: str, dtype: DType, last: Expr) -> None:
    """Refuses a constant divisor or shift that gives no result."""
    if not isinstance(last, Const):
        return
    if op in ("floordiv", "mod") and last.value == 0:
        raise error("division by zero")
    if op in ("shl", "shr") and not 0 <= last.value < dtype.bits:
        raise error(f"{'an' if dtype.signed else 'a'} {dtype} cannot be shifted by {last.value}")


def _literal_in(value: Expr, dtype: DType) -> Expr:
    """Rounds a Python number as storing it would, so that an element that holds 0.1 equals 0.1."""
    if not isinstance(value, Const):
        return value
    if dtype.saturates_at and abs(value.value) > dtype.saturates_at:
        return value  # Cut to the dtype's largest number, it would no longer be more than every element.
    return ir.const(value.value, dtype)
