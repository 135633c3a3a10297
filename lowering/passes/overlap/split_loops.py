"""Compiles a loop once for each interval of a `tn.when(..., split=True)`, so that no copy has the branch.

It runs after pipelining, which therefore does not drain at the seam.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from turnout.dsl.dtypes import I32_RANGE, i32
from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import (
    ZERO,
    Apply,
    Const,
    Expr,
    Value,
    apply,
    as_expr,
    rewrite,
    values_in,
    wide,
    with_args,
)
from turnout.dsl.ir.statements import Assign, Block, Loop, Stmt, When, clone, each, transform
from turnout.lowering.analysis.narrowing import Narrowing
from turnout.lowering.ir.launch import Launch
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.properties import COPIES_PIPELINED, LOOPS_ARE_FLAT, NO_DEAD_CODE

_LOGIC = ("and", "or", "not")


class _Seam(NamedTuple):
    """The index at which a comparison turns from true to false, or back."""

    test: Expr
    scalars: Block
    """The statements that work it out, to stand before the loop."""
    first_above: Expr
    holds_above: bool
    turns_once: bool
    """If a side may wrap, the comparison may turn twice, and it stays a branch."""


@contract(needs=[NO_DEAD_CODE], leaves=[])
def check_splits(launch: Launch) -> None:
    """Refuses a split that cannot be made. It runs before software pipelining, while each branch is in its loop."""
    loops = each(Loop, launch.body)
    for branch in each(When, launch.body):
        if not branch.split:
            continue
        around = [loop for loop in loops if branch in each(When, loop.body)]
        if not any(all(_seam(launch, loop, test, branch) for test in _tests_of(branch, loop)) for loop in around):
            raise launch.refuse(
                "split=True needs comparisons (<, <=, > or >=), joined by & and |, of an enclosing tn.loop's index "
                "with bounds that are fixed before that loop",
                branch.source,
            )


@holds_if_none("no loop has a seam at which it could still be split")
def LOOPS_ARE_SPLIT(launch: Launch) -> Iterator[Stmt]:
    return (loop for loop in each(Loop, launch.body) if _first_seam(launch, loop))


@contract(needs=[COPIES_PIPELINED, LOOPS_ARE_FLAT], leaves=[LOOPS_ARE_SPLIT])
def split_loops(launch: Launch) -> None:
    def split(loop: Stmt) -> Block | None:
        seam = _first_seam(launch, loop) if isinstance(loop, Loop) else None
        if seam is None or not isinstance(loop, Loop):
            return None
        below, above = _decided(loop, seam.test, not seam.holds_above), _decided(loop, seam.test, seam.holds_above)
        low = loop.but(stop=apply("min", loop.stop, seam.first_above), body=below)
        high = loop.but(start=apply("max", loop.start, seam.first_above), body=above)
        sides = [clone([side])[0] for side in ((high, low) if loop.reverse else (low, high))]
        return seam.scalars + [stmt for side in sides for stmt in split(side) or [side]]

    launch.body = transform(launch.body, split)
    # The narrower bounds of a copy can prove that a comparison does not wrap, which allows another split.
    while any(LOOPS_ARE_SPLIT.breaches(launch)):
        launch.body = transform(launch.body, split)


def _first_seam(launch: Launch, loop: Loop) -> _Seam | None:
    for branch in each(When, loop.body):
        for test in _tests_of(branch, loop) if branch.split else ():
            seam = _seam(launch, loop, test, branch)
            if seam and seam.turns_once:
                return seam
    return None


def _tests_of(branch: When, loop: Loop) -> list[Expr]:
    return _tests(_spelled_out(branch.condition, loop))


def _spelled_out(condition: Expr, loop: Loop) -> Expr:
    """The condition, with the names that the loop gives to its parts replaced by those parts."""
    stmt = definitions(loop.body).get(condition) if isinstance(condition, Value) else None
    if isinstance(stmt, Assign) and not any(value.mutable for value in stmt.reads):
        return _spelled_out(stmt.value, loop)
    if isinstance(condition, Apply) and condition.op in _LOGIC:
        return with_args(condition, tuple(_spelled_out(arg, loop) for arg in condition.args))
    return condition


def _tests(condition: Expr) -> list[Expr]:
    if isinstance(condition, Apply) and condition.op in _LOGIC:
        return [test for arg in condition.args for test in _tests(arg)]
    return [condition]


def _decided(loop: Loop, test: Expr, holds: bool) -> Block:
    def resolved(stmt: Stmt) -> Block | None:
        if not (isinstance(stmt, When) and stmt.split):
            return None
        rest = rewrite(_spelled_out(stmt.condition, loop), lambda expr: as_expr(holds) if expr == test else expr)
        if isinstance(rest, Const):
            return stmt.body if rest.value else []
        return [stmt.but(condition=rest)]

    return transform(loop.body, resolved)


def _seam(launch: Launch, loop: Loop, condition: Expr, branch: When) -> _Seam | None:
    """Where a comparison turns, if it is of the loop's index with something that the loop leaves alone."""
    if not (isinstance(condition, Apply) and condition.op in ("lt", "le", "gt", "ge")):
        return None
    defined = definitions(loop.body)
    needed = depends_on(values_in(condition), defined)
    scalars = [stmt for value, stmt in defined.items() if value in needed]
    if any(value.mutable or value.shape for value in needed) or not all(isinstance(s, Assign) for s in scalars):
        return None
    low, high = condition.args if condition.op in ("lt", "le") else condition.args[::-1]
    if low.dtype is not i32:
        return None
    index = loop.target
    at_zero = clone([*scalars, Assign(Value("", i32), low), Assign(Value("", i32), high)], {index: ZERO})
    (low_at_zero,), (high_at_zero,) = at_zero[-2].writes, at_zero[-1].writes
    ranges = replace(launch, body=[*launch.body, *scalars, *at_zero]).ranges()
    for sign in (1, -1):
        if ranges.divisor(high - low - (high_at_zero - low_at_zero) - index * sign) == 0:
            break
    else:
        return None
    gap = wide(high_at_zero) - wide(low_at_zero)
    turns_once = ranges.divisor(wide(high) - wide(low) - gap - wide(index) * sign) == 0
    slack = gap - int(condition.op in ("lt", "gt"))  # The condition is slack + sign * index >= 0.
    turn = 0 - slack if sign > 0 else slack + 1
    if not ranges.holds(turn <= I32_RANGE[-1]):
        turn = apply("min", turn, wide(loop.stop))
    if not ranges.holds(turn >= 0):
        turn = apply("max", turn, wide(loop.start))
    seam = Assign(Value("seam", i32), Narrowing(ranges).low_bits(turn), source=branch.source)
    before = [*(stmt.but(stage=loop.stage) for stmt in at_zero), seam]
    return _Seam(condition, before, seam.target, sign > 0, turns_once)
