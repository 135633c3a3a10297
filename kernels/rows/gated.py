"""The gated RMS norm of a Mamba-2 layer. A row's channels fall into groups, and each group is normalised by itself."""

from itertools import pairwise
from typing import Annotated, Any

import turnout as tn
from turnout.kernels.common.silu import silu
from turnout.kernels.rows.axes import ALIGN, ANY_LENGTH, DTYPE, DTYPES, HALVES
from turnout.kernels.rows.backward_schedules import LONGEST_PIECE, in_a_block
from turnout.kernels.rows.pieces import Columns, Rows

WIDTHS = (64, 128, 256, 512, 768, 1024, 1536, 2048, 3072, 4096, 5120, 6144, 7168, LONGEST_PIECE, ANY_LENGTH)
WIDTH = tn.Switch("width", *WIDTHS, pick=lambda x: x.shape[2], fallback=dict(pairwise(WIDTHS)))
WEIGHT_DTYPE = tn.Switch("weight_dtype", *DTYPES)  # of the bias too
GATE = tn.Switch("gate", "none", "before", "after")  # when the gate is applied, relative to the norm
BIASED = tn.Flag("biased", pick=lambda bias: tn.given(bias), fallback={False: True})


def _default_variants(dtype: tn.DType) -> list[dict[str, Any]]:
    """Mamba-2's models gate before the norm, and have no bias."""
    usual = {"dtype": dtype, "weight_dtype": dtype, "align": 16, "gate": "before"}
    on_every_card = usual | {"width": (512, 1024, 2048, 4096, LONGEST_PIECE, ANY_LENGTH)}
    return [on_every_card, usual | {"arch": "sm90", "width": (1536, 3072, 5120)}]


DEFAULT_VARIANTS = [each for dtype in HALVES for each in _default_variants(dtype)]

Grouped = Annotated[tn.In, DTYPE, "rows", "groups", "n", ALIGN]
GroupedResult = Annotated[tn.Out, DTYPE, "rows", "groups", "n", ALIGN]
Vectors = Annotated[tn.In, WEIGHT_DTYPE, "groups", "n", ALIGN]


def check_inputs(gate: str, biased: bool) -> dict[str, Any]:
    return {"z": None if gate == "none" else ..., "bias": ... if biased else None}


def schedule(width: int) -> tn.Schedule:
    return in_a_block(width)


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS, check_inputs=check_inputs)
def gated_norm(
    plan: tn.Schedule,
    x: Grouped,
    weight: Vectors,
    out: GroupedResult,
    eps: tn.f32,
    z: Grouped = tn.absent,
    bias: Vectors = tn.absent,
    *,
    width: Annotated[int, WIDTH],
    gate: Annotated[str, GATE],
    biased: Annotated[bool, BIASED],
) -> None:
    """With norm(s) = s / sqrt(mean(s * s) + eps) * weight + bias, where the mean is over one group of one row:

    gate="before"    out = norm(x * silu(z))
    gate="after"     out = norm(x) * silu(z)
    gate="none"      out = norm(x)
    """
    m, groups, n = x.shape
    tile_rows, piece_size = plan.tile
    require_fitting_axes(x, z, bias, width, gate, biased)

    for group, i in tn.tiles(groups, tn.cdiv(m, tile_rows)):
        rows = GatedRows(plan, i, x[:, group], z[:, group], width, gate)
        weights = Columns(weight[group], piece_size, fill=0.0, held=piece_size >= width)
        biases = Columns(bias[group], piece_size, fill=0.0, held=False)
        sum_of_squares = rows.x.new_sum()
        for j in rows.x.pieces():
            sum_of_squares += (rows.to_normalise(j) ** 2).partial_sum(axis=1)
        rstd = tn.rsqrt(sum_of_squares.total() / n + eps)

        for j in rows.x.pieces(reverse=True):
            y = rows.to_normalise(j) * rstd * weights.read(j)
            if biased:
                y = y + biases.read(j)
            rows.x.write(out[:, group], j, rows.gated_after(y, j))


class GatedRows:
    """One group of the rows of work item `i`, and their gates."""

    def __init__(self, plan: tn.Schedule, i: tn.Index, x: tn.View, z: tn.View, width: int, gate: str) -> None:
        self.gate = gate
        self.x = Rows(plan.tile, i, x, width=width)
        if gate != "none":
            self.z = Rows(plan.tile, i, z, width=width)

    def to_normalise(self, j: tn.Index) -> tn.Tile:
        """Piece j of what the norm takes."""
        return self.x.read(j) * silu(self.z.read(j)) if self.gate == "before" else self.x.read(j)

    def gated_after(self, values: tn.Tile, j: tn.Index) -> tn.Tile:
        """`values`, times piece j of the gate if that comes after the norm."""
        return values * silu(self.z.read(j)) if self.gate == "after" else values


def require_fitting_axes(x: tn.View, z: tn.View, bias: tn.View, width: int, gate: str, biased: bool) -> None:
    """A variant must not ignore a tensor that its caller gave, or a part of one."""
    tn.require(x.shape[2] <= width, f"a group must have at most width={width} channels")
    tn.require(tn.given(z) == (gate != "none"), 'z goes with gate="before" or gate="after"')
    if not biased:
        tn.require(~tn.given(bias), "biased=False would ignore the bias: leave that axis out")
