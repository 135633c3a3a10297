"""Picks the cheapest form of each integer division. Python's rounding costs some thirty instructions in general.

A power of two is a shift. A divisor that is provably not negative divides as unsigned. If the host knows it too, it
passes a reciprocal; the quotient of block-wide values then stays in uniform registers. Dividing by zero gives zero.
"""

from collections.abc import Iterator

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import (
    ZERO,
    Apply,
    Const,
    Expr,
    Value,
    apply,
    is_power_of_two,
    nodes,
    with_args,
)
from turnout.dsl.ir.statements import Stmt, transform, walk, writes
from turnout.lowering.ir.launch import Launch
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import ADDRESSED
from turnout.lowering.passes.thread.reciprocals import host_quotient


@holds_if_none("no i32 is divided in Python's way by a positive constant, except a power of two")
def DIVISIONS_ARE_CHEAP(launch: Launch) -> Iterator[Stmt]:
    for stmt in walk(launch.body):
        for node in (node for expr in stmt.expressions() for node in nodes(expr)):
            match node:
                case Apply(op="floordiv" | "mod", args=(_, Const() as divisor)) if node.dtype is i32:
                    if divisor.value > 0 and not is_power_of_two(divisor):
                        yield stmt


@contract(needs=[ADDRESSED], leaves=[DIVISIONS_ARE_CHEAP])
def choose_divisions(launch: Launch) -> None:
    ranges, on_host = launch.ranges(), writes(launch.host)

    def chosen(expr: Expr) -> Expr:
        if not isinstance(expr, Apply):
            return expr
        args = tuple(map(chosen, expr.args))
        if expr.op not in ("floordiv", "mod") or expr.dtype is not i32 or is_power_of_two(args[1]):
            return with_args(expr, args)
        # The analysis knows the operands as they were, before any division within them was chosen.
        value_is_unsigned, divisor_is_unsigned = (ranges.holds(arg >= 0) for arg in expr.args)
        if not divisor_is_unsigned:
            return with_args(expr, args)
        value, divisor = args
        is_from_host = isinstance(divisor, Value) and divisor in on_host
        may_be_zero = not ranges.holds(expr.args[1] > 0)
        nonzero = apply("max", divisor, 1) if may_be_zero else divisor
        if expr.op == "mod" and value_is_unsigned and not is_from_host:
            return apply("umod", value, nonzero)
        # Flipping every bit of a negative number, before and after, makes an unsigned quotient round down.
        flip = ZERO if value_is_unsigned else value >> 31
        if is_from_host:
            quotient = host_quotient(launch, value ^ flip, divisor) ^ flip
        else:
            quotient = apply("udiv", value ^ flip, nonzero) ^ flip
        result = quotient if expr.op == "floordiv" else value - quotient * divisor
        return apply("where", divisor > 0, result, 0) if may_be_zero else result

    launch.body = transform(launch.body, lambda stmt: [stmt.map(chosen)])
