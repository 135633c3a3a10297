"""`matmul`, over the gemm kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from turnout.dsl.errors import ArgumentError
from turnout.kernels.gemm import gemm
from turnout.kernels.gemm.schedules import BUSY, FEW_ROWS
from turnout.ops.library.operators import Operator, autocast, differentiate
from turnout.ops.library.replay import replayed
from turnout.ops.library.tensors import HALVES, capacity, check_alike, copied, is_readable, padded

LEAST_SHARE = 512  # of k. A shorter part would not repay the second launch.


@replayed
def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` for float16 or bfloat16, accumulated in float32. `a` is (..., m, k) and `b` is (k, n)."""
    a, b = autocast(a, b)
    check_alike("matmul", HALVES, a=a, b=b)
    if a.dim() < 2 or b.dim() != 2 or a.shape[-1] != b.shape[0]:
        raise ArgumentError(
            f"matmul: the shapes must be (..., m, k) and (k, n), not {tuple(a.shape)} and {tuple(b.shape)}"
        )
    return _operator(a, b)  # type: ignore[no-any-return]


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    *rows, k = a.shape
    m, n = math.prod(rows), b.shape[1]
    if not m * n * k:
        return a.new_zeros((*rows, n))
    a, b = a.reshape(m, k), b.T
    # Only a dimension that rows run along must be a multiple of 8, so an operand is often fine as it is.
    full_n = padded(n, a.dtype)
    full_k = k if _is_usable(a) and _is_usable(b) and n == full_n else padded(k, a.dtype)
    c = a.new_empty((m, full_n))
    splits = count_splits(m, full_n, k, capacity(a.device)[0])
    parts = a.new_empty((splits, m, full_n), dtype=torch.float32) if splits > 1 else None
    gemm(_operand(a, (m, full_k)), _operand(b, (full_n, full_k)), c, parts)
    return (c if n == full_n else c[:, :n].contiguous()).view(*rows, n) if len(rows) > 1 or n != full_n else c


def count_splits(m: int, n: int, k: int, multiprocessors: int) -> int:
    """Into how many parts to cut k, so that tiles of 128 x 128 fill the card. Few rows fill it with narrow tiles."""
    if m <= FEW_ROWS and n >= 32 * BUSY:
        return 1
    splits = min(multiprocessors // (math.ceil(m / 128) * math.ceil(n / 128)), k // LEAST_SHARE)
    return splits if k >= 4 * LEAST_SHARE else 1


def _is_usable(operand: torch.Tensor) -> bool:
    return is_readable(operand, 1) or is_readable(operand, 0)


def _operand(operand: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    if operand.shape == shape and _is_usable(operand):
        return operand
    if operand.stride(0) == 1 and padded(shape[0], operand.dtype) == shape[0]:  # A copy in its own order is the faster.
        return copied(operand.T, shape[::-1]).T
    return copied(operand, shape)


def _gradients(needed: Sequence[bool], given: Sequence[torch.Tensor], a: torch.Tensor, b: torch.Tensor) -> Any:
    """A column-major `b`, such as a transposed weight, gets its gradient in its own order."""
    (dc,), da, db = given, None, None
    if needed[0]:
        da = _operator(dc, b.T)
    if needed[1]:
        a, dc = a.flatten(0, -2), dc.flatten(0, -2)
        db = _operator(a.T, dc) if b.is_contiguous() else _operator(dc.T, a).T
    return da, db


_operator = Operator("matmul", _matmul, lambda a, b: a.new_empty((*a.shape[:-1], b.shape[1])))
differentiate(_operator.op, _gradients, lambda inputs, output: inputs)
