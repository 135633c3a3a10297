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
    tn.require(x.shape[1] <= width, f"a row must have at most width={width} elements")
    xs, outs, (rows, piece) = x.tiled(*plan.tile), out.tiled(*plan.tile), plan.tile
    for (i,) in tn.tiles(xs.shape[0]):
        if piece >= width:
            scores = tn.load(xs[i, 0], fill=-inf).to(tn.f32)
            weights = tn.exp(scores - scores.max(axis=1))
            tn.store(outs[i, 0], (weights * (1 / weights.sum(axis=1))).to(out.dtype))
            continue
        peak, mass = tn.var(tn.full((rows, 1), -inf)), tn.var(tn.zeros((rows, 1)))
        for j in tn.loop(xs.shape[1]):
            scores = tn.load(xs[i, j], fill=-inf).to(tn.f32)
            top = tn.maximum(peak, scores.max(axis=1))
            base = tn.where(top == -inf, 0.0, top)  # Pieces that are all -inf must not compute inf - inf.
            mass.set(mass * tn.exp(peak - base) + tn.exp(scores - base).partial_sum(axis=1))
            peak.set(top)
        share = 1 / mass.total()
        for j in tn.loop(xs.shape[1], reverse=True):  # The last pieces are the likeliest to be in L2 still.
            tn.store(outs[i, j], (tn.exp(tn.load(xs[i, j]).to(tn.f32) - peak) * share).to(out.dtype))
