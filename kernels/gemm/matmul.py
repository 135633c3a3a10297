"""Matrix multiplication, with each operand row-major or column-major.

The kernel says only what is computed. Shared memory, pipelining and the choice of instructions follow from the
schedule, in `schedules.py`.
"""

from typing import Annotated

import turnout as tn
from turnout.kernels.gemm.schedules import DEFAULT_VARIANTS, SIZE, schedule

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16)
A_MAJOR = tn.Strides(unit=tn.Switch("a_major", "k", "m"))  # which dimension is contiguous
B_MAJOR = tn.Strides(unit=tn.Switch("b_major", "k", "n"))

SUM_COLUMNS = 512  # what a block adds up at a time, after a split
LOADS_IN_FLIGHT = 8


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS)
def gemm(
    plan: tn.Schedule,
    a: Annotated[tn.In, DTYPE, "m", "k", A_MAJOR],
    b: Annotated[tn.In, DTYPE, "n", "k", B_MAJOR],
    c: Annotated[tn.Out, DTYPE, "m", "n"],
    parts: Annotated[tn.InOut, tn.f32, "splits", "m", "n"] = tn.absent,
    *,
    size: Annotated[str, SIZE],
) -> None:
    """c = a @ b.T, accumulated in f32.

    A block computes one tile of c. If c has too few tiles to fill the card, give `parts` as working memory for
    split-K: several blocks then each take a share of k, and a second launch adds up their results.
    """
    bm, bn, bk = plan.tile
    a_tiles = a.tiled(bm, bk)
    b_tiles = b.tiled(bn, bk)
    c_tiles = c.tiled(bm, bn)
    steps = a_tiles.shape[1]

    def product(i: tn.Index, j: tn.Index, start: tn.Index, stop: tn.Index) -> tn.Tile:
        """Tile (i, j) of the result, summed over a range of the steps along k. Loads past an edge give zeros."""
        acc = tn.var(tn.zeros((bm, bn), tn.f32))
        for step in tn.loop(start, stop):
            acc += tn.load(a_tiles[i, step]) @ tn.load(b_tiles[j, step]).T
        return acc

    if size != "split":
        for i, j in tn.tiles(*c_tiles.shape):
            acc = product(i, j, 0, steps)
            tn.store(c_tiles[i, j], acc.to(c.dtype))
        return

    splits = parts.shape[0]
    tn.require(splits > 0, "size=split needs parts")
    steps_per_split = tn.cdiv(steps, splits)
    for i, j, split in tn.tiles(*c_tiles.shape, splits):
        start = split * steps_per_split
        acc = product(i, j, start, tn.minimum(start + steps_per_split, steps))
        tn.store(parts[split].tiled(bm, bn)[i, j], acc)
    _sum_parts(parts, c)


def _sum_parts(parts: tn.View, c: tn.View) -> None:
    """The second launch of split-K. It adds in a fixed order, so the result is the same on every run."""
    m, n = c.shape
    for j, i in tn.tiles(tn.cdiv(n, SUM_COLUMNS), m, schedule=tn.Schedule()):
        total = tn.var(tn.zeros((1, SUM_COLUMNS)))
        for trip in tn.loop(tn.cdiv(parts.shape[0], LOADS_IN_FLIGHT)):
            # Python's `range` unrolls, so these loads do not wait for each other. Parts past the last give zeros.
            splits = (trip * LOADS_IN_FLIGHT + offset for offset in range(LOADS_IN_FLIGHT))
            total += sum(tn.load(parts[split].tiled(1, SUM_COLUMNS)[i, j]) for split in splits)
        tn.store(c.tiled(1, SUM_COLUMNS)[i, j], total.to(c.dtype))
