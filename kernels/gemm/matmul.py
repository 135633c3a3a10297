"""Matrix multiplication, with each operand row-major or column-major.

The kernel says only what is computed. Shared memory, pipelining and the choice of instructions follow from the
schedule, in `schedules.py`.
"""

from collections.abc import Iterator
from dataclasses import replace
from typing import Annotated, Any

import turnout as tn
from turnout.kernels.gemm.schedules import schedule
from turnout.kernels.gemm.sizes import DEFAULT_VARIANTS, SIZE, SLOT, SLOTS_PER_WORKER

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
A_MAJOR = tn.Strides(unit=tn.Switch("a_major", "k", "m"))  # which dimension is contiguous
B_MAJOR = tn.Strides(unit=tn.Switch("b_major", "k", "n"))

SUM_ELEMENTS = 512  # what a block of the second launch adds up: one wide load for each thread, in each part
LOADS_IN_FLIGHT = 8


def _check_inputs(size: str, k: int, random: Any) -> dict[str, int]:
    """Stream-K cuts only long sums, and only where the workers do not divide the tiles."""
    return {"k": k and k + 768, "slots": SLOTS_PER_WORKER * random.integers(2, 8)} if size == "stream" else {}


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS, check_inputs=_check_inputs)
def gemm(
    plan: tn.Schedule,
    a: Annotated[tn.In, DTYPE, "m", "k", A_MAJOR],
    b: Annotated[tn.In, DTYPE, "n", "k", B_MAJOR],
    c: Annotated[tn.Out, DTYPE, "m", "n"],
    parts: Annotated[tn.InOut, tn.f32, "splits", "m", "n"] = tn.absent,
    scratch: Annotated[tn.InOut, tn.f32, "slots", *SLOT] = tn.absent,
    multiprocessors: int = 0,
    *,
    size: Annotated[str, SIZE],
) -> None:
    """c = a @ b.T, accumulated in f32.

    A block computes one tile of c. The tile's size is chosen to fill the card's `multiprocessors`, which 0 takes to be
    those of a typical card. Where no size fills them, working memory lets several blocks share a tile's sum:

        parts      split-K: every tile is cut into as many parts
        scratch    stream-K: only the last wave's tiles are cut. It has two slots for each multiprocessor.

    A second launch then adds up the parts in a fixed order, so the result is the same on every run.
    """
    product = Product(plan, a, b)
    if size in ("split", "small_split"):
        _split_k(product, c, parts)
    elif size == "stream":
        _stream_k(product, c, scratch)
    else:
        c_tiles = c.tiled(*product.tile)
        for i, j in tn.tiles(*c_tiles.shape):
            acc = product.summed(i, j, 0, product.steps)
            tn.store(c_tiles[i, j], acc.to(c.dtype))


class Product:
    """a @ b.T, in tiles."""

    def __init__(self, plan: tn.Schedule, a: tn.View, b: tn.View) -> None:
        bm, bn, bk = plan.tile
        self.plan, self.tile = plan, (bm, bn)
        self.a_tiles, self.b_tiles = a.tiled(bm, bk), b.tiled(bn, bk)
        self.steps = self.a_tiles.shape[1]

    def summed(self, i: tn.Index, j: tn.Index, start: tn.Index, stop: tn.Index) -> tn.Tile:
        """Tile (i, j) of the result, summed over a range of the steps along k. Loads past an edge give zeros."""
        a_tiles, b_tiles = self.a_tiles, self.b_tiles
        acc = tn.var(tn.zeros(self.tile, tn.f32))
        for step in tn.loop(start, stop):
            acc += tn.load(a_tiles[i, step]) @ tn.load(b_tiles[j, step]).T
        return acc


def _split_k(product: Product, c: tn.View, parts: tn.View) -> None:
    splits = parts.shape[0]
    tn.require(splits > 0, "size=split needs parts")
    steps_per_split = tn.cdiv(product.steps, splits)
    for i, j, split in tn.tiles(*c.tiled(*product.tile).shape, splits):
        start = split * steps_per_split
        acc = product.summed(i, j, start, tn.minimum(start + steps_per_split, product.steps))
        tn.store(parts[split].tiled(*product.tile)[i, j], acc)

    strip = (1, SUM_ELEMENTS)
    m, n = c.shape
    for j, i in tn.tiles(tn.cdiv(n, SUM_ELEMENTS), m, schedule=tn.Schedule()):
        total = tn.var(tn.zeros(strip))
        for several in _unrolled_loop(splits):
            total += sum(tn.load(parts[split].tiled(*strip)[i, j]) for split in several)
        tn.store(c.tiled(*strip)[i, j], total.to(c.dtype))


def _stream_k(product: Product, c: tn.View, scratch: tn.View) -> None:
    plan, (bm, bn) = product.plan, product.tile
    tn.require(bm <= SLOT[0] and bn <= SLOT[1], "a tile must fit a slot of scratch")
    workers = scratch.shape[0] // SLOTS_PER_WORKER
    tn.require(workers > 0, "size=stream needs scratch, with two slots for each multiprocessor")
    c_tiles = c.tiled(bm, bn)
    down, across = c_tiles.shape
    work = tn.StreamK(down, across, product.steps, workers, group=max(plan.group, 1))
    for (item,) in tn.tiles(work.items, schedule=replace(plan, group=0)):  # The items are in bands already.
        piece = work.piece(item)
        acc = product.summed(piece.i, piece.j, piece.start, piece.stop)
        with tn.when(piece.is_whole):
            tn.store(c_tiles[piece.i, piece.j], acc.to(c.dtype))
        with tn.when(piece.is_part):
            tn.store(scratch[piece.slot, :bm, :bn], acc)

    rows = tn.cdiv(SUM_ELEMENTS, bn)
    strip, used = (rows, bn), scratch[: work.slots, :bm]
    for row, tile in tn.tiles(tn.cdiv(bm, rows), work.split_tiles, schedule=tn.Schedule()):
        total = tn.var(tn.zeros(strip))
        for several in _unrolled_loop(work.parts):
            total += sum(tn.load(used[work.slot(tile, part)].tiled(*strip)[row, 0]) for part in several)
        i, j = work.place(tile)
        tn.store(c_tiles[i, j].tiled(*strip)[row, 0], total.to(c.dtype))


def _unrolled_loop(parts: tn.Index) -> Iterator[list[tn.Tile]]:
    """Several parts in each trip, so that their loads do not wait for each other. Those past the last give zeros."""
    for trip in tn.loop(tn.cdiv(parts, LOADS_IN_FLIGHT)):
        yield [trip * LOADS_IN_FLIGHT + offset for offset in range(LOADS_IN_FLIGHT)]
