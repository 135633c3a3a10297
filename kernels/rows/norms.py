"""RMS norm and layer norm along rows, each with an optional residual that is added first."""

from collections.abc import Iterable
from typing import Annotated, Any

import turnout as tn
from turnout.kernels.common.optional import optional_dtype
from turnout.kernels.rows.axes import ALIGN, DTYPE, DTYPES, PICKED, WARPS, WIDTH, schedule

WEIGHT = optional_dtype("weight_dtype")[1]
RESIDUAL_DTYPE, RESIDUAL = optional_dtype("residual_dtype")
DEFAULT_VARIANTS = [
    shape | {"dtype": dtype, "align": 16, "weight_dtype": dtype, "residual_dtype": ("none", dtype)}
    for dtype in DTYPES
    for shape in PICKED
]
Weights = Annotated[tn.In, WEIGHT, "n", ALIGN]


class Rows:
    """One work item's rows of x + residual. If they fit in registers they are read once, and otherwise in pieces."""

    def __init__(self, plan: tn.Schedule, width: int, i: tn.Index, x: tn.View, residual: tn.View | None) -> None:
        self.tile, self.i, self.x, self.residual = plan.tile, i, x, residual
        self.whole: tn.Tile | None = None
        if plan.tile[1] >= width:
            self.whole = self.read(0)

    def pieces(self, reverse: bool = False) -> Iterable[tn.Index]:
        return tn.loop(self.x.tiled(*self.tile).shape[1], reverse=reverse) if self.whole is None else [0]

    def of(self, tensor: tn.View, j: tn.Index) -> tn.View:
        return tensor.tiled(*self.tile)[self.i, j]

    def read(self, j: tn.Index) -> tn.Tile:
        if self.whole is not None:
            return self.whole
        values = tn.load(self.of(self.x, j)).to(tn.f32)
        return values if self.residual is None else values + tn.load(self.of(self.residual, j))

    def apart(self, j: tn.Index, centre: tn.Tile) -> Any:
        """A piece less a number for each row, with zeros past the rows' end."""
        is_inside = tn.indices(self.tile)[1] < self.x.shape[1] - j * self.tile[1]
        return tn.where(is_inside, self.read(j) - centre, 0.0)

    def rough_mean(self) -> Any:
        """The first piece's mean: so near the row's that sums about it lose little to cancellation.

        It is taken about the first element, so that for a row of equal values it is exactly that value.
        """
        firsts = [tensor.tiled(self.tile[0], 1)[self.i, 0] for tensor in (self.x, self.residual) if tensor is not None]
        first: Any = sum(tn.load(view).to(tn.f32) for view in firsts)
        return first + self.apart(0, first).sum(axis=1) / tn.minimum(self.x.shape[1], self.tile[1])

    def along(self, vector: tn.View, j: tn.Index, fill: float) -> tn.Tile:
        return tn.load(vector.tiled(self.tile[1])[j], fill=fill)

    def write(self, j: tn.Index, out: tn.View, result: tn.Tile, summed: tn.View, values: tn.Tile) -> None:
        tn.store(self.of(out, j), result.to(out.dtype))
        if self.residual is not None:
            tn.store(self.of(summed, j), values.to(summed.dtype))


def check_residual(residual_dtype: Any, *tensors: tn.View) -> None:
    """The variant with no residual neither reads nor writes the tensors that go with one."""
    for tensor in tensors if residual_dtype == "none" else ():
        tn.require(
            ~tn.given(tensor), 'residual_dtype="none" would ignore the residual and its sum: leave that axis out'
        )


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS)
def rms_norm(
    plan: tn.Schedule,
    x: Annotated[tn.In, DTYPE, "rows", "n", ALIGN],
    out: Annotated[tn.Out, DTYPE, "rows", "n", ALIGN],
    eps: tn.f32,
    weight: Weights = tn.absent,
    residual: Annotated[tn.In, RESIDUAL, "rows", "n", ALIGN] = tn.absent,
    summed: Annotated[tn.Out, RESIDUAL, "rows", "n", ALIGN] = tn.absent,
    *,
    width: Annotated[int, WIDTH],
    warps: Annotated[int, WARPS],
    residual_dtype: Annotated[Any, RESIDUAL_DTYPE],
) -> None:
    """out = s / sqrt(mean(s * s) + eps) * weight, where s = x + residual. With a residual, `summed` can take s."""
    tn.require(x.shape[1] <= width, f"a row must have at most width={width} elements")
    check_residual(residual_dtype, residual, summed)
    for (i,) in tn.tiles(tn.cdiv(x.shape[0], plan.tile[0])):
        rows = Rows(plan, width, i, x, None if residual_dtype == "none" else residual)
        squares = tn.var(tn.zeros((plan.tile[0], 1)))
        for j in rows.pieces():
            squares += (rows.read(j) ** 2).partial_sum(axis=1)
        scale = tn.rsqrt(squares.total() / x.shape[1] + eps)
        for j in rows.pieces(reverse=True):  # The last pieces are the likeliest to be in L2 still.
            values = rows.read(j)
            rows.write(j, out, values * scale * rows.along(weight, j, 1.0), summed, values)


@tn.kernel(schedule=schedule, default_variants=DEFAULT_VARIANTS)
def layer_norm(
    plan: tn.Schedule,
    x: Annotated[tn.In, DTYPE, "rows", "n", ALIGN],
    out: Annotated[tn.Out, DTYPE, "rows", "n", ALIGN],
    eps: tn.f32,
    weight: Weights = tn.absent,
    bias: Weights = tn.absent,
    residual: Annotated[tn.In, RESIDUAL, "rows", "n", ALIGN] = tn.absent,
    summed: Annotated[tn.Out, RESIDUAL, "rows", "n", ALIGN] = tn.absent,
    *,
    width: Annotated[int, WIDTH],
    warps: Annotated[int, WARPS],
    residual_dtype: Annotated[Any, RESIDUAL_DTYPE],
) -> None:
    """out = (s - mean(s)) / sqrt(var(s) + eps) * weight + bias, where s = x + residual."""
    count, n = plan.tile[0], x.shape[1]
    tn.require(n <= width, f"a row must have at most width={width} elements")
    check_residual(residual_dtype, residual, summed)
    for (i,) in tn.tiles(tn.cdiv(x.shape[0], count)):
        rows = Rows(plan, width, i, x, None if residual_dtype == "none" else residual)
        rough = rows.rough_mean()
        drift, squares = tn.var(tn.zeros((count, 1))), tn.var(tn.zeros((count, 1)))
        for j in rows.pieces():
            apart = rows.apart(j, rough)
            drift += apart.partial_sum(axis=1)
            squares += (apart * apart).partial_sum(axis=1)
        shift = drift.total() / n
        mean, scale = rough + shift, tn.rsqrt(tn.maximum(squares.total() / n - shift * shift, 0.0) + eps)
        for j in rows.pieces(reverse=True):
            values = rows.read(j)
            result = (values - mean) * scale * rows.along(weight, j, 1.0) + rows.along(bias, j, 0.0)
            rows.write(j, out, result, summed, values)
