"""For `promote_to_shared`: gives a load its `fill` after it is read, since TMA and cp.async can only bring zeros."""

from dataclasses import replace

from turnout.dsl.ir.expressions import TRUE, ZERO, Expr, Value, apply, iota
from turnout.dsl.ir.statements import Assign, Block, Box, Declare, Load, When
from turnout.lowering.analysis.ranges import RangeAnalysis
from turnout.lowering.layouts import boxes


def filled_after(load: Load, copied: Value, ranges: RangeAnalysis) -> Block:
    """Makes a load's tile of its copy, which has zeros past the edges. Only a tile that an edge cuts pays for that."""
    assert load.fill is not None
    is_whole, exists = _inside(load.access, ranges)
    tile = replace(load.target, mutable=True)
    filling = Assign(tile, apply("where", exists, tile, load.fill), **load.at)
    return [
        Declare(tile, **load.at),
        Assign(tile, copied, **load.at),
        When(apply("not", is_whole), body=[filling], **load.at),
        Assign(load.target, tile, **load.at),
    ]


def _inside(box: Box, ranges: RangeAnalysis) -> tuple[Expr, Expr]:
    """Whether all of a dense box's elements exist, and which do."""
    edges: list[tuple[int, Expr, Expr]] = [(n, ZERO, extent) for n, extent in enumerate(box.tensor.extents)]
    edges += [(window.dimension, window.start, window.stop) for window in box.windows]
    is_whole, exists = box.inside, box.inside
    for dimension, start, stop in edges:
        first, last = box.origin[dimension], boxes.last_coordinate(box, dimension)
        for op, extreme, edge in (("ge", first, start), ("lt", last, stop)):
            test = apply(op, extreme, edge)
            if test == TRUE or ranges.holds(test):
                continue
            is_whole &= test
            if box.size(dimension) > 1:
                test = apply(op, iota(box.shape, box.dimensions.index(dimension)), edge - first)
            exists &= test
    return is_whole, exists
