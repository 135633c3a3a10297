"""For `finish_reductions` and `expand_scans`: how the results of one warp reach the others."""

from collections.abc import Sequence

from turnout.dsl.ir.expressions import Value
from turnout.dsl.ir.statements import Block, Share, Stmt
from turnout.lowering.ir.tiles import Read
from turnout.lowering.ir.values import Buffer, Shared
from turnout.lowering.layouts import shared_layouts


def through_shared(name: str, given: Sequence[Value], taken: Sequence[Value], stmt: Stmt) -> Block:
    """Each tile of `taken` gets the elements of one of `given`. All are written first, so one barrier serves."""
    tiles = []
    for tile in given:
        buffer = Buffer(name, tile.dtype, shared_layouts.plain_layout(tile.shape, len(tile.shape) - 1), stmt.source)
        tiles.append(Shared.of(buffer, tile.shape))
    shares = [Share(shared, tile, name, **stmt.at) for shared, tile in zip(tiles, given)]
    return [*shares, *(Read(tile, shared, **stmt.at) for shared, tile in zip(tiles, taken))]
