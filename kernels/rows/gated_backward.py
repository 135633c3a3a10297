"""The gated norm's backward pass. It reads x, z and the output's gradient once, and computes the norm again."""

from dataclasses import replace
from typing import Annotated, Any

import turnout as tn
from turnout.kernels.common.silu import silu, silu_slope
from turnout.kernels.rows import gated
from turnout.kernels.rows.axes import ALIGN, WARP
from turnout.kernels.rows.backward import BIAS, WEIGHT, sum_parts
from turnout.kernels.rows.backward_schedules import LONGEST_PIECE, NORM_WARPS, in_a_block, loading_ahead
from turnout.kernels.rows.gated import BIASED, GATE, WEIGHT_DTYPE, WIDTH, GatedRows, Grouped, GroupedResult, Vectors
from turnout.kernels.rows.pieces import Columns, Rows

# With a third tensor and its sigmoid, the 128 registers that the other norms' 16 warps get are a few too few.
RESIDENT_WARPS = 12


def schedule(arch: tn.Arch, width: int, align: int, dtype: tn.DType, gate: str) -> tn.Schedule:
    """A block that holds its rows walks many of them, and loads the next ones while it works."""
    if align != 16:  # Such rows are shifted in registers, so fewer threads each have more of those.
        return in_a_block(min(width, LONGEST_PIECE // 2))
    plan = in_a_block(min(width, LONGEST_PIECE))
    if width > LONGEST_PIECE:
        return plan
    if plan.threads == NORM_WARPS * WARP:
        plan = replace(plan, warps=(1, NORM_WARPS // 2))
    plan = replace(plan, resident=max(RESIDENT_WARPS * WARP // plan.threads, 1))
    tensors = 2 if gate == "none" else 3
    return loading_ahead(arch, plan, element_bytes=tensors * dtype.bytes)


def _check_inputs(gate: str, biased: bool, groups: int, random: Any) -> dict[str, Any]:
    sizes = {"sums": groups * (2 if biased else 1), "workers": random.integers(1, 4)}
    return gated.check_inputs(gate, biased) | sizes | {"dz": None if gate == "none" else ...}


@tn.kernel(schedule=schedule, default_variants=gated.DEFAULT_VARIANTS, check_inputs=_check_inputs)
def gated_norm_backward(
    plan: tn.Schedule,
    x: Grouped,
    weight: Vectors,
    dout: Grouped,
    dx: GroupedResult,
    dvectors: Annotated[tn.Out, WEIGHT_DTYPE, "sums", "n", ALIGN],
    parts: Annotated[tn.InOut, tn.f32, "sums", "workers", "n", ALIGN],
    eps: tn.f32,
    z: Grouped = tn.absent,
    dz: GroupedResult = tn.absent,
    bias: Vectors = tn.absent,
    *,
    width: Annotated[int, WIDTH],
    gate: Annotated[str, GATE],
    biased: Annotated[bool, BIASED],
) -> None:
    """The gradients of `gated_norm`. With s what the norm takes, dy the gradient of what it gives, and g = dy * weight:

        ds      = (g - s * mean(g * s) * rstd ** 2) * rstd
        dweight = the sum over the rows of dy * s * rstd
        dbias   = the sum over the rows of dy

    `dvectors` has the weight's gradient, a row for each group, and below that the bias's if there is a bias.

    Each group's rows are dealt out to some workers, and each worker leaves its part of the sums in `parts`, which is
    working memory. A second launch adds the parts up, in a fixed order.
    """
    m, groups, _ = x.shape
    tile_rows, piece_size = plan.tile
    workers = parts.shape[1]
    gated.require_fitting_axes(x, z, bias, width, gate, biased)
    tn.require(tn.given(dz) == tn.given(z), "z and dz go together")
    tn.require(workers > 0, "parts needs room for a worker or more")
    vectors = tn.where(tn.given(bias), 2, 1)
    tn.require(dvectors.shape[0] == vectors * groups, "dvectors needs a row for each group of the weight and any bias")
    trips = tn.maximum(tn.cdiv(tn.cdiv(m, tile_rows), tn.maximum(workers, 1)), 1)  # With no rows, the sums are zero.
    is_held = piece_size >= width

    for group, worker in tn.tiles(groups, workers):
        weights = Columns(weight[group], piece_size, fill=0.0, held=False)
        biases = Columns(bias[group], piece_size, fill=0.0, held=False)
        dweight = _ColumnSums(parts[WEIGHT * groups + group, worker], piece_size, is_held)
        if biased:
            dbias = _ColumnSums(parts[BIAS * groups + group, worker], piece_size, is_held)

        for trip in tn.loop(trips):
            i = worker + trip * workers
            rows = GatedRows(plan, i, x[:, group], z[:, group], width, gate)
            douts = Rows(plan.tile, i, dout[:, group], width=width)
            rstd, slope = _statistics(rows, douts, weights, eps)

            for j in douts.pieces(reverse=True):
                s = rows.to_normalise(j)
                dy = rows.gated_after(douts.read(j), j)
                ds = (dy * weights.read(j) - s * slope) * rstd
                dweight.add(j, dy * s * rstd, trip)
                if biased:
                    dbias.add(j, dy, trip)

                if gate == "before":
                    douts.write(dz[:, group], j, ds * rows.x.read(j) * silu_slope(rows.z.read(j)))
                    ds = ds * silu(rows.z.read(j))
                elif gate == "after":
                    y = s * rstd * weights.read(j)
                    if biased:
                        y = y + biases.read(j)
                    douts.write(dz[:, group], j, douts.read(j) * y * silu_slope(rows.z.read(j)))
                douts.write(dx[:, group], j, ds)

        dweight.finish()
        if biased:
            dbias.finish()

    sum_parts(parts, dvectors)


def _statistics(rows: GatedRows, douts: Rows, weights: Columns, eps: tn.Tile) -> tuple[tn.Tile, tn.Tile]:
    """Each row's rstd, and its mean(g * s) * rstd ** 2."""
    sum_of_squares, sum_of_products = douts.new_sum(), douts.new_sum()
    for j in douts.pieces():
        s = rows.to_normalise(j)
        g = rows.gated_after(douts.read(j), j) * weights.read(j)
        sum_of_squares += (s * s).partial_sum(axis=1)
        sum_of_products += (g * s).partial_sum(axis=1)
    mean_square, mean_product = douts.means(sum_of_squares, sum_of_products)
    # A row past the last is all zeros, so with no eps its rstd would be infinite.
    rstd = tn.where(douts.exist(), tn.rsqrt(mean_square + eps), 0.0)
    return rstd, mean_product * rstd * rstd


class _ColumnSums:
    """One worker's part of a sum over the rows. It grows in registers if they hold a row, and otherwise in `part`."""

    def __init__(self, part: tn.View, piece_size: int, is_held: bool) -> None:
        self.pieces = part.tiled(piece_size)
        self.held = tn.var(tn.zeros((1, piece_size))) if is_held else None

    def add(self, j: tn.Index, values: tn.Tile, trip: tn.Index) -> None:
        """Adds the rows of piece j."""
        if self.held is not None:
            self.held += values.partial_sum(axis=0)
            return
        so_far = tn.where(trip > 0, tn.load(self.pieces[j]), 0.0)  # The working memory was not cleared.
        tn.store(self.pieces[j], so_far + values.sum(axis=0)[0])

    def finish(self) -> None:
        if self.held is not None:
            tn.store(self.pieces[0], self.held.total()[0])
