"""RMS norm and layer norm along rows, each with an optional residual that is added first."""

from typing import Annotated

import turnout as tn
from turnout.kernels.common.optional import optional_dtype
from turnout.kernels.rows.axes import ALIGN, DTYPE, FOR_HIDDEN_SIZES, WARPS, WIDTH, default_shapes, schedule
from turnout.kernels.rows.pieces import Columns, Rows

LONGEST_EARLY_VECTOR = 8192
MOST_BESIDE_VECTORS = 40  # elements of the rows, in each thread

_, WEIGHT_DTYPE = optional_dtype("weight_dtype")
RESIDUAL_AXIS, RESIDUAL_DTYPE = optional_dtype("residual_dtype")
DEFAULT_VARIANTS = [
    shape | {"align": 16, "weight_dtype": shape["dtype"], "residual_dtype": ("none", shape["dtype"])}
    for shape in default_shapes(between=FOR_HIDDEN_SIZES)
]

Vector = Annotated[tn.In, WEIGHT_DTYPE, "n", ALIGN]
ResidualIn = Annotated[tn.In, RESIDUAL_DTYPE, "rows", "n", ALIGN]
ResidualOut = Annotated[tn.Out, RESIDUAL_DTYPE, "rows", "n", ALIGN]


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS)
def rms_norm(
    plan: tn.Schedule,
    x: Annotated[tn.In, DTYPE, "rows", "n", ALIGN],
    out: Annotated[tn.Out, DTYPE, "rows", "n", ALIGN],
    eps: tn.f32,
    weight: Vector = tn.absent,
    residual: ResidualIn = tn.absent,
    summed: ResidualOut = tn.absent,
    *,
    width: Annotated[int, WIDTH],
    warps: Annotated[int, WARPS],
    residual_dtype: Annotated[tn.DType | str, RESIDUAL_AXIS],
) -> None:
    """out = s / sqrt(mean(s * s) + eps) * weight, where s = x + residual. With a residual, `summed` can take s."""
    m, n = x.shape
    has_residual = residual_dtype != "none"
    tn.require(n <= width, f"a row must have at most width={width} elements")
    if not has_residual:
        require_no_residual(residual, summed)

    for (i,) in tn.tiles(tn.cdiv(m, plan.tile[0])):
        rows = Rows(plan.tile, i, x, residual if has_residual else None, width=width)
        weights = Columns(weight, plan.tile[1], fill=1.0, held=_loads_vectors_early(plan, width))
        sum_of_squares = rows.new_sum()
        for j in rows.pieces():
            sum_of_squares += (rows.read(j) ** 2).partial_sum(axis=1)
        rstd = tn.rsqrt(sum_of_squares.total() / n + eps)

        for j in rows.pieces(reverse=True):
            s = rows.read(j)
            rows.write(out, j, s * rstd * weights.read(j))
            if has_residual:
                rows.write(summed, j, s)


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS)
def layer_norm(
    plan: tn.Schedule,
    x: Annotated[tn.In, DTYPE, "rows", "n", ALIGN],
    out: Annotated[tn.Out, DTYPE, "rows", "n", ALIGN],
    eps: tn.f32,
    weight: Vector = tn.absent,
    bias: Vector = tn.absent,
    residual: ResidualIn = tn.absent,
    summed: ResidualOut = tn.absent,
    *,
    width: Annotated[int, WIDTH],
    warps: Annotated[int, WARPS],
    residual_dtype: Annotated[tn.DType | str, RESIDUAL_AXIS],
) -> None:
    """out = (s - mean(s)) / sqrt(var(s) + eps) * weight + bias, where s = x + residual. `summed` can take s.

    One pass gives both the mean and the variance, as var(d) = mean(d * d) - mean(d) ** 2. That cancels badly unless
    mean(d) is small, so d is not s itself but its deviation from a rough mean.
    """
    m, n = x.shape
    has_residual = residual_dtype != "none"
    tn.require(n <= width, f"a row must have at most width={width} elements")
    if not has_residual:
        require_no_residual(residual, summed)

    for (i,) in tn.tiles(tn.cdiv(m, plan.tile[0])):
        rows = Rows(plan.tile, i, x, residual if has_residual else None, width=width)
        weights = Columns(weight, plan.tile[1], fill=1.0, held=_loads_vectors_early(plan, width))
        biases = Columns(bias, plan.tile[1], fill=0.0, held=_loads_vectors_early(plan, width))
        rough_mean = rows.rough_mean()
        sum_of_deviations = rows.new_sum()
        sum_of_squares = rows.new_sum()
        for j in rows.pieces():
            deviations = rows.deviations(j, rough_mean)
            sum_of_deviations += deviations.partial_sum(axis=1)
            sum_of_squares += (deviations * deviations).partial_sum(axis=1)
        mean_deviation, mean_square = rows.means(sum_of_deviations, sum_of_squares)
        mean = rough_mean + mean_deviation
        variance = mean_square - mean_deviation * mean_deviation
        rstd = tn.rsqrt(tn.maximum(variance, 0.0) + eps)  # Rounding can leave the difference just below 0.

        for j in rows.pieces(reverse=True):
            s = rows.read(j)
            normalised = (s - mean) * rstd
            scaled = normalised * weights.read(j)
            rows.write(out, j, scaled + biases.read(j))
            if has_residual:
                rows.write(summed, j, s)


def _loads_vectors_early(plan: tn.Schedule, width: int) -> bool:
    """A call of few rows is little but waits for memory, so it waits for the weight and the rows at the same time.

    That takes registers, which long rows and the threads that hold much of one cannot spare.
    """
    rows, piece_size = plan.tile
    return width <= min(piece_size, LONGEST_EARLY_VECTOR) and rows * piece_size <= MOST_BESIDE_VECTORS * plan.threads


def require_no_residual(*tensors: tn.View) -> None:
    """The variant with no residual neither reads nor writes the tensors that go with one, so it refuses them."""
    for tensor in tensors:
        tn.require(
            ~tn.given(tensor), 'residual_dtype="none" would ignore the residual and its sum: leave that axis out'
        )
