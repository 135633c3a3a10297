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
    *batch_and_rows, k = a.shape
    m, n = math.prod(batch_and_rows), b.shape[1]
    if 0 in (m, n, k):
        return a.new_zeros((*batch_and_rows, n))
    a = a.reshape(m, k)
    b = b.T  # The kernel takes it as (n, k).

    # Only a contiguous dimension must be a multiple of 16 bytes, so an operand is often fine as it is.
    padded_n = padded(n, a.dtype)
    needs_no_copy = _is_usable(a) and _is_usable(b) and n == padded_n
    padded_k = k if needs_no_copy else padded(k, a.dtype)
    c = a.new_empty((m, padded_n))
    multiprocessors, _ = capacity(a.device)
    splits = count_splits(m, padded_n, k, multiprocessors)
    parts = a.new_empty((splits, m, padded_n), dtype=torch.float32) if splits > 1 else None
    gemm(a=_operand(a, (m, padded_k)), b=_operand(b, (padded_n, padded_k)), c=c, parts=parts)

    if n != padded_n:
        c = c[:, :n].contiguous()
    elif len(batch_and_rows) == 1:
        return c
    return c.view(*batch_and_rows, n)


def count_splits(m: int, n: int, k: int, multiprocessors: int) -> int:
    """Into how many parts to cut k, so that tiles of 128 x 128 fill the card. Few rows fill it with narrow tiles."""
    if m <= FEW_ROWS and n >= 32 * BUSY:
        return 1
    if k < 4 * LEAST_SHARE:
        return 1
    tiles = math.ceil(m / 128) * math.ceil(n / 128)
    return min(multiprocessors // tiles, k // LEAST_SHARE)


def _is_usable(operand: torch.Tensor) -> bool:
    """Whether the kernel can read it as it is, row-major or column-major."""
    return is_readable(operand, 1) or is_readable(operand, 0)


def _operand(operand: torch.Tensor, shape: tuple[int, int]) -> torch.Tensor:
    """The operand, or a copy that the kernel can read, with zeros up to this shape."""
    if operand.shape == shape and _is_usable(operand):
        return operand
    if operand.stride(0) == 1 and padded(shape[0], operand.dtype) == shape[0]:  # A copy in its own order is the faster.
        return copied(operand.T, shape[::-1]).T
    return copied(operand, shape)


def _gradients(needed: Sequence[bool], given: Sequence[torch.Tensor], a: torch.Tensor, b: torch.Tensor) -> Any:
    """A column-major `b`, such as a transposed weight, gets its gradient in its own order."""
    (dc,) = given
    da = db = None
    if needed[0]:
        da = _operator(dc, b.T)
    if needed[1]:
        a, dc = a.flatten(0, -2), dc.flatten(0, -2)
        db = _operator(a.T, dc) if b.is_contiguous() else _operator(dc.T, a).T
    return da, db


_operator = Operator("matmul", _matmul, lambda a, b: a.new_empty((*a.shape[:-1], b.shape[1])))
differentiate(_operator.op, _gradients, keep=lambda inputs, output: inputs)
