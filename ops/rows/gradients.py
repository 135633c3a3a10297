"""The backward passes of `softmax` and the norms, over matrices whose rows are contiguous."""

import torch
from torch import Tensor

from turnout.kernels.rows import backward
from turnout.ops.library.operators import Operator
from turnout.ops.library.tensors import as_rows, of_one_dtype

WORK_ITEMS = 1024  # among which the sums down the columns are shared: several for each multiprocessor


def _softmax(out: Tensor, dout: Tensor) -> Tensor:
    dx = out.new_empty(out.shape)
    if dx.numel():
        backward.softmax_backward(*map(as_rows, (out, dout, dx)))
    return dx


def _norm_results(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None, *_: object
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of x, of the residual, and of the weight above the bias. One that is not needed is empty."""
    vectors = [each for each in of_one_dtype(weight, bias) if each is not None]
    dvectors = vectors[0].new_empty((2, x.shape[-1])) if vectors else x.new_empty(0)
    return x.new_empty(x.shape), x.new_empty(0) if residual is None else residual.new_empty(x.shape), dvectors


def _norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, residual: Tensor | None,
    eps: float, centred: bool, dout: Tensor, dsummed: Tensor | None,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    dx, dresidual, dvectors = _norm_results(x, weight, bias, residual)
    if not x.numel():
        return dx, dresidual, dvectors.zero_()
    (m, n), (down, across) = (matrix := as_rows(x)).shape, backward.STRIP_SCHEDULE.tile
    count = max(min(WORK_ITEMS * across // max(n, across), m // down), 1)
    memory = (x.new_empty((2, count, n), dtype=torch.float32), dvectors) if dvectors.numel() else ()
    added = [None if residual is None or each is None else as_rows(each) for each in (residual, dsummed, dresidual)]
    scales = None if weight is None else weight.to(dvectors.dtype).contiguous()
    first = (matrix, as_rows(dout), as_rows(dx), x.new_empty((2, m), dtype=torch.float32), eps)
    backward.norm_backward(*first, scales, *added, *memory, centred=centred)
    return dx, dresidual, dvectors


softmax_backward = Operator("softmax_backward", _softmax, lambda out, dout: out.new_empty(out.shape))
norm_backward = Operator("norm_backward", _norm, _norm_results)
