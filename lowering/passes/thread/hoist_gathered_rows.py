"""Finds gathered rows once, before a loop in which only their columns move, as a mixture of experts' loop along k.

Each trip would otherwise load the rows' numbers again, and pool their addresses by shuffles. The backend moves neither.
This runs twice: for the numbers before the copies have addresses, and for the addresses afterwards.
"""

from collections.abc import Iterator

from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Assign, Block, Load, Loop, Stmt, each, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Fill
from turnout.lowering.ir.tiles import Pool
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import COPIES_PIPELINED


@holds_if_none("no loop finds the same gathered rows on every trip")
def ROWS_ARE_HOISTED(launch: Launch) -> Iterator[Stmt]:
    return (stmt for loop in each(Loop, launch.body) for stmt in _unchanging(loop))


@contract(needs=[COPIES_PIPELINED], leaves=[ROWS_ARE_HOISTED])
def hoist_gathered_rows(launch: Launch) -> None:
    def hoisted(loop: Stmt) -> Block | None:
        if not isinstance(loop, Loop) or not (before := _unchanging(loop)):
            return None
        return [*before, loop.but(body=[stmt for stmt in loop.body if stmt not in before])]

    launch.body = transform(launch.body, hoisted)


def _unchanging(loop: Loop) -> Block:
    """The statements that find rows, and give the same in every trip."""
    defined = definitions(loop.body)
    found: set[Stmt] = set()
    for rows in _rows(loop):
        values = depends_on([rows], defined)
        needed = {defined[value] for value in values if value in defined}
        changes = any(value is loop.target or value.mutable for value in values)
        if not changes and all(isinstance(stmt, Assign | Load | Pool) for stmt in needed):
            found |= needed
    return [stmt for stmt in loop.body if stmt in found]


def _rows(loop: Loop) -> Iterator[Value]:
    for stmt in loop.body:
        if isinstance(stmt, Pool):
            yield stmt.target
        # These run ahead of their trip, so the launch writes no table that they read.
        if isinstance(stmt, Fill) and (stmt.steady or stmt.by_producer):
            yield from (value for value in stmt.reads if value.shape)
