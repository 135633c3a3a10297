"""The backward passes of softmax and the norms. Rows that fit in registers are read once, and longer ones in pieces."""

from typing import Annotated, NamedTuple

import turnout as tn
from turnout.kernels.rows.axes import ALIGN, ALIGNMENT, ANY_LENGTH, DTYPE
from turnout.kernels.rows.backward_schedules import (
    DEFAULT_NORMS,
    DEFAULT_SOFTMAXES,
    WIDTH,
    norm_schedule,
    softmax_schedule,
)
from turnout.kernels.rows.norms import (
    RESIDUAL_AXIS,
    WEIGHT_DTYPE,
    ResidualIn,
    ResidualOut,
    Vector,
    require_no_residual,
)
from turnout.kernels.rows.pieces import Columns, Rows, from_a_sector

# Where rows are not held, a launch of its own sums the columns, which blocks take in strips.
STRIP_ROWS, STRIP_COLUMNS = 32, 256
STRIP_SCHEDULE = tn.Schedule(tile=(STRIP_ROWS, STRIP_COLUMNS), warps=(8, 1))
# The parts are few, so their strips are narrow, and a block has most of its loads in flight at once.
PARTS_SCHEDULE = tn.Schedule(tile=(256, 32), warps=(8, 1))

WORKERS_WITH_NO_PARTS = 528  # four for each multiprocessor of an H100, which holds up to so many

MEAN, RSTD = 0, 1  # the rows of `moments`
WEIGHT, BIAS = 0, 1  # the rows of `parts` and `dvectors`

Matrix = Annotated[tn.In, DTYPE, "rows", "n", ALIGN]
Gradient = Annotated[tn.Out, DTYPE, "rows", "n", ALIGN]


@tn.kernel(schedule=softmax_schedule, default_variants=DEFAULT_SOFTMAXES)
def softmax_backward(
    plan: tn.Schedule,
    out: Matrix,
    dout: Matrix,
    dx: Gradient,
    *,
    width: Annotated[int, WIDTH],
    align: Annotated[int, ALIGNMENT],
) -> None:
    """dx = out * (dout - sum(out * dout)) along each row, where `out` is the softmax and `dout` its gradient."""
    m, n = dx.shape
    tn.require(n <= width, f"a row must have at most width={width} elements")
    for (i,) in tn.tiles(tn.cdiv(m, plan.tile[0])):
        outs, douts, dxs = from_a_sector(plan.tile, i, align, out, dout, dx)
        out_rows = Rows(plan.tile, i, outs, width=width)
        dout_rows = Rows(plan.tile, i, douts, width=width)
        dot = out_rows.new_sum()
        for j in out_rows.pieces():
            dot += (out_rows.read(j) * dout_rows.read(j)).partial_sum(axis=1)
        delta = dot.total()
        for j in out_rows.pieces(reverse=True):
            out_rows.write(dxs, j, out_rows.read(j) * (dout_rows.read(j) - delta))


class RowStatistics(NamedTuple):
    """What a norm's gradient needs to know of each row."""

    mean: tn.Tile
    rstd: tn.Tile
    mean_of_g: tn.Tile
    slope: tn.Tile
    """s_hat * mean(g * s_hat) is (s - mean) * slope."""


@tn.kernel(schedule=norm_schedule, default_variants=DEFAULT_NORMS)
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
    parts: Annotated[tn.InOut, tn.f32, "vectors", "parts", "n", ALIGN] = tn.absent,
    dvectors: Annotated[tn.Out, WEIGHT_DTYPE, "vectors", "n", ALIGN] = tn.absent,
    *,
    width: Annotated[int, WIDTH],
    residual_dtype: Annotated[tn.DType | str, RESIDUAL_AXIS],
    centred: bool,
) -> None:
    """The gradients of `layer_norm` if `centred`, or else of `rms_norm`.

    With s = x + residual, its normalised form s_hat = (s - mean) * rstd, and g = dout * weight:

        dx = dresidual = (g - mean(g) - s_hat * mean(g * s_hat)) * rstd + dsummed
        dvectors[0]    = the sum over the rows of dout * s_hat         the weight's gradient
        dvectors[1]    = the sum over the rows of dout                 the bias's, if there is a row for it

    For `rms_norm`, the mean and mean(g) are left out. The rows are dealt out to one worker for each of `parts`. It
    reads them once, and sums the columns in its registers. A second launch adds the parts up, in a fixed order.

    A row that is too long for registers is read twice for dx, and again for the columns' sums, by a launch that has
    each row's mean and rstd from `moments`. That tensor and `parts` are working memory.
    """
    m, n = x.shape
    tile_rows, piece_size = plan.tile
    row_tiles = tn.cdiv(m, tile_rows)
    has_residual = residual_dtype != "none"
    added = residual if has_residual else None
    tn.require(n <= width, f"a row must have at most width={width} elements")
    tn.require(tn.given(parts) == tn.given(dvectors), "dvectors and parts go together")
    tn.require(dvectors.shape[0] <= 2, "dvectors has a row for the weight, and at most one more, for the bias")
    if not has_residual:
        require_no_residual(residual, dsummed, dresidual)

    def write_dx(rows: Rows, dout_rows: Rows, weights: Columns) -> RowStatistics:
        statistics = _statistics(rows, dout_rows, weights, eps, centred)
        mean, rstd, mean_of_g, slope = statistics
        for j in rows.pieces(reverse=True):
            g = dout_rows.read(j) * weights.read(j)
            ds = (g - mean_of_g - (rows.read(j) - mean) * slope) * rstd
            if has_residual:
                ds = ds + tn.load(rows.piece_of(dsummed, j))
                rows.write(dresidual, j, ds)
            rows.write(dx, j, ds)
        return statistics

    if piece_size >= width:
        workers = tn.where(tn.given(parts), parts.shape[1], tn.minimum(row_tiles, WORKERS_WITH_NO_PARTS))
        trips = tn.cdiv(row_tiles, tn.maximum(workers, 1))
        # Registers have room for the weight if only two tensors are read, from shared memory. Otherwise L1 holds it.
        has_room = plan.depth != 1 and plan.blocks == 1 and not has_residual
        for (worker,) in tn.tiles(workers):
            weights = Columns(weight, piece_size, fill=1.0, held=has_room)
            dweight = tn.var(tn.zeros((1, piece_size)))
            dbias = tn.var(tn.zeros((1, piece_size)))
            for trip in tn.loop(trips):
                i = worker + trip * workers
                rows = Rows(plan.tile, i, x, added, width=width)
                dout_rows = Rows(plan.tile, i, dout, width=width)
                mean, rstd, _, _ = write_dx(rows, dout_rows, weights)
                # A row past the last is all zeros, so with no eps its rstd is infinite.
                s_hat = (rows.read(0) - mean) * tn.where(rows.exist(), rstd, 0.0)
                dweight += (dout_rows.read(0) * s_hat).partial_sum(axis=0)
                dbias += dout_rows.read(0).partial_sum(axis=0)
            _store_part(parts, worker, 0, dweight, dbias)
    else:
        for (i,) in tn.tiles(row_tiles):
            weights = Columns(weight, piece_size, fill=1.0, held=False)
            rows = Rows(plan.tile, i, x, added, width=width)
            mean, rstd, _, _ = write_dx(rows, Rows(plan.tile, i, dout, width=width), weights)
            tn.store(moments[MEAN].tiled(tile_rows)[i], mean[:, 0])
            tn.store(moments[RSTD].tiled(tile_rows)[i], rstd[:, 0])
        _sum_columns_in_parts(x, added, dout, moments, parts)
    sum_parts(parts, dvectors)


def _statistics(rows: Rows, dout_rows: Rows, weights: Columns, eps: tn.Tile, centred: bool) -> RowStatistics:
    """All in one pass. If `centred`, the sums are of deviations from a rough mean, as in the forward kernel."""
    zeros = tn.zeros((rows.count, 1))
    rough_mean = rows.rough_mean() if centred else zeros
    sum_of_squares, sum_of_products, sum_of_deviations, sum_of_g = (rows.new_sum() for _ in range(4))
    for j in rows.pieces():
        deviations = rows.deviations(j, rough_mean) if centred else rows.read(j)
        g = dout_rows.read(j) * weights.read(j)
        sum_of_squares += (deviations * deviations).partial_sum(axis=1)
        sum_of_products += (g * deviations).partial_sum(axis=1)
        sum_of_deviations += deviations.partial_sum(axis=1)
        sum_of_g += g.partial_sum(axis=1)

    if not centred:
        mean_square, mean_product = rows.means(sum_of_squares, sum_of_products)
        rstd = tn.rsqrt(mean_square + eps)
        return RowStatistics(zeros, rstd, zeros, mean_product * rstd * rstd)
    sums = sum_of_squares, sum_of_products, sum_of_deviations, sum_of_g
    mean_square, mean_product, mean_deviation, mean_of_g = rows.means(*sums)
    variance = mean_square - mean_deviation * mean_deviation
    covariance = mean_product - mean_deviation * mean_of_g
    rstd = tn.rsqrt(tn.maximum(variance, 0.0) + eps)  # Rounding can leave the difference just below 0.
    return RowStatistics(rough_mean + mean_deviation, rstd, mean_of_g, covariance * rstd * rstd)


def _store_part(parts: tn.View, part: tn.Index, j: tn.Index, dweight: tn.Tile, dbias: tn.Tile) -> None:
    """Totals the partial sums of strip j of the columns. If `parts` has no row for the bias, that store is dropped."""
    for vector, sums in ((WEIGHT, dweight), (BIAS, dbias)):
        tn.store(parts[vector, part].tiled(sums.shape[1])[j], sums.total()[0])


def _sum_columns_in_parts(
    x: tn.View, residual: tn.View | None, dout: tn.View, moments: tn.View, parts: tn.View
) -> None:
    """For rows that are not held. They are cut into parts, and a block sums one part of one strip of columns."""
    m, n = x.shape
    part_count = parts.shape[1]
    tiles_per_part = tn.cdiv(tn.cdiv(m, STRIP_ROWS), tn.maximum(part_count, 1))
    for j, part in tn.tiles(tn.cdiv(n, STRIP_COLUMNS), part_count, schedule=STRIP_SCHEDULE):
        dweight = tn.var(tn.zeros((1, STRIP_COLUMNS)))
        dbias = tn.var(tn.zeros((1, STRIP_COLUMNS)))
        first = part * tiles_per_part
        for i in tn.loop(first, first + tiles_per_part):
            s = Rows(STRIP_SCHEDULE.tile, i, x, residual, width=ANY_LENGTH).read(j)
            dout_tile = Rows(STRIP_SCHEDULE.tile, i, dout, width=ANY_LENGTH).read(j)
            mean = tn.load(moments[MEAN].tiled(STRIP_ROWS)[i])[:, None]
            rstd = tn.load(moments[RSTD].tiled(STRIP_ROWS)[i])[:, None]
            dweight += (dout_tile * (s - mean) * rstd).partial_sum(axis=0)
            dbias += dout_tile.partial_sum(axis=0)
        _store_part(parts, part, j, dweight, dbias)


def sum_parts(parts: tn.View, dvectors: tn.View) -> None:
    """The last launch. A block adds up the parts of one strip of columns, for the weight or for the bias."""
    count, columns = PARTS_SCHEDULE.tile
    vectors, n = dvectors.shape
    for j, vector in tn.tiles(tn.cdiv(n, columns), vectors, schedule=PARTS_SCHEDULE):
        sums = tn.var(tn.zeros((1, columns)))
        for i in tn.loop(tn.cdiv(parts.shape[1], count)):
            sums += tn.load(parts[vector].tiled(count, columns)[i, j]).partial_sum(axis=0)
        tn.store(dvectors[vector].tiled(columns)[j], sums.total()[0].to(dvectors.dtype))
