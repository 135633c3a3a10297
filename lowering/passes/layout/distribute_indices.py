"""Splits each index into a thread's offset and static steps, and moves the offset across comparisons.

`column < limit` becomes `step < limit - offset`: one compare with a constant for each element, and no register for
each column.
"""

from turnout.dsl.dtypes import I32_RANGE, i32
from turnout.dsl.ir.expressions import ZERO, Apply, Const, Expr, apply, is_op, rewrite, wide
from turnout.dsl.ir.statements import Assign, Block, Load, Stmt, Store, transform
from turnout.dsl.operations import COMPARISONS
from turnout.lowering.analysis.narrowing import Narrowing
from turnout.lowering.analysis.ranges import Facts
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.machine import spreads_of, steps, thread_offset


def distribute_indices(launch: Launch) -> None:
    facts = launch.facts()
    launch.body = transform(launch.body, lambda stmt: _distributed(stmt, facts))


def _distributed(stmt: Stmt, facts: Facts) -> Block | None:
    if not isinstance(stmt, Assign | Load | Store):
        return None
    spreads = spreads_of(stmt.value if isinstance(stmt, Store) else stmt.target)

    def split(expr: Expr) -> Expr:
        if isinstance(expr, Apply) and expr.op == "iota":
            axis = expr.detail
            assert isinstance(axis, int)
            offset = thread_offset(spreads[axis])
            if isinstance(offset, Const):  # One thread holds the whole axis, so the index would be a Python number.
                offset = Apply("at_run_time", (offset,), i32, ())
            return steps(expr.shape, axis, spreads[axis].values) + offset
        if isinstance(expr, Apply) and expr.op in COMPARISONS and expr.shape and expr.args[0].dtype is i32:
            return _isolate_steps(expr, facts)
        return expr

    return [stmt.map(lambda expr: rewrite(expr, split))] if spreads else None


def _terms(expr: Expr, sign: int) -> list[tuple[int, Expr]]:
    if isinstance(expr, Apply) and expr.op in ("add", "sub") and expr.shape:
        return _terms(expr.args[0], sign) + _terms(expr.args[1], sign if expr.op == "add" else -sign)
    return [(sign, expr)]


def _isolate_steps(comparison: Apply, facts: Facts) -> Expr:
    """Leaves the last axis's steps alone on one side, if nothing else varies along it and that side cannot wrap."""
    left, right = comparison.args
    terms = _terms(left, 1) + _terms(right, -1)
    varying = [n for n, (_, term) in enumerate(terms) if term.shape and term.shape[-1] > 1]
    if len(varying) != 1 or not is_op(terms[varying[0]][1], "steps"):
        return comparison
    side, alone = terms.pop(varying[0])
    bound: Expr = ZERO
    for sign, term in sorted(terms, key=lambda item: (item[0] == side, not item[1].shape)):
        bound = bound - term if sign == side else bound + term
    true_bound = wide(alone) - (wide(left) - wide(right)) * side
    if facts.divisor(true_bound - wide(bound)) != 0:
        # Something may wrap. If the steps' own side does not, a bound just outside their range serves as well.
        first_left, first_right = (rewrite(arg, lambda node: ZERO if node == alone else node) for arg in (left, right))
        own, other = map(wide, (first_left, first_right) if side > 0 else (first_right, first_left))
        if facts.divisor(true_bound - (other - own)) != 0:
            return comparison
        bound = Narrowing(facts).low_bits(apply("min", apply("max", other, own - 1) - own, I32_RANGE[-1]))
    return apply(comparison.op, alone, bound) if side > 0 else apply(comparison.op, bound, alone)
