"""Softmax along rows."""

from functools import reduce
from math import inf
from typing import Annotated

import turnout as tn
from turnout.kernels.rows import axes
from turnout.kernels.rows.axes import ALIGN, ALIGNMENT, DTYPE, WARPS, WIDTH, schedule
from turnout.kernels.rows.pieces import from_a_sector

STRIPES = 4  # of a piece. They share one correction of the running sums, which costs as much as a stripe does.
DEFAULT_VARIANTS = [
    *axes.default_shapes(between=axes.FOR_VOCABULARIES),
    {
        "arch": "sm90",
        "width": [width for width in axes.SHAPES if axes.few_rows(tn.sm90, width)],
        "warps": axes.SPREAD_WARPS,
    },
]


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS)
def softmax(
    plan: tn.Schedule,
    x: Annotated[tn.In, DTYPE, "rows", "n", ALIGN],
    out: Annotated[tn.Out, DTYPE, "rows", "n", ALIGN],
    *,
    width: Annotated[int, WIDTH],
    warps: Annotated[int, WARPS],
    align: Annotated[int, ALIGNMENT],
) -> None:
    """out = exp(x - max(x)) / sum(exp(x - max(x))) along each row, computed in f32."""
    tn.require(x.shape[1] <= width, f"a row must have at most width={width} elements")
    rows, piece_size = plan.tile
    x_tiles = x.tiled(rows, piece_size)
    out_tiles = out.tiled(rows, piece_size)
    for (i,) in tn.tiles(x_tiles.shape[0]):
        if piece_size >= width:
            scores, results = from_a_sector(plan.tile, i, align, x, out)
            _in_one_pass(scores.tiled(rows, piece_size)[i, 0], results.tiled(rows, piece_size)[i, 0])
        else:
            row_max, row_sum = _maxima_and_sums(x, i, plan.tile)
            for j in tn.loop(x_tiles.shape[1], reverse=True):  # The last pieces are the likeliest to be in L2 still.
                _normalise(x_tiles[i, j], out_tiles[i, j], row_max, row_sum)


def _in_one_pass(x: tn.View, out: tn.View) -> None:
    """For rows that fit in registers."""
    scores = tn.load(x, fill=-inf).to(tn.f32)  # Past the row's end, exp(-inf) adds nothing to the sum.
    weights = tn.exp(scores - scores.max(axis=1))
    inverse_sum = 1 / weights.sum(axis=1)
    tn.store(out, (weights * inverse_sum).to(out.dtype))


def _maxima_and_sums(x: tn.View, i: tn.Index, tile: tuple[int, ...]) -> tuple[tn.Tile, tn.Tile]:
    """The first pass over longer rows: an online softmax, which corrects a running sum whenever its maximum rises.

    Each column of a stripe keeps a maximum and a sum of its own, so no thread waits for another until the end.
    """
    rows, piece_size = tile
    shape = (rows, tn.cdiv(piece_size, STRIPES))
    stripes = x.tiled(*shape)
    maxima = tn.var(tn.full(shape, -inf))
    sums = tn.var(tn.zeros(shape))
    for j in tn.loop(tn.cdiv(stripes.shape[1], STRIPES)):
        scores = [tn.load(stripes[i, j * STRIPES + k], fill=-inf).to(tn.f32) for k in range(STRIPES)]
        new_maxima = reduce(tn.maximum, scores, maxima.copy())
        shift = _finite(new_maxima)
        sums.set(sums * tn.exp(maxima - shift) + sum(tn.exp(stripe - shift) for stripe in scores))
        maxima.set(new_maxima)
    return _merged(maxima, sums)


def _merged(maxima: tn.Tile, sums: tn.Tile) -> tuple[tn.Tile, tn.Tile]:
    """Each row's maximum and sum, from those of its parts."""
    row_max = maxima.max(axis=1)
    return row_max, (sums * tn.exp(maxima - _finite(row_max))).sum(axis=1)


def _finite(maxima: tn.Tile) -> tn.Tile:
    """What to subtract from scores. Those that are all -inf must not compute inf - inf."""
    return tn.where(maxima == -inf, 0.0, maxima)


def _normalise(x: tn.View, out: tn.View, row_max: tn.Tile, row_sum: tn.Tile) -> None:
    inverse_sum = 1 / row_sum
    weights = tn.exp(tn.load(x).to(tn.f32) - row_max)
    tn.store(out, (weights * inverse_sum).to(out.dtype))
