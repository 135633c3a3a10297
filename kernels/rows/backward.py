"""The backward passes of softmax and the norms. Rows up to 8,192 are read once, and longer ones in pieces."""

from typing import Annotated, Any

import turnout as tn
from turnout.kernels.rows.axes import ALIGN, DTYPE, DTYPES, SHAPES
from turnout.kernels.rows.norms import RESIDUAL, RESIDUAL_DTYPE, WEIGHT, Rows, Weights, check_residual

PIECE, STRIP = 8192, (32, 256)
WIDTH = tn.Switch("width", 64, 256, 1024, 2048, 4096, PIECE, max(SHAPES), pick=lambda dx: dx.shape[1])
DEFAULT_NORMS = [
    {"dtype": dtype, "align": 16, "weight_dtype": dtype, "residual_dtype": ("none", dtype), "centred": (False, True)}
    for dtype in DTYPES
]
Matrix = Annotated[tn.In, DTYPE, "rows", "n", ALIGN]
Gradient = Annotated[tn.Out, DTYPE, "rows", "n", ALIGN]


def schedule(width: int) -> tn.Schedule:
    """Each thread holds 16 elements of each tile."""
    piece = min(width, PIECE)
    across = max(piece // 512, 1)
    return tn.Schedule(tile=(max(2048 // piece, 1), piece), warps=(max(4 // across, 1), across))


@tn.kernel(schedule=schedule)
def softmax_backward(
    plan: tn.Schedule, out: Matrix, dout: Matrix, dx: Gradient, *, width: Annotated[int, WIDTH]
) -> None:
    """dx = out * (dout - sum(out * dout))"""
    tn.require(dx.shape[1] <= width, f"a row must have at most width={width} elements")
    for (i,) in tn.tiles(tn.cdiv(dx.shape[0], plan.tile[0])):
        weights, pulls = (Rows(plan, width, i, each, None) for each in (out, dout))
        along = tn.var(tn.zeros((plan.tile[0], 1)))
        for j in weights.pieces():
            along += (weights.read(j) * pulls.read(j)).partial_sum(axis=1)
        mean = along.total()
        for j in weights.pieces(reverse=True):
            tn.store(weights.of(dx, j), (weights.read(j) * (pulls.read(j) - mean)).to(dx.dtype))


@tn.kernel(schedule=schedule, default_variants=DEFAULT_NORMS)
def norm_backward(
    plan: tn.Schedule,
    x: Matrix,
    dout: Matrix,
    dx: Gradient,
    moments: Annotated[tn.InOut, tn.f32, 2, "rows", tn.Strides(align=4)],
    eps: tn.f32,
    weight: Weights = tn.absent,
    residual: Annotated[tn.In, RESIDUAL, "rows", "n", ALIGN] = tn.absent,
    dsummed: Annotated[tn.In, RESIDUAL, "rows", "n", ALIGN] = tn.absent,
    dresidual: Annotated[tn.Out, RESIDUAL, "rows", "n", ALIGN] = tn.absent,
    parts: Annotated[tn.InOut, tn.f32, 2, "parts", "n", ALIGN] = tn.absent,
    dvectors: Annotated[tn.Out, WEIGHT, 2, "n", ALIGN] = tn.absent,
    *,
    width: Annotated[int, WIDTH],
    residual_dtype: Annotated[Any, RESIDUAL_DTYPE],
    centred: bool,
) -> None:
    """The gradients of `layer_norm` if `centred`, or else of `rms_norm`. `moments` and `parts` are working memory.

    `dvectors` takes the weight's and the bias's, summed over the rows in a fixed order.
    """
    count, (m, n), added = plan.tile[0], x.shape, None if residual_dtype == "none" else residual
    tn.require(n <= width, f"a row must have at most width={width} elements")
    tn.require(tn.given(parts) == tn.given(dvectors), "dvectors and parts go together")
    check_residual(residual_dtype, residual, dsummed, dresidual)
    for (i,) in tn.tiles(tn.cdiv(m, count)):
        rows, pulls = Rows(plan, width, i, x, added), Rows(plan, width, i, dout, None)
        drift, squares, pull, along = (tn.var(tn.zeros((count, 1))) for _ in range(4))
        mean = tn.zeros((count, 1))
        if centred:
            rough = rows.rough_mean()
            for j in rows.pieces():
                drift += rows.apart(j, rough).partial_sum(axis=1)
            mean = rough + drift.total() / n
        for j in rows.pieces():
            apart = rows.apart(j, mean)
            weighted = pulls.read(j) * rows.along(weight, j, 1.0)
            squares += (apart * apart).partial_sum(axis=1)
            along += (weighted * apart).partial_sum(axis=1)
            pull += weighted.partial_sum(axis=1)
        scale = tn.rsqrt(squares.total() / n + eps)
        slope, shift = along.total() / n * scale * scale, pull.total() / n if centred else 0.0
        for j in rows.pieces(reverse=True):
            ds = (pulls.read(j) * rows.along(weight, j, 1.0) - shift - (rows.read(j) - mean) * slope) * scale
            ds = ds if added is None else ds + tn.load(rows.of(dsummed, j))
            rows.write(j, dx, ds, dresidual, ds)
        for target, moment in enumerate((mean, scale)):
            tn.store(moments[target].tiled(count)[i], moment[:, 0])

    strips, by_columns = tn.cdiv(n, STRIP[1]), tn.Schedule(tile=STRIP, warps=(8, 1))
    share = tn.cdiv(tn.cdiv(m, STRIP[0]), tn.maximum(parts.shape[1], 1))
    for j, part in tn.tiles(strips, parts.shape[1], schedule=by_columns):
        sums = tn.var(tn.zeros((1, STRIP[1]))), tn.var(tn.zeros((1, STRIP[1])))
        for i in tn.loop(part * share, part * share + share):
            values, pulled = (Rows(by_columns, max(SHAPES), i, *each).read(j) for each in ((x, added), (dout, None)))
            mean, scale = (tn.load(moments[at].tiled(STRIP[0])[i])[:, None] for at in range(2))
            for held, term in zip(sums, (pulled * (values - mean) * scale, pulled)):
                held += term.partial_sum(axis=0)
        for which, held in enumerate(sums):
            tn.store(parts[which, part].tiled(STRIP[1])[j], held.total()[0])

    for j, at in tn.tiles(strips, dvectors.shape[0], schedule=by_columns):
        column = tn.var(tn.zeros((1, STRIP[1])))
        for i in tn.loop(tn.cdiv(parts.shape[1], STRIP[0])):
            column += tn.load(parts[at].tiled(*STRIP)[i, j]).partial_sum(axis=0)
        tn.store(dvectors[at].tiled(STRIP[1])[j], column.total()[0].to(dvectors.dtype))
