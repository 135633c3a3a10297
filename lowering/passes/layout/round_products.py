"""Marks each f32 product that is added to something, and was not fused, as one that must be rounded.

Left free, the backend would fuse it into the sum behind the simulator's back, and would keep both its factors in
registers until then.
"""

from collections.abc import Iterator

from turnout.dsl.ir.expressions import Apply, Expr, apply, is_f32_sum, is_op, nodes, rewrite, with_args
from turnout.dsl.ir.statements import Assign, Block, Stmt, each, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import NO_DEAD_CODE


@holds_if_none("every f32 product that is added to something is either fused or rounded")
def ADDENDS_ARE_ROUNDED(launch: Launch) -> Iterator[Stmt]:
    addends = _addends(launch.body)
    for stmt in each(Assign, launch.body):
        terms = [term for node in nodes(stmt.value) for term in _terms(node)]
        if stmt.target in addends:
            terms.append(stmt.value)
        if any(is_op(term, "mul") for term in terms):
            yield stmt


@contract(needs=[NO_DEAD_CODE], leaves=[ADDENDS_ARE_ROUNDED])
def round_products(launch: Launch) -> None:
    addends = _addends(launch.body)

    def rounded(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, Assign):
            return None
        value = rewrite(stmt.value, _with_rounded_terms)
        return [stmt.but(value=_rounded(value) if stmt.target in addends else value)]

    launch.body = transform(launch.body, rounded)


def _addends(body: Block) -> set[Expr]:
    return {term for stmt in each(Assign, body) for node in nodes(stmt.value) for term in _terms(node)}


def _terms(expr: Expr) -> tuple[Expr, ...]:
    return expr.args if is_f32_sum(expr) else ()


def _with_rounded_terms(expr: Expr) -> Expr:
    if is_f32_sum(expr):
        return with_args(expr, tuple(map(_rounded, expr.args)))
    return expr


def _rounded(expr: Expr) -> Expr:
    return apply("rounded_mul", *expr.args) if isinstance(expr, Apply) and expr.op == "mul" else expr
