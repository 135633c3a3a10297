"""Splits each index into a thread's offset and static steps, and moves the offset across comparisons.

`column < limit` becomes `step < limit - offset`: one compare with a constant for each element, and no register for
each column.
"""

from turnout.dsl.ir.expressions import ZERO, Apply, Expr, apply, is_op, rewrite
from turnout.dsl.ir.statements import Assign, Block, Load, Stmt, Store, transform
from turnout.dsl.operations import COMPARISONS
from turnout.lowering.launch import Launch
from turnout.lowering.machine import spreads_of, steps, thread_offset


def distribute_indices(launch: Launch) -> None:
    launch.body = transform(launch.body, _distributed)


def _distributed(stmt: Stmt) -> Block | None:
    if not isinstance(stmt, Assign | Load | Store):
        return None
    spreads = spreads_of(stmt.value if isinstance(stmt, Store) else stmt.target)

    def split(expr: Expr) -> Expr:
        if isinstance(expr, Apply) and expr.op == "iota":
            axis = expr.detail
            assert isinstance(axis, int)
            return steps(expr.shape, axis, spreads[axis].values) + thread_offset(spreads[axis])
        if isinstance(expr, Apply) and expr.op in COMPARISONS and expr.shape and expr.args[0].dtype.kind == "int":
            return _isolate_steps(expr)
        return expr

    return [stmt.map(lambda expr: rewrite(expr, split))] if spreads else None


def _terms(expr: Expr, sign: int) -> list[tuple[int, Expr]]:
    if isinstance(expr, Apply) and expr.op in ("add", "sub") and expr.shape:
        return _terms(expr.args[0], sign) + _terms(expr.args[1], sign if expr.op == "add" else -sign)
    return [(sign, expr)]


def _isolate_steps(comparison: Apply) -> Expr:
    """Leaves the steps of the last axis alone on one side, if nothing else varies along it."""
    terms = _terms(comparison.args[0], 1) + _terms(comparison.args[1], -1)
    varying = [n for n, (_, term) in enumerate(terms) if term.shape and term.shape[-1] > 1]
    if len(varying) != 1 or not is_op(terms[varying[0]][1], "steps"):
        return comparison
    side, alone = terms.pop(varying[0])
    rest: Expr = ZERO
    for sign, term in sorted(terms, key=lambda item: (item[0] == side, not item[1].shape)):
        rest = rest - term if sign == side else rest + term
    return apply(comparison.op, alone, rest) if side > 0 else apply(comparison.op, rest, alone)
