"""Picks the cheapest form of each integer division. Python's rounding costs some thirty instructions in general.

A power of two is a shift. A divisor that is provably not negative divides as unsigned. If the host knows it too, it
passes a reciprocal; the quotient of block-wide values then stays in uniform registers. Dividing by zero gives zero.
"""

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import ZERO, Apply, Const, Expr, Value, apply, cast, wide, with_args
from turnout.dsl.ir.statements import transform, writes
from turnout.lowering.ir.launch import Launch


def is_power_of_two(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.value > 0 and expr.value.bit_count() == 1


def host_quotient(launch: Launch, value: Expr, divisor: Expr) -> Expr:
    """`value // divisor`, where neither is negative and the divisor is host arithmetic."""
    if isinstance(divisor, Const):
        return value // divisor if is_power_of_two(divisor) else apply("udiv", value, divisor)
    name = getattr(divisor, "name", "") or "divisor"
    divisor = apply("max", divisor, 1)
    shift = launch.on_host(f"{name}_shift", apply("bit_length", divisor - 1))
    # It lies between 2^31 and 2^32, and travels as the i32 with the same bits.
    reciprocal = cast((wide(1) << wide(shift) + 31) // wide(divisor) + (1 - 2**32), i32)
    return apply("by_reciprocal", value, launch.on_host(f"{name}_reciprocal", reciprocal), shift)


def choose_divisions(launch: Launch) -> None:
    facts, on_host = launch.facts(), writes(launch.host)

    def chosen(expr: Expr) -> Expr:
        if not isinstance(expr, Apply):
            return expr
        args = tuple(map(chosen, expr.args))
        if expr.op not in ("floordiv", "mod") or expr.dtype is not i32 or is_power_of_two(args[1]):
            return with_args(expr, args)
        # The facts know the operands as they were, before any division within them was chosen.
        value_sign, divisor_sign = (facts.holds(arg >= 0) for arg in expr.args)
        if not divisor_sign:
            return with_args(expr, args)
        value, divisor = args
        is_from_host = isinstance(divisor, Value) and divisor in on_host
        may_be_zero = not facts.holds(expr.args[1] > 0)
        nonzero = apply("max", divisor, 1) if may_be_zero else divisor
        if expr.op == "mod" and value_sign and not is_from_host:
            return apply("umod", value, nonzero)
        # Flipping every bit of a negative number, before and after, makes an unsigned quotient round down.
        flip = ZERO if value_sign else value >> 31
        if is_from_host:
            quotient = host_quotient(launch, value ^ flip, divisor) ^ flip
        else:
            quotient = apply("udiv", value ^ flip, nonzero) ^ flip
        result = quotient if expr.op == "floordiv" else value - quotient * divisor
        return apply("where", divisor > 0, result, 0) if may_be_zero else result

    launch.body = transform(launch.body, lambda stmt: [stmt.map(chosen)])
