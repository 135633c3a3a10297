"""Spells out the edge cases that the backend leaves undefined, unless they provably cannot arise.

These are a shift by less than 0 or more than 31, and a reversed loop with a bound at the least i32.
"""

from turnout.dsl.dtypes import I32_RANGE, i32
from turnout.dsl.ir.expressions import Apply, Expr, Value, apply, rewrite
from turnout.dsl.ir.statements import Assign, Block, Loop, Stmt, transform
from turnout.lowering.ir.launch import Launch


def guard_integers(launch: Launch) -> None:
    facts = launch.facts()

    def guarded_shift(expr: Expr) -> Expr:
        if not (isinstance(expr, Apply) and expr.op in ("shl", "shr") and expr.dtype is i32):
            return expr
        value, amount = expr.args
        if facts.holds(amount >= 0) and facts.holds(amount < 32):
            return expr
        # As in NumPy, every bit is shifted out.
        bounded = apply("unsigned_min", amount, 31)
        if expr.op == "shr":
            return value >> bounded
        return apply("where", apply("eq", amount, bounded), value << bounded, 0)

    def guarded(stmt: Stmt) -> Block:
        stmt = stmt.map(lambda expr: rewrite(expr, guarded_shift))
        if not (isinstance(stmt, Loop) and stmt.reverse):
            return [stmt]
        if all(facts.holds(bound > I32_RANGE[0]) for bound in (stmt.start, stmt.stop)):
            return [stmt]
        # Counting down needs a number below each bound, so this counts up and mirrors the count.
        mirror, trip = Value("mirror", i32), Value("trip", i32)
        index = Assign(stmt.target, mirror - trip, **stmt.at)
        upward = stmt.but(target=trip, reverse=False, body=[index, *stmt.body])
        return [Assign(mirror, stmt.start + stmt.stop - 1, **stmt.at), upward]

    launch.body = transform(launch.body, guarded)
