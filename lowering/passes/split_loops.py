"""Compiles a loop once for each side of a `tn.when(..., split=True)`, so that neither copy has the branch.

It runs after pipelining, which therefore does not drain at the seam.
"""

from dataclasses import replace
from typing import NamedTuple

from turnout.dsl.dtypes import i32
from turnout.dsl.ir.dependencies import definitions, depends_on
from turnout.dsl.ir.expressions import ZERO, Apply, Expr, Value, apply
from turnout.dsl.ir.statements import Assign, Block, Loop, Stmt, When, clone, each, transform
from turnout.lowering.launch import Launch


class _Seam(NamedTuple):
    scalars: Block  # to stand before the loop
    first_above: Expr
    holds_above: bool


def check_splits(launch: Launch) -> None:
    """Runs before rotation, while each branch is still inside its loop."""
    loops = each(Loop, launch.body)
    for branch in each(When, launch.body):
        if branch.split and not any(branch in each(When, loop.body) and _seam(launch, loop, branch) for loop in loops):
            raise launch.refuse(
                "split=True needs one comparison (<, <=, > or >=) of an enclosing tn.loop's index with a bound "
                "that is fixed before that loop",
                branch.source,
            )


def split_loops(launch: Launch) -> None:
    def split(loop: Stmt) -> Block | None:
        if not isinstance(loop, Loop):
            return None
        for branch in each(When, loop.body):
            if seam := _seam(launch, loop, branch):
                break
        else:
            return None
        low = loop.but(
            stop=apply("min", loop.stop, seam.first_above), body=_decided(loop, branch, not seam.holds_above)
        )
        high = loop.but(start=apply("max", loop.start, seam.first_above), body=_decided(loop, branch, seam.holds_above))
        sides = [clone([side])[0] for side in ((high, low) if loop.reverse else (low, high))]
        return seam.scalars + [stmt for side in sides for stmt in split(side) or [side]]

    launch.body = transform(launch.body, split)


def _decided(loop: Loop, branch: When, holds: bool) -> Block:
    def resolved(stmt: Stmt) -> Block | None:
        if isinstance(stmt, When) and stmt.split and stmt.condition == branch.condition:
            return stmt.body if holds else []
        return None

    return transform(loop.body, resolved)


def _seam(launch: Launch, loop: Loop, branch: When) -> _Seam | None:
    """Where a branch's condition turns, if it compares the loop's index with something that the loop leaves alone."""
    if not branch.split:
        return None
    defined = definitions(loop.body)
    needed = depends_on(branch.reads, defined)
    scalars = [stmt for value, stmt in defined.items() if value in needed]
    if any(value.mutable or value.shape for value in needed) or not all(isinstance(s, Assign) for s in scalars):
        return None
    condition = branch.condition
    if isinstance(condition, Value) and condition in defined:
        condition = defined[condition].value  # type: ignore[attr-defined]
    if not (isinstance(condition, Apply) and condition.op in ("lt", "le", "gt", "ge")):
        return None
    low, high = condition.args if condition.op in ("lt", "le") else condition.args[::-1]
    if low.dtype is not i32:
        return None
    slack = Assign(Value("", i32), high - low - int(condition.op in ("lt", "gt")))  # The condition is slack >= 0.
    at_zero = clone([*scalars, slack], {loop.target: ZERO})
    (start,) = at_zero[-1].writes
    facts = replace(launch, body=[*launch.body, *scalars, slack, *at_zero]).facts()
    for sign in (1, -1):
        if facts.divisor(slack.target - start - loop.target * sign) == 0:
            seam = Assign(Value("seam", i32), 0 - start if sign > 0 else start + 1, source=branch.source)
            return _Seam([*(stmt.but(stage=loop.stage) for stmt in at_zero), seam], seam.target, sign > 0)
    return None
