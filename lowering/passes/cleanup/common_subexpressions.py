"""Drops a scalar that an earlier statement in scope has already worked out. That keeps the emitted code short."""

from collections.abc import Iterator

from turnout.dsl.ir.expressions import Expr, Value, substitute
from turnout.dsl.ir.statements import Assign, Block, Region, Stmt, each
from turnout.lowering.ir.launch import Launch
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import ADDRESSED, BARRIERS_ASSIGNED, WORK_DISTRIBUTED


@holds_if_none("no block works one scalar out twice")
def NO_SCALAR_TWICE(launch: Launch) -> Iterator[Stmt]:
    for region in each(Region, launch.body):
        scalars = [stmt for stmt in region.body if isinstance(stmt, Assign) and _is_constant_scalar(stmt)]
        firsts = {stmt.value: stmt for stmt in reversed(scalars)}
        yield from (stmt for stmt in scalars if firsts[stmt.value] is not stmt)


@contract(needs=[ADDRESSED, WORK_DISTRIBUTED, BARRIERS_ASSIGNED], leaves=[NO_SCALAR_TWICE])
def common_subexpressions(launch: Launch) -> None:
    launch.body = _reused(launch.body, {}, {})


def _reused(block: Block, outer: dict[Expr, Value], same: dict[Value, Expr]) -> Block:
    """`outer` has the scalars in scope by their expressions, and `same` gains what each dropped one is replaced by."""
    known, result = dict(outer), []
    for stmt in block:
        if any(value in same for value in stmt.reads):
            stmt = stmt.map(lambda expr: substitute(expr, same))
        if isinstance(stmt, Region):
            stmt = stmt.but(body=_reused(stmt.body, known, same))
        if isinstance(stmt, Assign) and _is_constant_scalar(stmt):
            if stmt.value in known:
                same[stmt.target] = known[stmt.value]
                continue
            known[stmt.value] = stmt.target
        result.append(stmt)
    return result


def _is_constant_scalar(stmt: Assign) -> bool:
    return not stmt.target.shape and not any(value.mutable for value in (stmt.target, *stmt.reads))
