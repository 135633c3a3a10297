"""Picks the cheapest form of each integer division. Python's rounding costs some thirty instructions in general.

A power of two is a shift, whatever the sign. Operands that are provably not negative divide as unsigned. If the host
knows the divisor too, it passes a reciprocal; the quotient of block-wide values then stays in uniform registers.
"""

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import Apply, Const, Expr, apply, cast, rewrite, values_in, wide
from turnout.dsl.ir.statements import transform, writes
from turnout.lowering.launch import Launch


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
        if not (isinstance(expr, Apply) and expr.op in ("floordiv", "mod")) or is_power_of_two(expr.args[1]):
            return expr
        value, divisor = expr.args
        if not (facts.holds(value >= 0) and facts.holds(divisor >= 0)):
            return expr
        if isinstance(divisor, Const) or divisor.shape or not on_host.issuperset(values_in(divisor)):
            return apply("udiv" if expr.op == "floordiv" else "umod", value, divisor)
        quotient = host_quotient(launch, value, divisor)
        return quotient if expr.op == "floordiv" else value - quotient * divisor

    launch.body = transform(launch.body, lambda stmt: [stmt.map(lambda expr: rewrite(expr, chosen))])
