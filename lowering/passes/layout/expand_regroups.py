"""Gives each reshape, slice, concatenation and exchange the cheapest way that its layouts allow.

within each thread      its registers only get other names, which costs nothing
within each warp        a shuffle for each value
otherwise               through shared memory, behind a barrier
"""

import math
from dataclasses import replace

from turnout.dsl.ir.expressions import ZERO, Expr, Value, apply, iota
from turnout.dsl.ir.regroups import Concatenate, Partner, Regroup, Reshape, Slice
from turnout.dsl.ir.statements import Assign, Block, Stmt, transform
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.tiles import Exchange
from turnout.lowering.layouts.picks import as_pick
from turnout.lowering.passes.contracts import contract, none_left
from turnout.lowering.passes.layout.exchanges import put_in_shared, read_back
from turnout.lowering.passes.properties import LAYOUTS_INFERRED

NO_REGROUPS = none_left("each element that changes its place has a way there", Regroup, Exchange)


@contract(needs=[LAYOUTS_INFERRED], leaves=[NO_REGROUPS])
def expand_regroups(launch: Launch) -> None:
    def expanded(stmt: Stmt) -> Block | None:
        if isinstance(stmt, Exchange):
            return _exchanged(launch, stmt)
        return _regrouped(launch, stmt) if isinstance(stmt, Regroup) else None

    launch.body = transform(launch.body, expanded)


def _exchanged(launch: Launch, stmt: Exchange) -> Block:
    if pick := as_pick(Reshape(stmt.target, (stmt.value,), **stmt.at)):
        return [pick]
    launch.exchanges.append(stmt)
    block: Block = []
    shared = put_in_shared(stmt.value, stmt, block)
    return block + read_back(stmt.target, shared, stmt)


def _regrouped(launch: Launch, stmt: Regroup) -> Block:
    if not stmt.unpadded and (pick := as_pick(stmt)):
        return [pick]
    if isinstance(stmt, Concatenate) and all(value.shape[stmt.axis] == 1 for value in stmt.values):
        return [_one_of(stmt, list(stmt.values))]  # Every thread along the axis has all the parts.
    reason = "its elements go to other threads"
    launch.exchanges += [Exchange(stmt.target, value, reason, **stmt.at) for value in stmt.values]
    block: Block = []
    tiles = [put_in_shared(value, stmt, block) for value in stmt.values]
    if not isinstance(stmt, Concatenate):
        return block + read_back(stmt.target, tiles[0], stmt, _indices(stmt))
    parts: list[Expr] = []
    for tile, start in zip(tiles, _starts(stmt)):
        part = replace(stmt.target, name="part")
        position = iota(part.shape, stmt.axis) - start
        block += read_back(part, tile, stmt, _along(part, stmt.axis, position))
        parts.append(part)
    return [*block, _one_of(stmt, parts)]


def _starts(stmt: Concatenate) -> list[int]:
    sizes = [shape[stmt.axis] for shape in stmt.shapes[1:]]
    return [sum(sizes[:n]) for n in range(len(sizes))]


def _one_of(stmt: Concatenate, parts: list[Expr]) -> Assign:
    """Each element takes the part that its place belongs to. The choices form a balanced tree."""
    position = iota(stmt.target.shape, stmt.axis)

    def chosen(parts: list[Expr], starts: list[int]) -> Expr:
        half = len(parts) // 2
        if not half:
            return parts[0]
        first, second = chosen(parts[:half], starts[:half]), chosen(parts[half:], starts[half:])
        return apply("where", position < starts[half], first, second)

    return Assign(stmt.target, chosen(parts, _starts(stmt)), **stmt.at)


def _along(tile: Value, axis: int, index: Expr) -> list[Expr | int]:
    return [index if n == axis else n for n in range(len(tile.shape))]


def _indices(stmt: Regroup) -> list[Expr | int]:
    """Where each element of the target comes from."""
    target = stmt.target
    if isinstance(stmt, Slice):
        return _along(target, stmt.axis, iota(target.shape, stmt.axis) * stmt.taken.step + stmt.taken.start)
    if isinstance(stmt, Partner):
        return _along(target, stmt.axis, iota(target.shape, stmt.axis) ^ stmt.mask)
    new_shape, shape = stmt.shapes
    number: Expr = ZERO
    for axis, size in enumerate(new_shape):
        number = number * size + iota(target.shape, axis)
    return [number // math.prod(shape[axis + 1 :]) % size for axis, size in enumerate(shape)]
