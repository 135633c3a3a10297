"""`matmul`, over the gemm kernel."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from turnout.dsl.errors import ArgumentError
from turnout.kernels.gemm import gemm
from turnout.kernels.gemm.sizes import memory_shapes
from turnout.ops.library.operators import Operator, autocast, differentiate
from turnout.ops.library.replay import replayed
from turnout.ops.library.tensors import HALVES, arch_of, capacity, check_alike, copied, is_readable, padded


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
    a, b = _operand(a, (m, padded_k)), _operand(b, (padded_n, padded_k))
    gemm(a, b, c, **working_memory(a, b))

    if n != padded_n:
        c = c[:, :n].contiguous()
    elif len(batch_and_rows) == 1:
        return c
    return c.view(*batch_and_rows, n)


def working_memory(a: torch.Tensor, b: torch.Tensor) -> dict[str, Any]:
    """The kernel's other arguments, for its operands of (m, k) and (n, k).

    The memory is the call's own and needs no clearing, so streams and CUDA graphs cannot disturb each other.
    """
    (m, k), (n, _) = a.shape, b.shape
    multiprocessors, _ = capacity(a.device)
    b_major = "k" if b.stride(1) == 1 else "n"
    arguments: dict[str, Any] = {"multiprocessors": multiprocessors}
    for name, shape in memory_shapes(arch_of(a.device), multiprocessors, m, n, k, b_major).items():
        arguments[name] = a.new_empty(shape, dtype=torch.float32)
    return arguments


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
