"""`matmul`, over the kernels `gemm` and `batched_gemm`."""

import math
from collections.abc import Sequence
from typing import Any

import torch

from turnout.dsl.errors import ArgumentError
from turnout.kernels.gemm import gemm
from turnout.kernels.gemm.batched import BATCH_DIMENSIONS, batched_gemm
from turnout.kernels.gemm.sizes import memory_shapes
from turnout.ops.library.operators import Operator, autocast, differentiate
from turnout.ops.library.replay import replayed
from turnout.ops.library.tensors import HALVES, arch_of, capacity, check_alike, copied, cropped, is_readable, padded


@replayed
def matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    """`a @ b` for float16 or bfloat16, accumulated in float32.

    `a` is (..., m, k) and `b` is (..., k, n). The dimensions before the last two broadcast, as they do in torch.
    """
    a, b = autocast(a, b)
    check_alike("matmul", HALVES, a=a, b=b)
    if a.dim() < 2 or b.dim() < 2 or a.shape[-1] != b.shape[-2]:
        raise ArgumentError(
            f"matmul: the shapes must be (..., m, k) and (..., k, n), not {tuple(a.shape)} and {tuple(b.shape)}"
        )
    for of_a, of_b in zip(reversed(a.shape[:-2]), reversed(b.shape[:-2])):
        if of_a != of_b and of_a != 1 and of_b != 1:
            raise ArgumentError(f"matmul: the batches of {tuple(a.shape)} and {tuple(b.shape)} do not broadcast")
    return _operator(a, b)  # type: ignore[no-any-return]


def _result_shape(a: torch.Tensor, b: torch.Tensor) -> tuple[int, ...]:
    batch = a.shape[:-2] if b.dim() == 2 else torch.broadcast_shapes(a.shape[:-2], b.shape[:-2])  # type: ignore[no-untyped-call]
    return (*batch, a.shape[-2], b.shape[-1])


def _is_one_matrix(operand: torch.Tensor) -> bool:
    return math.prod(operand.shape[:-2]) == 1


def _matmul(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    shape = _result_shape(a, b)
    if not a.numel() or not b.numel():
        return a.new_zeros(shape)
    k, n = b.shape[-2:]
    is_batched = not _is_one_matrix(b)
    if not is_batched:  # Then all the rows of a are one product, which can share out its sums.
        a, b = a.reshape(-1, k), b.reshape(k, n)
    b = b.mT  # The kernels take it as (n, k).

    # Only a contiguous dimension must be a multiple of 16 bytes, so an operand is often fine as it is.
    m, padded_n = a.shape[-2], padded(n, a.dtype)
    needs_no_copy = _is_usable(a) and _is_usable(b) and n == padded_n
    padded_k = k if needs_no_copy else padded(k, a.dtype)
    a, b = _operand(a, m, padded_k), _operand(b, padded_n, padded_k)
    c = a.new_empty((*shape[:-1], padded_n))
    if is_batched:
        multiprocessors, _ = capacity(a.device)
        batched_gemm(*(_with_batch(each, shape[:-2]) for each in (a, b, c)), multiprocessors)
    else:
        gemm(a, b, c.view(m, padded_n), **working_memory(a, b))
    return cropped(c, n)


def _with_batch(tensor: torch.Tensor, batch: Sequence[int]) -> torch.Tensor:
    """Broadcast to this batch, in the kernel's count of dimensions. If it has more, merging them may take a copy."""
    ones = [1] * (BATCH_DIMENSIONS - len(batch))
    broadcast = tensor.expand(*ones, *batch, -1, -1)
    last_merged = -2 - BATCH_DIMENSIONS
    if is_readable(tensor, -1):
        return broadcast.flatten(0, last_merged)
    return broadcast.mT.flatten(0, last_merged).mT  # A copy keeps its order, as only columns are aligned.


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
    """Whether the kernels can read it as it is, row-major or column-major."""
    return is_readable(operand, -1) or is_readable(operand, -2)


def _operand(operand: torch.Tensor, rows: int, columns: int) -> torch.Tensor:
    """The operand, or a copy that the kernels can read, with zeros up to matrices of this size."""
    if operand.shape[-2:] == (rows, columns) and _is_usable(operand):
        return operand
    batch = operand.shape[:-2]
    if operand.stride(-2) == 1 and padded(rows, operand.dtype) == rows:  # A copy in its own order is the faster.
        return copied(operand.mT, (*batch, columns, rows)).mT
    return copied(operand, (*batch, rows, columns))


def _gradients(needed: Sequence[bool], given: Sequence[torch.Tensor], a: torch.Tensor, b: torch.Tensor) -> Any:
    """An operand that was broadcast gets the sum of its copies' gradients."""
    (dc,) = given
    da = db = None
    if needed[0]:
        da = _operator(dc, b.mT).sum_to_size(a.shape)
    if needed[1]:
        if _is_one_matrix(b):  # The product itself can then sum over the batch, in float32.
            a, dc = a.flatten(0, -2), dc.flatten(0, -2)
        # A column-major b, such as a transposed weight, gets its gradient in its own order.
        db = _operator(dc.mT, a).mT if b.stride(-1) != 1 else _operator(a.mT, dc)
        db = db.reshape(b.shape) if _is_one_matrix(b) else db.sum_to_size(b.shape)
    return da, db


_operator = Operator("matmul", _matmul, lambda a, b: a.new_empty(_result_shape(a, b)))
differentiate(_operator.op, _gradients, keep=lambda inputs, output: inputs)
