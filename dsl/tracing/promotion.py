"""Records one pointwise operation: broadcasts its operands, and decides the dtype in which it is done."""

from turnout.dsl.dtypes import DType, boolean, f32, i32, i64
from turnout.dsl.ir import expressions as ir
from turnout.dsl.ir.expressions import Const, Expr, Value
from turnout.dsl.operations import COMPARISONS, OPERATIONS
from turnout.dsl.tracing.builder import error
from turnout.dsl.tracing.operands import assigned, broadcast_shape, convert, describe, operand, with_rank


def record_pointwise(op: str, *items: object) -> Value:
    """Applies a row of `OPERATIONS` with NumPy's broadcasting. Narrow floats are computed in f32 and rounded once."""
    args = [operand(item) for item in items]
    shape = broadcast_shape(*args)
    args = [with_rank(arg, len(shape)) for arg in args]
    if op == "where":
        return assigned(_select(*args), shape)

    dtype = _result_dtype(op, args)
    _check_constant_operand(op, args[-1])
    if op in COMPARISONS and dtype.is_narrow:
        args = [_literal_in(arg, dtype) for arg in args]
    computed_in = f32 if dtype.is_narrow else dtype
    result = ir.apply(op, *(convert(arg, computed_in) for arg in args))
    return assigned(result if op in COMPARISONS else convert(result, dtype), shape)


def _select(condition: Expr, if_true: Expr, if_false: Expr) -> Expr:
    """`tn.where`. It does no arithmetic, so narrow floats stay as they are."""
    if condition.dtype is not boolean:
        raise error(f"tn.where needs a boolean condition, not {describe(condition)}")
    dtype = _promoted([if_true, if_false])
    return ir.apply("where", condition, convert(if_true, dtype), convert(if_false, dtype))


def _promoted(values: list[Expr]) -> DType:
    """The dtype that holds all of these. A Python float takes the width of the tiles that it meets."""
    kinds = {value.dtype.kind for value in values}
    if "float" in kinds:
        floats = {value.dtype for value in values if value.dtype.kind == "float" and not isinstance(value, Const)}
        return floats.pop() if len(floats) == 1 else f32
    if any(value.dtype is i64 for value in values):
        return i64
    return i32 if "int" in kinds else boolean


def _result_dtype(op: str, args: list[Expr]) -> DType:
    """The operands' promoted dtype, raised further if the operation needs it, as in `True + True` and `1 / 2`."""
    dtype = _promoted(args)
    operation = OPERATIONS[op]
    if dtype.kind in operation.kinds:
        return dtype
    if dtype.kind == "float":
        raise error(f"{operation.symbol} works on integers, not on {dtype}")
    return i32 if "int" in operation.kinds else f32


def _check_constant_operand(op: str, last: Expr) -> None:
    """Refuses a constant divisor or shift that gives no result."""
    if not isinstance(last, Const):
        return
    if op in ("floordiv", "mod") and last.value == 0:
        raise error("division by zero")
    if op in ("shl", "shr") and not 0 <= last.value < i32.bits:
        raise error(f"an i32 cannot be shifted by {last.value}")


def _literal_in(value: Expr, dtype: DType) -> Expr:
    """Rounds a Python number as storing it would, so that an element that holds 0.1 equals 0.1."""
    if not isinstance(value, Const):
        return value
    if dtype.saturates_at and abs(value.value) > dtype.saturates_at:
        return value  # Cut to the dtype's largest number, it would no longer be more than every element.
    return ir.const(value.value, dtype)
