"""Spells a reduction out: within a thread, then across lanes by shuffles, then across warps through shared memory.

A partial sum stops after the first step. Until it is totalled it may only be scaled and added to its like, since
only then is the total of the parts the result that the kernel asked for.
"""

import math
from collections.abc import Callable, Iterator

from turnout.dsl.core import Layout, Swizzle, SwizzledLayout
from turnout.dsl.ir.expressions import Apply, Const, Expr, Value, rearrange
from turnout.dsl.ir.statements import Assign, Block, Reduce, Region, Stmt, Total, each, reads, walk, writes
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.tiles import Read, Shuffle
from turnout.lowering.ir.values import Registers, layouts_of
from turnout.lowering.layouts import shared_layouts
from turnout.lowering.layouts.axis_layouts import LANE_DIGITS
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.layout.exchanges import through_shared
from turnout.lowering.passes.properties import LAYOUTS_INFERRED
from turnout.lowering.targets.limits import VECTOR_BYTES

Digits = frozenset[int]
READ_ALONE = 4  # warps' results that one thread folds by itself: one vector, so that lanes read different banks


@holds_if_none("what each thread reduces by itself goes on to the other threads by a shuffle")
def REDUCTIONS_ARE_FINISHED(launch: Launch) -> Iterator[Stmt]:
    shuffled = reads(each(Shuffle, launch.body))
    yield from each(Total, launch.body)
    yield from (stmt for stmt in each(Reduce, launch.body) if not stmt.partial and stmt.target not in shuffled)


class _NotLinear(Exception):
    pass


@contract(needs=[LAYOUTS_INFERRED], leaves=[REDUCTIONS_ARE_FINISHED])
def finish_reductions(launch: Launch) -> None:
    partial = _partial_sums(launch)

    def finished(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Total):
            digits = _parts(stmt.value, partial) or frozenset()
            return _exchange(launch, stmt, stmt.target, "add", stmt.value, digits)
        if not isinstance(stmt, Reduce) or stmt.partial:
            return None
        own = _like(stmt.target, "own")
        digits = layouts_of(stmt.value)[stmt.axis].digits
        return [stmt.but(target=own), *_exchange(launch, stmt, stmt.target, stmt.op, own, digits)]

    launch.body = _with_exchanges_together(launch.body, finished)


def _with_exchanges_together(block: Block, finished: Callable[[Stmt], Block | None]) -> Block:
    """Of reductions that follow one another, all write to shared memory before any reads, so one barrier serves."""
    result: Block = []
    waiting: Block = []
    for stmt in block:
        if isinstance(stmt, Region):
            stmt = stmt.but(body=_with_exchanges_together(stmt.body, finished))
        steps = finished(stmt) or [stmt]
        first_read = next((n for n, step in enumerate(steps) if n and isinstance(step, Read)), None)
        is_independent = writes(waiting).isdisjoint([*stmt.reads, *stmt.writes])
        is_a_copy = isinstance(stmt, Assign) and isinstance(stmt.value, Value)  # as `.total()` makes of a variable
        may_pass = is_a_copy or first_read is not None
        if not (may_pass and is_independent) or any(step.stage != stmt.stage for step in waiting):
            result += waiting
            waiting = []
        result += steps[:first_read]
        if first_read is not None:
            waiting += steps[first_read:]
    return result + waiting


def _like(tile: Value, name: str) -> Registers:
    return Registers(name, tile.dtype, tile.shape, axis_layouts=layouts_of(tile))


def _exchange(launch: Launch, stmt: Stmt, target: Value, op: str, value: Expr, digits: Digits) -> Block:
    """Folds together the values of the threads whose numbers differ only in these digits."""
    lanes = tuple(sorted(digit for digit in digits if digit < LANE_DIGITS))
    warps = sorted(digits.difference(lanes))
    if not warps:
        return [Shuffle(target, op, value, lanes, **stmt.at)]
    threads, rank, axis_layouts = launch.threads, len(target.shape), layouts_of(target)
    count = math.prod(threads.radices[digit] for digit in warps)
    shape = (*target.shape, count)
    in_warp = _like(target, "in_warp")
    mine = Registers(
        "mine",
        target.dtype,
        shape,
        axis_layouts=(*axis_layouts, threads.axis_layout(threads.strides(warps, 1), Layout(1))),
    )
    # Lanes that hold copies of the result share the reading out, where that saves more than their shuffles cost.
    free = [digit for digit in threads.lanes if not any(digit in axis_layout.digits for axis_layout in axis_layouts)]
    wanted_lanes = 1 << ((count - 1) // READ_ALONE).bit_length()
    sharing_lanes = math.gcd(count, wanted_lanes, 1 << len(free))
    readers = free[: sharing_lanes.bit_length() - 1]
    own = count >> len(readers)
    in_rows = _in_rows_by_warp(mine)
    side_by_side = own if own % READ_ALONE else READ_ALONE
    run = side_by_side if in_rows is None else 1
    parted = threads.axis_layout(threads.strides(readers, run), Layout((run, own // run), (1, run << len(readers))))
    every = Registers("every", target.dtype, shape, axis_layouts=(*axis_layouts, parted))
    folded = Registers("folded", target.dtype, (*target.shape, 1), axis_layouts=(*axis_layouts, threads.whole(1)))
    return [
        Shuffle(in_warp, op, value, lanes, **stmt.at),
        Assign(mine, rearrange(in_warp, (*range(rank), None)), **stmt.at),
        *through_shared("by_warp", [mine], [every], stmt, in_rows),
        Reduce(folded, op, every, rank, **stmt.at),
        Shuffle(target, op, rearrange(folded, tuple(range(rank))), tuple(readers), **stmt.at),
    ]


def _in_rows_by_warp(mine: Registers) -> SwizzledLayout | None:
    """The warps' results for one element lie side by side, unless lanes hold runs, as after a sum down the columns.

    Then each warp writes its own row, in vectors. The swizzle keeps runs of two vectors out of each other's banks.
    """
    if len(mine.shape) < 2:
        return None
    columns, vector = mine.axis_layouts[-2], VECTOR_BYTES // mine.dtype.bytes
    if columns.run % vector or 0 not in columns.digits:
        return None
    rows = shared_layouts.plain_layout(mine.shape, major=len(mine.shape) - 2)
    return Swizzle(1, vector.bit_length() - 1, 3) @ rows.layout


def _partial_sums(launch: Launch) -> dict[Value, Digits]:
    """The values that hold partial sums, with the thread digits that each is still spread over."""
    partial: dict[Value, Digits] = {}
    statements = list(walk(launch.body))
    for stmt in statements:
        if isinstance(stmt, Reduce) and stmt.partial:
            partial[stmt.target] = layouts_of(stmt.value)[stmt.axis].digits
    known = 0
    while known < len(partial):
        known = len(partial)
        for stmt in statements:
            if isinstance(stmt, Assign) and (found := [partial[v] for v in stmt.reads if v in partial]):
                partial.setdefault(stmt.target, found[0])
    for stmt in statements:
        if not _is_linear(stmt, partial):
            raise launch.refuse(
                "a partial sum can only start from zeros, be scaled, and be added to another over the same axis. "
                "Call .total() on it first, or use .sum()",
                stmt.source,
            )
    return partial


def _is_linear(stmt: Stmt, partial: dict[Value, Digits]) -> bool:
    if not (isinstance(stmt, Assign) and stmt.target in partial):
        return isinstance(stmt, Total) or not any(value in partial for value in stmt.reads)
    digits = partial[stmt.target]
    if any(axis_layout.digits & digits for axis_layout in layouts_of(stmt.target)):
        return False
    try:
        return _is_zero(stmt.value) or _parts(stmt.value, partial) == digits
    except _NotLinear:
        return False


def _is_zero(expr: Expr) -> bool:
    return isinstance(expr, Const) and expr.value == 0


def _parts(expr: Expr, partial: dict[Value, Digits]) -> Digits | None:
    """The digits that an expression is spread over, or None if it is whole."""
    if not isinstance(expr, Apply):
        return partial.get(expr) if isinstance(expr, Value) else None
    parts = [_parts(arg, partial) for arg in expr.args]
    if all(part is None for part in parts):
        return None
    terms = list(zip(expr.args, parts))
    if expr.op in ("mul", "rounded_mul", "fma") and None in parts[:2]:
        terms[:2] = [(expr, parts[1] if parts[0] is None else parts[0])]
    elif expr.op == "div" and parts[1] is None:
        del terms[1]
    elif expr.op == "where" and parts[0] is None:
        del terms[0]
    elif expr.op not in ("add", "sub", "neg", "rearrange"):
        raise _NotLinear
    kinds = {part for arg, part in terms if not _is_zero(arg)}
    if len(kinds) != 1:
        raise _NotLinear
    return kinds.pop()
