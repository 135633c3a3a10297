"""Turns each read of a shared tile at run-time indices into byte addresses, and the masks that keep it inside."""

import math

from turnout.dsl.ir.expressions import TRUE, ZERO, Expr, Value, as_expr, rearranged
from turnout.dsl.ir.statements import Block, Stmt, each, transform
from turnout.lowering.analysis.ranges import RangeAnalysis
from turnout.lowering.ir.accesses import Addresses, LoadVectors
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Bind
from turnout.lowering.ir.tiles import ReadAt, ShareInto
from turnout.lowering.ir.values import SHARED_BASE, Shared, layouts_of, steps, thread_offset
from turnout.lowering.layouts import shared_layouts
from turnout.lowering.layouts.axis_layouts import in_vectors
from turnout.lowering.passes.contracts import contract, none_left
from turnout.lowering.passes.properties import LAYOUTS_INFERRED, MEMORY_ALLOCATED

LOOKUPS_ADDRESSED = none_left("every lookup has its byte addresses", ReadAt)


@contract(needs=[LAYOUTS_INFERRED, MEMORY_ALLOCATED], leaves=[LOOKUPS_ADDRESSED])
def address_lookups(launch: Launch) -> None:
    if not each(ReadAt, launch.body):
        return
    ranges = launch.ranges()
    slots: dict[Value, Expr] = {tile: bind.slot for bind in each(Bind, launch.body) for tile in bind.target}
    slots |= {share.target: share.slot for share in each(ShareInto, launch.body)}

    def addressed(stmt: Stmt) -> Block | None:
        if not isinstance(stmt, ReadAt):
            return None
        return [LoadVectors(stmt.target, _addresses(stmt, slots, ranges), "shared", **stmt.at)]

    launch.body = transform(launch.body, addressed)


def _addresses(read: ReadAt, slots: dict[Value, Expr], ranges: RangeAnalysis) -> Addresses:
    tile, axes = rearranged(read.value)
    assert isinstance(tile, Shared)
    buffer, layouts = tile.buffer, layouts_of(read.target)

    # Vectors can be read along the contiguous axis, if that is taken whole.
    contiguous, run = shared_layouts.contiguity(read.value)
    along = read.indices[contiguous]
    axis, width = (along, math.gcd(run, layouts[along].run)) if isinstance(along, int) else (0, 1)
    vectors = in_vectors(layouts, axis, width)

    point: list[Expr] = [ZERO] * len(tile.shape)
    inside: Expr = TRUE
    for index, size, tile_axis in zip(read.indices, read.value.shape, axes):
        if isinstance(index, int):
            index = thread_offset(vectors[index]) + steps(read.target.shape, index, vectors[index].values)
        else:
            for test in (index >= 0, index < size):
                inside &= TRUE if ranges.holds(test) else test
        if tile_axis is not None:
            point[tile_axis] = index
    start = SHARED_BASE + buffer.offset + slots.get(tile, ZERO) * buffer.slot_bytes
    return Addresses(start + as_expr(buffer.layout(tuple(point))) * buffer.dtype.bytes, inside, axis, width)
