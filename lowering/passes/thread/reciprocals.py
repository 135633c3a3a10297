"""Division by a number that the host knows, as a product with its reciprocal. CUTLASS calls this `FastDivmod`."""

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.expressions import Const, Expr, Value, apply, cast, is_power_of_two, wide
from turnout.lowering.ir.launch import Launch


def host_quotient(launch: Launch, value: Expr, divisor: Expr) -> Expr:
    """`value // divisor`, where neither is negative and the divisor is host arithmetic."""
    if isinstance(divisor, Const):
        return value // divisor if is_power_of_two(divisor) else apply("udiv", value, divisor)
    name = divisor.name if isinstance(divisor, Value) and divisor.name else "divisor"
    divisor = apply("max", divisor, 1)
    shift = launch.on_host(f"{name}_shift", apply("bit_length", divisor - 1))
    # It lies between 2^31 and 2^32, and travels as the i32 with the same bits.
    reciprocal = cast((wide(1) << (wide(shift) + 31)) // wide(divisor) + (1 - 2**32), i32)
    return apply("by_reciprocal", value, launch.on_host(f"{name}_reciprocal", reciprocal), shift)
