"""The backward passes of softmax and the norms. Rows up to 8,192 are read once, and longer ones in pieces."""

from typing import Annotated

import turnout as tn
from turnout.kernels.rows.axes import ALIGN, DTYPE, DTYPES, LEAST_WARPS, SHAPES, WARP
from turnout.kernels.rows.norms import (
    RESIDUAL_AXIS,
    WEIGHT_DTYPE,
    ResidualIn,
    ResidualOut,
    Vector,
    require_no_residual,
)
from turnout.kernels.rows.pieces import Rows

LONGEST_PIECE = 8192
LONGEST_ROW = max(SHAPES)
PER_THREAD = 16  # elements of each tile
WIDTH = tn.Switch("width", 64, 256, 1024, 2048, 4096, LONGEST_PIECE, LONGEST_ROW, pick=lambda dx: dx.shape[1])
DEFAULT_NORMS = [
    {"dtype": dtype, "align": 16, "weight_dtype": dtype, "residual_dtype": ("none", dtype), "centred": (False, True)}
    for dtype in DTYPES
]

# The weight's and the bias's gradients are sums down the columns, which blocks take in strips.
STRIP_ROWS, STRIP_COLUMNS = 32, 256
STRIP_SCHEDULE = tn.Schedule(tile=(STRIP_ROWS, STRIP_COLUMNS), warps=(8, 1))

MEAN, RSTD = 0, 1  # the rows of `moments`
WEIGHT, BIAS = 0, 1  # the rows of `parts` and `dvectors`

Matrix = Annotated[tn.In, DTYPE, "rows", "n", ALIGN]
Gradient = Annotated[tn.Out, DTYPE, "rows", "n", ALIGN]


def schedule(width: int) -> tn.Schedule:
    """A tile is one piece of a long row, or as many short rows as give each of four warps its share."""
    piece_size = min(width, LONGEST_PIECE)
    per_warp = WARP * PER_THREAD
    warps_along_row = max(piece_size // per_warp, 1)
    rows = max(LEAST_WARPS * per_warp // piece_size, 1)
    return tn.Schedule(tile=(rows, piece_size), warps=(max(LEAST_WARPS // warps_along_row, 1), warps_along_row))


@tn.kernel(schedule=schedule)
def softmax_backward(
    plan: tn.Schedule, out: Matrix, dout: Matrix, dx: Gradient, *, width: Annotated[int, WIDTH]
) -> None:
    """dx = out * (dout - sum(out * dout)) along each row, where `out` is the softmax and `dout` its gradient."""
    m, n = dx.shape
    tn.require(n <= width, f"a row must have at most width={width} elements")
    for (i,) in tn.tiles(tn.cdiv(m, plan.tile[0])):
        out_rows = Rows(plan.tile, i, out, width=width)
        dout_rows = Rows(plan.tile, i, dout, width=width)
        dot = out_rows.new_sum()
        for j in out_rows.pieces():
            dot += (out_rows.read(j) * dout_rows.read(j)).partial_sum(axis=1)
        delta = dot.total()
        for j in out_rows.pieces(reverse=True):
            target = out_rows.piece_of(dx, j)
            gradient = out_rows.read(j) * (dout_rows.read(j) - delta)
            tn.store(target, gradient.to(dx.dtype))


@tn.kernel(schedule=schedule, default_variants=DEFAULT_NORMS)
def norm_backward(
    plan: tn.Schedule,
    x: Matrix,
    dout: Matrix,
    dx: Gradient,
    moments: Annotated[tn.InOut, tn.f32, 2, "rows", tn.Strides(align=4)],
    eps: tn.f32,
    weight: Vector = tn.absent,
    residual: ResidualIn = tn.absent,
    dsummed: ResidualIn = tn.absent,
    dresidual: ResidualOut = tn.absent,
    parts: Annotated[tn.InOut, tn.f32, 2, "parts", "n", ALIGN] = tn.absent,
    dvectors: Annotated[tn.Out, WEIGHT_DTYPE, 2, "n", ALIGN] = tn.absent,
    *,
    width: Annotated[int, WIDTH],
    residual_dtype: Annotated[tn.DType | str, RESIDUAL_AXIS],
    centred: bool,
) -> None:
    """The gradients of `layer_norm` if `centred`, or else of `rms_norm`.

    With s = x + residual, its normalised form s_hat = (s - mean) * rstd, and g = dout * weight:

        dx = dresidual = (g - mean(g) - s_hat * mean(g * s_hat)) * rstd + dsummed
        dvectors[0]    = the sum over the rows of dout * s_hat         the weight's gradient
        dvectors[1]    = the sum over the rows of dout                 the bias's

    For `rms_norm`, the mean and mean(g) are left out. The first launch gives dx, and keeps each row's mean and rstd in
    `moments`. Two more sum the columns through `parts`, in a fixed order. Those two tensors are working memory.
    """
    m, n = x.shape
    has_residual = residual_dtype != "none"
    added = residual if has_residual else None
    tn.require(n <= width, f"a row must have at most width={width} elements")
    tn.require(tn.given(parts) == tn.given(dvectors), "dvectors and parts go together")
    if not has_residual:
        require_no_residual(residual, dsummed, dresidual)

    for (i,) in tn.tiles(tn.cdiv(m, plan.tile[0])):
        rows = Rows(plan.tile, i, x, added, width=width)
        dout_rows = Rows(plan.tile, i, dout, width=width)
        mean = _mean(rows) if centred else tn.zeros((rows.count, 1))

        sum_of_squares = rows.new_sum()
        sum_of_g = rows.new_sum()
        sum_of_products = rows.new_sum()
        for j in rows.pieces():
            deviations = rows.deviations(j, mean)
            g = dout_rows.read(j) * rows.read_vector(weight, j, fill=1.0)
            sum_of_squares += (deviations * deviations).partial_sum(axis=1)
            sum_of_products += (g * deviations).partial_sum(axis=1)
            sum_of_g += g.partial_sum(axis=1)
        rstd = tn.rsqrt(sum_of_squares.total() / n + eps)
        slope = sum_of_products.total() / n * rstd * rstd  # s_hat * mean(g * s_hat) is (s - mean) * slope.
        mean_of_g = sum_of_g.total() / n if centred else 0.0

        for j in rows.pieces(reverse=True):
            g = dout_rows.read(j) * rows.read_vector(weight, j, fill=1.0)
            ds = (g - mean_of_g - (rows.read(j) - mean) * slope) * rstd
            if has_residual:
                ds = ds + tn.load(rows.piece_of(dsummed, j))
            rows.write(dx, j, ds)
            if has_residual:
                rows.write(dresidual, j, ds)
        tn.store(moments[MEAN].tiled(rows.count)[i], mean[:, 0])
        tn.store(moments[RSTD].tiled(rows.count)[i], rstd[:, 0])

    strips = tn.cdiv(n, STRIP_COLUMNS)
    _sum_columns_in_parts(x, added, dout, moments, parts, strips)
    _sum_parts(parts, dvectors, strips)


def _mean(rows: Rows) -> tn.Tile:
    """Each row's mean, summed about a rough one as the forward pass does."""
    rough_mean = rows.rough_mean()
    sum_of_deviations = rows.new_sum()
    for j in rows.pieces():
        sum_of_deviations += rows.deviations(j, rough_mean).partial_sum(axis=1)
    return rough_mean + sum_of_deviations.total() / rows.x.shape[1]


def _sum_columns_in_parts(
    x: tn.View, residual: tn.View | None, dout: tn.View, moments: tn.View, parts: tn.View, strips: tn.Index
) -> None:
    """The second launch. The rows are cut into parts, and a block sums one part of one strip of columns."""
    part_count = parts.shape[1]
    tiles_per_part = tn.cdiv(tn.cdiv(x.shape[0], STRIP_ROWS), tn.maximum(part_count, 1))
    for j, part in tn.tiles(strips, part_count, schedule=STRIP_SCHEDULE):
        dweight = tn.var(tn.zeros((1, STRIP_COLUMNS)))
        dbias = tn.var(tn.zeros((1, STRIP_COLUMNS)))
        first = part * tiles_per_part
        for i in tn.loop(first, first + tiles_per_part):
            s = Rows(STRIP_SCHEDULE.tile, i, x, residual, width=LONGEST_ROW).read(j)
            dout_tile = Rows(STRIP_SCHEDULE.tile, i, dout, width=LONGEST_ROW).read(j)
            mean = tn.load(moments[MEAN].tiled(STRIP_ROWS)[i])[:, None]
            rstd = tn.load(moments[RSTD].tiled(STRIP_ROWS)[i])[:, None]
            dweight += (dout_tile * (s - mean) * rstd).partial_sum(axis=0)
            dbias += dout_tile.partial_sum(axis=0)
        tn.store(parts[WEIGHT, part].tiled(STRIP_COLUMNS)[j], dweight.total()[0])
        tn.store(parts[BIAS, part].tiled(STRIP_COLUMNS)[j], dbias.total()[0])


def _sum_parts(parts: tn.View, dvectors: tn.View, strips: tn.Index) -> None:
    """The third launch. A block adds up the parts of one strip, for the weight or for the bias."""
    for j, vector in tn.tiles(strips, dvectors.shape[0], schedule=STRIP_SCHEDULE):
        sums = tn.var(tn.zeros((1, STRIP_COLUMNS)))
        for i in tn.loop(tn.cdiv(parts.shape[1], STRIP_ROWS)):
            sums += tn.load(parts[vector].tiled(STRIP_ROWS, STRIP_COLUMNS)[i, j]).partial_sum(axis=0)
        tn.store(dvectors[vector].tiled(STRIP_COLUMNS)[j], sums.total()[0].to(dvectors.dtype))
