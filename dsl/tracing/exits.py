"""Turns `tn.break_if` and its like into plain branches, so that no later stage knows a jump.

    for j in trips:                     running = True
        a()                             for j in trips while running:
        break_if(c)         becomes         a()
        b()                                 running = ~c
                                            when ~c:
                                                b()

An exit from within an inner block also clears a variable, and what follows that block runs only if it is still set.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from turnout.dsl.dtypes import boolean
from turnout.dsl.ir.expressions import TRUE, Expr, Value, apply, mistake
from turnout.dsl.ir.statements import Assign, Block, Declare, Loop, Region, Stmt, Tiles, When, each, walk
from turnout.dsl.tracing.builder import MAX_NESTED_BLOCKS


@dataclass(frozen=True, eq=False)
class Exit(Stmt):
    """Leaves the innermost trip, loop or work item, if the condition holds."""

    condition: Expr
    leaves: Literal["trip", "loop", "item"]


@dataclass(frozen=True, eq=False)
class Retest(Region):
    """Ends each trip of a while loop, however that was left, and sets the loop's condition."""


@dataclass(frozen=True)
class _Frame:
    """A loop's trip, or a work item."""

    goes_on: Value
    """Whether the rest of it runs."""
    running: Expr | None = None
    """Whether its loop has another trip."""


def without_exits(launch: Tiles) -> Tiles:
    if not any(isinstance(stmt, Exit | Retest) for stmt in walk(launch.body)):
        return launch
    return launch.but(body=_framed(launch.body, [], None, depth=1))


def _framed(body: Block, outer: Sequence[_Frame], running: Expr | None, depth: int) -> Block:
    frame = _Frame(Value("goes_on", boolean, mutable=True), running)
    start: Block = [Declare(frame.goes_on), Assign(frame.goes_on, TRUE)] if each(Exit, body) else []
    return start + _structured(body, [*outer, frame], depth)


def _structured(block: Block, frames: Sequence[_Frame], depth: int) -> Block:
    result: Block = []
    for n, stmt in enumerate(block):
        stays = Value("stays", boolean)
        if isinstance(stmt, Exit):
            result.append(Assign(stays, apply("not", stmt.condition), **stmt.at))
            result += [Assign(flag, stays, **stmt.at) for flag in _cleared_by(stmt, frames)]
        else:
            result += _statement(stmt, frames, depth)
            if not _may_leave(stmt):
                continue
            result.append(Assign(stays, frames[-1].goes_on, **stmt.at))
        if depth >= 2 * MAX_NESTED_BLOCKS:
            raise mistake(stmt.source, "too many exits follow one another; join their conditions, or use a tn.loop")
        return [*result, When(stays, body=_structured(block[n + 1 :], frames, depth + 1), source=stmt.source)]
    return result


def _statement(stmt: Stmt, frames: Sequence[_Frame], depth: int) -> Block:
    if isinstance(stmt, Loop):
        return _loop(stmt, frames, depth + 1)
    return [stmt.but(body=_structured(stmt.body, frames, depth + 1)) if isinstance(stmt, Region) else stmt]


def _loop(loop: Loop, frames: Sequence[_Frame], depth: int) -> Block:
    may_end = any(stmt.leaves == "item" for stmt in each(Exit, loop.body)) or _breaks(loop.body)
    running, before = loop.condition, list[Stmt]()
    if running is None and may_end:
        running = Value("running", boolean, mutable=True)
        before = [Declare(running, **loop.at), Assign(running, TRUE, **loop.at)]
    body = _framed([stmt for stmt in loop.body if not isinstance(stmt, Retest)], frames, running, depth)
    for retest in (stmt for stmt in loop.body if isinstance(stmt, Retest)):
        assert running is not None
        if each(Exit, retest.body):
            raise mistake(retest.source, "the condition of tn.while_loop cannot leave anything; do that in its body")
        test = _structured(retest.body, frames, depth)
        still = Assign(Value("still_running", boolean), running, **retest.at)
        body += [still, When(still.target, body=test, **retest.at)] if may_end else test
    return [*before, loop.but(body=body, condition=running)]


def _own_exits(block: Block) -> list[Exit]:
    """Those that are in no inner loop."""
    inner = {stmt for loop in each(Loop, block) for stmt in each(Exit, loop.body)}
    return [stmt for stmt in each(Exit, block) if stmt not in inner]


def _breaks(block: Block) -> bool:
    return any(stmt.leaves == "loop" for stmt in _own_exits(block))


def _may_leave(stmt: Stmt) -> bool:
    """Whether something within a statement may leave the trip or the item that it stands in."""
    return bool(_own_exits([stmt])) or any(inner.leaves == "item" for inner in each(Exit, [stmt]))


def _cleared_by(stmt: Exit, frames: Sequence[_Frame]) -> list[Value]:
    left = frames if stmt.leaves == "item" else frames[-1:]
    loops = [] if stmt.leaves == "trip" else [frame.running for frame in left]
    return [frame.goes_on for frame in left] + [running for running in loops if isinstance(running, Value)]
