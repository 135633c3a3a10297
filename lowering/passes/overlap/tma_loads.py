"""For `specialise_warps`: cuts a load into the boxes of TMA's instructions, and shares them within a cluster."""

import math
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from turnout.dsl.ir.expressions import ZERO, Expr, Value, as_expr
from turnout.dsl.ir.statements import Block, Box, Region, Tiles, each
from turnout.lowering.analysis.slices import Sources
from turnout.lowering.ir.launch import Launch
from turnout.lowering.ir.pipelines import Expect, Filler, Pipeline, SharedLoad, TmaLoad
from turnout.lowering.ir.values import BLOCK, Buffer, TensorMap
from turnout.lowering.layouts import boxes, shared_layouts

SWIZZLE_ROWS = 8  # A box must start where the swizzle's pattern does.

Multicasts = dict[Buffer, tuple[int, ...]]
"""For each buffer, the axes of the cluster along which blocks load the same tiles at the same points."""


class _Part(NamedTuple):
    """One block's part in loading a tile that several blocks need. Each loads some rows, for all of them."""

    number: Expr
    blocks: int
    mask: Expr | None
    """The ranks of those blocks."""


def find_multicasts(launch: Launch, work: Tiles, released_by_every_thread: set[Pipeline]) -> Multicasts:
    sources, cluster = Sources(work.body), launch.schedule.cluster
    axes = [n for n, size in enumerate(cluster) if size > 1]

    def varies_along(values: Iterable[Value]) -> list[int]:
        needed = sources(values)
        return [n for n in axes if work.target[n] in needed]

    # Blocks release each other's slots, so all must go through every pipeline in step.
    regions = [region for region in each(Region, work.body) if each(SharedLoad, region.body)]
    in_step = not varies_along(value for region in regions for value in region.reads)
    multicasts: Multicasts = {}
    for load in each(SharedLoad, work.body):
        may_multicast = in_step and load.pipeline.filler is Filler.TMA and load.pipeline not in released_by_every_thread
        for tile, box in zip(load.target, load.boxes):
            differs = varies_along(load.but(boxes=(box,)).reads)
            same = tuple(n for n in multicasts.get(tile.buffer, axes) if n not in differs)
            divides = _rows(box) % (SWIZZLE_ROWS * math.prod(cluster[n] for n in same)) == 0
            multicasts[tile.buffer] = same if may_multicast and divides else ()
    return multicasts


def tma_loads(launch: Launch, load: SharedLoad, count: Value, multicasts: Multicasts) -> Block:
    """Announces a slot's bytes, and starts the instructions that bring them."""
    pipeline = load.pipeline.raw or load.pipeline
    size = sum(math.prod(tile.shape) * tile.dtype.bytes for tile in load.target)
    block: Block = [Expect(pipeline, count, size, **load.at)]
    for tile, box in zip(load.target, load.boxes):
        buffer, part = tile.buffer.raw or tile.buffer, _own_part(launch, multicasts[tile.buffer])
        for tensor_map, offset, corner in _boxes(launch, buffer, box, part):
            block.append(TmaLoad(pipeline, count, load.atom, tensor_map, buffer, offset, corner, part.mask, **load.at))
    return block


def _rows(box: Box) -> int:
    return math.prod(box.shape) // box.shape[boxes.unit_axis(box) or 0]


def _boxes(launch: Launch, buffer: Buffer, box: Box, part: _Part) -> Iterator[tuple[TensorMap, Expr, tuple[Expr, ...]]]:
    """A box for each panel and each 256 rows: its map, its bytes into the slot, and its coordinates in the map."""
    panels = shared_layouts.as_panels(buffer.layout, buffer.dtype)
    if panels is None:  # The tile is a few plain rows.
        tensor_map = boxes.tensor_map(box, _rows(box))
        yield tensor_map, ZERO, boxes.tma_coordinates(launch, box, tensor_map)
        return
    major, span = panels
    own_rows = _rows(box) // part.blocks
    height = max(rows for rows in range(SWIZZLE_ROWS, boxes.TMA_BOX + 1, SWIZZLE_ROWS) if own_rows % rows == 0)
    tensor_map = boxes.tensor_map(box, height, span)
    first_column, first_row, *others = boxes.tma_coordinates(launch, box, tensor_map)
    for column in range(0, box.shape[major], span // buffer.dtype.bytes):
        for start in range(0, own_rows, height):
            row = part.number * own_rows + start
            offset = row * span + column * _rows(box) * buffer.dtype.bytes
            yield tensor_map, offset, (first_column + column, first_row + row, *others)


def _own_part(launch: Launch, shared_along: tuple[int, ...]) -> _Part:
    if not shared_along:
        return _Part(ZERO, 1, None)
    down, across = launch.schedule.cluster
    rank = BLOCK % launch.cluster
    if math.prod(launch.schedule.cluster[n] for n in shared_along) == launch.cluster:
        return _Part(rank, launch.cluster, as_expr((1 << launch.cluster) - 1))
    if shared_along == (0,):
        first_column = (1 << down) - 1
        return _Part(rank % down, down, as_expr(first_column) << (rank // down * down))
    first_row = sum(1 << (n * down) for n in range(across))
    return _Part(rank // down, across, as_expr(first_row) << (rank % down))
