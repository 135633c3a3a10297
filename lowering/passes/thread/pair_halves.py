"""Does sums and products of 16-bit floats as they are, two to an instruction.

    narrow(f32(a) * f32(b))     becomes         mul_halves(a, b)

The result is the same: an f32 has over twice the bits, so rounding to one first changes nothing.
"""

from collections.abc import Iterator

from turnout.dsl.dtypes import DType
from turnout.dsl.ir.expressions import Apply, Const, Expr, apply, const
from turnout.dsl.ir.statements import Assign, Stmt, each, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.layouts.pairs import axis_of_pairs
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import LAYOUTS_INFERRED

_IN_PAIRS = {"add": "add_halves", "sub": "sub_halves", "mul": "mul_halves", "rounded_mul": "mul_halves"}


@holds_if_none("no tile of 16-bit floats is widened only to be added or multiplied, and rounded again")
def HALVES_ARE_PAIRED(launch: Launch) -> Iterator[Stmt]:
    return (stmt for stmt in each(Assign, launch.body) if _paired(stmt) is not stmt)


@contract(needs=[LAYOUTS_INFERRED], leaves=[HALVES_ARE_PAIRED])
def pair_halves(launch: Launch) -> None:
    launch.body = transform(launch.body, lambda stmt: [_paired(stmt)] if isinstance(stmt, Assign) else None)


def _paired(stmt: Assign) -> Assign:
    target = stmt.target
    axis = axis_of_pairs(target) if (target.dtype.kind, target.dtype.bits) == ("float", 16) else None
    value = stmt.value if axis is None else _in_pairs(stmt.value, axis)
    return stmt if value is stmt.value else stmt.but(value=value)


def _in_pairs(expr: Expr, axis: int) -> Expr:
    match expr:
        case Apply(op="cast", args=(Apply(op=op, args=args),)) if (
            op in _IN_PAIRS and expr.shape and expr.shape[axis] > 1
        ):
            left, right = (_narrow(arg, expr.dtype) for arg in args)
            if left and right:
                return apply(_IN_PAIRS[op], _in_pairs(left, axis), _in_pairs(right, axis))
    return expr


def _narrow(wide: Expr, dtype: DType) -> Expr | None:
    """The same number in the narrow type, if it is one."""
    if isinstance(wide, Const):
        rounded = const(wide.value, dtype)
        return rounded if rounded.value == wide.value else None
    if isinstance(wide, Apply) and wide.op == "cast" and wide.args[0].dtype is dtype:
        return wide.args[0]
    return None
