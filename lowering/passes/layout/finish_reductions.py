"""Spells a reduction out: within a thread, then across lanes by shuffles, then across warps through shared memory.

A partial sum stops after the first step. Until it is totalled it may only be scaled and added to its like, since
only then is the total of the parts the result that the kernel asked for.
"""

import math
from collections.abc import Iterator

from turnout.dsl.core import Layout
from turnout.dsl.ir.expressions import Apply, Const, Expr, Value, rearrange
from turnout.dsl.ir.statements import Assign, Block, Reduce, Stmt, Total, each, reads, transform, walk
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.tiles import Shuffle
from turnout.lowering.ir.values import Registers, layouts_of
from turnout.lowering.layouts.axis_layouts import LANE_DIGITS
from turnout.lowering.passes.contracts import contract, holds_if_none
from turnout.lowering.passes.layout.exchanges import through_shared
from turnout.lowering.passes.properties import LAYOUTS_INFERRED

Digits = frozenset[int]
READ_ALONE = 8  # warps' results that one thread reads and folds by itself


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

    launch.body = transform(launch.body, finished)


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
    sharing_lanes = math.gcd(count // math.gcd(count, READ_ALONE), 1 << len(free))
    readers = free[: sharing_lanes.bit_length() - 1]
    own = count >> len(readers)
    parted = threads.axis_layout(threads.strides(readers, own), Layout(own))
    every = Registers("every", target.dtype, shape, axis_layouts=(*axis_layouts, parted))
    folded = Registers("folded", target.dtype, (*target.shape, 1), axis_layouts=(*axis_layouts, threads.whole(1)))
    return [
        Shuffle(in_warp, op, value, lanes, **stmt.at),
        Assign(mine, rearrange(in_warp, (*range(rank), None)), **stmt.at),
        *through_shared("by_warp", [mine], [every], stmt),
        Reduce(folded, op, every, rank, **stmt.at),
        Shuffle(target, op, rearrange(folded, tuple(range(rank))), tuple(readers), **stmt.at),
    ]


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
