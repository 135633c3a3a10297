"""Drops a scalar that an earlier statement in scope has already worked out. It keeps the emitted code short."""

from turnout.dsl.ir.expressions import Expr, Value, substitute
from turnout.dsl.ir.statements import Assign, Block, Region
from turnout.lowering.ir.launch import Launch


def common_subexpressions(launch: Launch) -> None:
    launch.body = _reused(launch.body, {}, {})


def _reused(block: Block, outer: dict[Expr, Value], same: dict[Value, Expr]) -> Block:
    known, result = dict(outer), []
    for stmt in block:
        if any(value in same for value in stmt.reads):
            stmt = stmt.map(lambda expr: substitute(expr, same))
        if isinstance(stmt, Region):
            stmt = stmt.but(body=_reused(stmt.body, known, same))
        constant = not any(value.mutable for value in (*stmt.reads, *stmt.writes))
        if isinstance(stmt, Assign) and constant and not stmt.target.shape:
            if stmt.value in known:
                same[stmt.target] = known[stmt.value]
                continue
            known[stmt.value] = stmt.target
        result.append(stmt)
    return result
