"""The backward passes of `softmax` and the norms, over matrices whose rows are contiguous."""

import torch
from torch import Tensor

import turnout as tn
from turnout.kernels.rows import backward
from turnout.kernels.rows.axes import width_for
from turnout.kernels.rows.backward_schedules import WIDTHS, norm_schedule
from turnout.ops.library.operators import Operator, by_name
from turnout.ops.library.tensors import arch_of, as_rows, capacity, of_one_dtype

ROWS_FOR_A_PART = 15  # Writing a part and reading it back then adds under a tenth to the bytes.
PARTS_OF_LONG_ROWS = 8  # Their strips of columns nearly fill the card by themselves.


def _run_softmax_backward(out: Tensor, dout: Tensor) -> Tensor:
    dx = out.new_empty(out.shape)
    if dx.numel():
        backward.softmax_backward(out=as_rows(out), dout=as_rows(dout), dx=as_rows(dx))
    return dx


def _run_norm_backward(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    eps: float,
    centred: bool,
    dout: Tensor,
    dsummed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, of the residual, and of the weight above any bias. One that is not needed is empty."""
    dx, dresidual, dvectors = _norm_gradients(x, weight, bias, residual)
    if not x.numel():
        return dx, dresidual, dvectors.zero_()
    matrix = as_rows(x)
    m, n = matrix.shape
    vectors = len(dvectors)
    backward.norm_backward(
        x=matrix,
        dout=as_rows(dout),
        dx=as_rows(dx),
        moments=x.new_empty((2, m), dtype=torch.float32),
        eps=eps,
        weight=None if weight is None else weight.to(dvectors.dtype).contiguous(),
        residual=None if residual is None else as_rows(residual),
        dsummed=None if residual is None or dsummed is None else as_rows(dsummed),
        dresidual=None if residual is None else as_rows(dresidual),
        parts=x.new_empty((vectors, _count_parts(matrix, vectors), n), dtype=torch.float32) if vectors else None,
        dvectors=dvectors if vectors else None,
        centred=centred,
    )
    return dx, dresidual, dvectors


def _norm_gradients(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None
) -> tuple[Tensor, Tensor, Tensor]:
    """Only allocates them."""
    dx = x.new_empty(x.shape)
    dresidual = x.new_empty(0) if residual is None else residual.new_empty(x.shape)
    vectors = [vector for vector in of_one_dtype(weight, bias) if vector is not None]
    dvectors = vectors[0].new_empty((1 if bias is None else 2, x.shape[-1])) if vectors else x.new_empty(0)
    return dx, dresidual, dvectors


def _count_parts(matrix: Tensor, vectors: int) -> int:
    """Among how many workers to deal the rows out. Each leaves a part of the sums, so more of them move more bytes."""
    m, n = matrix.shape
    width = max(width_for(n), min(WIDTHS))
    plan = norm_schedule(arch_of(matrix.device), width, align=16, dtype=tn.bf16, residual_dtype="none")
    if plan.tile[1] < n:
        return max(min(m // backward.STRIP_ROWS, PARTS_OF_LONG_ROWS), 1)
    return count_workers(plan, m, vectors, matrix.device)


def count_workers(plan: tn.Schedule, rows: int, vectors: int, device: torch.device, groups: int = 1) -> int:
    """For each group of the columns. Every multiprocessor gets a worker, and more only if the rows repay them."""
    multiprocessors, _ = capacity(device)
    side_by_side = multiprocessors // plan.blocks
    on_each = tn.clamp(rows * groups // (side_by_side * ROWS_FOR_A_PART * vectors), 1, plan.resident)
    tiles = tn.cdiv(rows, plan.tile[0])
    trips = tn.cdiv(tiles, max(side_by_side * on_each // groups, 1))
    return tn.cdiv(tiles, trips)


softmax_backward = Operator("softmax_backward", _run_softmax_backward, lambda out, dout: out.new_empty(out.shape))
norm_backward = Operator("norm_backward", _run_norm_backward, by_name(_norm_gradients, _run_norm_backward))
