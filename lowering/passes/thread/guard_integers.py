"""Spells out the edge cases that the backend leaves undefined, unless they provably cannot arise.

These are a shift by less than 0 or by all of the bits, and a reversed loop with a bound at the least i32.
"""

from collections.abc import Iterator

from turnout.dsl.dtypes import I32_RANGE, i32
from turnout.dsl.ir.expressions import Apply, Expr, Value, apply, nodes, rewrite
from turnout.dsl.ir.statements import Assign, Block, Loop, Stmt, transform, walk
from turnout.lowering.analysis.ranges import RangeAnalysis
from turnout.lowering.ir.launch import Launch
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import ADDRESSED


@holds_if_none("every shift is provably by less than the width of its dtype")
def SHIFTS_ARE_DEFINED(launch: Launch) -> Iterator[Stmt]:
    ranges = launch.ranges()
    for stmt in walk(launch.body):
        if any(_may_shift_too_far(node, ranges) for expr in stmt.expressions() for node in nodes(expr)):
            yield stmt


def _may_shift_too_far(expr: Expr, ranges: RangeAnalysis) -> bool:
    if not (isinstance(expr, Apply) and expr.op in ("shl", "shr")):
        return False
    amount = expr.args[1]
    return not (ranges.holds(amount >= 0) and ranges.holds(amount < expr.dtype.bits))


@contract(needs=[ADDRESSED], leaves=[SHIFTS_ARE_DEFINED])
def guard_integers(launch: Launch) -> None:
    ranges = launch.ranges()

    def guarded_shift(expr: Expr) -> Expr:
        if not (isinstance(expr, Apply) and _may_shift_too_far(expr, ranges)):
            return expr
        value, amount = expr.args
        # As in NumPy, every bit is shifted out.
        bounded = apply("unsigned_min", amount, expr.dtype.bits - 1)
        if expr.op == "shr" and expr.dtype.signed:
            return value >> bounded
        return apply("where", apply("eq", amount, bounded), apply(expr.op, value, bounded), 0)

    def guarded(stmt: Stmt) -> Block:
        stmt = stmt.map(lambda expr: rewrite(expr, guarded_shift))
        if not (isinstance(stmt, Loop) and stmt.reverse):
            return [stmt]
        if all(ranges.holds(bound > I32_RANGE[0]) for bound in (stmt.start, stmt.stop)):
            return [stmt]
        # Counting down needs a number below each bound, so this counts up and mirrors the count.
        mirror, trip = Value("mirror", i32), Value("trip", i32)
        index = Assign(stmt.target, mirror - trip, **stmt.at)
        upward = stmt.but(target=trip, reverse=False, body=[index, *stmt.body])
        return [Assign(mirror, stmt.start + stmt.stop - 1, **stmt.at), upward]

    launch.body = transform(launch.body, guarded)
