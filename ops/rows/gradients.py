"""The backward passes of `softmax` and the norms, over matrices whose rows are contiguous."""

import torch
from torch import Tensor

from turnout.kernels.rows import backward
from turnout.ops.library.operators import Operator, by_name
from turnout.ops.library.tensors import as_rows, of_one_dtype

WORK_ITEMS = 1024  # among which the sums down the columns are shared: several for each multiprocessor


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
    """The gradients of x, of the residual, and of the weight above the bias. One that is not needed is empty."""
    dx, dresidual, dvectors = _norm_gradients(x, weight, bias, residual)
    if not x.numel():
        return dx, dresidual, dvectors.zero_()
    matrix = as_rows(x)
    m, n = matrix.shape
    has_vectors = dvectors.numel() > 0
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
        parts=x.new_empty((2, _count_parts(m, n), n), dtype=torch.float32) if has_vectors else None,
        dvectors=dvectors if has_vectors else None,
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
    dvectors = vectors[0].new_empty((2, x.shape[-1])) if vectors else x.new_empty(0)
    return dx, dresidual, dvectors


def _count_parts(m: int, n: int) -> int:
    """Into how many parts to cut the rows for the sums down the columns. Each has at least one whole tile."""
    to_fill_the_card = WORK_ITEMS * backward.STRIP_COLUMNS // max(n, backward.STRIP_COLUMNS)
    whole_tiles = m // backward.STRIP_ROWS
    return max(min(to_fill_the_card, whole_tiles), 1)


softmax_backward = Operator("softmax_backward", _run_softmax_backward, lambda out, dout: out.new_empty(out.shape))
norm_backward = Operator("norm_backward", _run_norm_backward, by_name(_norm_gradients, _run_norm_backward))
