"""Softmax along rows."""

from math import inf
from typing import Annotated

import turnout as tn
from turnout.kernels.rows.axes import ALIGN, DTYPE, PICKED, WARPS, WIDTH, schedule


@tn.kernel(schedule=schedule, default_variants=PICKED)
def softmax(
    plan: tn.Schedule,
    x: Annotated[tn.In, DTYPE, "rows", "n", ALIGN],
    out: Annotated[tn.Out, DTYPE, "rows", "n", ALIGN],
    *,
    width: Annotated[int, WIDTH],
    warps: Annotated[int, WARPS],
) -> None:
    """out = exp(x - max(x)) / sum(exp(x - max(x))) along each row, computed in f32."""
    tn.require(x.shape[1] <= width, f"a row must have at most width={width} elements")
    rows, piece_size = plan.tile
    x_tiles = x.tiled(rows, piece_size)
    out_tiles = out.tiled(rows, piece_size)
    for (i,) in tn.tiles(x_tiles.shape[0]):
        if piece_size >= width:
            _in_one_pass(x_tiles[i, 0], out_tiles, i)
        else:
            _in_two_passes(x_tiles, out_tiles, i, rows)


def _in_one_pass(x: tn.View, out_tiles: tn.Tiling, i: tn.Index) -> None:
    """For rows that fit in registers."""
    scores = tn.load(x, fill=-inf).to(tn.f32)  # Past the row's end, exp(-inf) adds nothing to the sum.
    weights = tn.exp(scores - scores.max(axis=1))
    out = out_tiles[i, 0]
    inverse_sum = 1 / weights.sum(axis=1)
    tn.store(out, (weights * inverse_sum).to(out.dtype))


def _in_two_passes(x_tiles: tn.Tiling, out_tiles: tn.Tiling, i: tn.Index, rows: int) -> None:
    """For longer rows: an online softmax, which corrects its running sum whenever the running maximum rises."""
    pieces = x_tiles.shape[1]
    row_max = tn.var(tn.full((rows, 1), -inf))
    row_sum = tn.var(tn.zeros((rows, 1)))
    for j in tn.loop(pieces):
        scores = tn.load(x_tiles[i, j], fill=-inf).to(tn.f32)
        new_max = tn.maximum(row_max, scores.max(axis=1))
        safe_max = tn.where(new_max == -inf, 0.0, new_max)  # Pieces that are all -inf must not compute inf - inf.
        correction = tn.exp(row_max - safe_max)
        row_sum.set(row_sum * correction + tn.exp(scores - safe_max).partial_sum(axis=1))
        row_max.set(new_max)

    inverse_sum = 1 / row_sum.total()
    for j in tn.loop(pieces, reverse=True):  # The last pieces are the likeliest to be in L2 still.
        out = out_tiles[i, j]
        weights = tn.exp(tn.load(x_tiles[i, j]).to(tn.f32) - row_max)
        tn.store(out, (weights * inverse_sum).to(out.dtype))
