"""The backward pass of `flash_attn_func` and its kin, over the attention_backward kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turnout.kernels.attention.backward import attention_backward
from turnout.kernels.attention.backward_rows import sums_capacity
from turnout.ops.library.operators import Operator, no_backward
from turnout.ops.library.tensors import HALVES, cropped, in_rows, readable


def _run(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor,
    cu_q: Tensor | None, cu_k: Tensor | None, used_q: Tensor | None, used_k: Tensor | None,
    scale: float | None, left: int, right: int, chunk: int, cap: float, deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    d, lengths = q.shape[-1], (cu_q, cu_k, used_q, used_k)
    inputs = [readable(x) for x in (q, k, v)]
    is_empty = not (q.numel() and k.numel()) or any(x is not None and len(x) < 2 for x in (cu_q, cu_k))
    results = [x.new_zeros(x.shape) if is_empty else x.new_empty(x.shape) for x in inputs]
    if not is_empty:
        tensors = [in_rows(x) for x in (*inputs, readable(out), readable(dout), *results)]
        lse, dlse = in_rows(lse, 3), in_rows(dlse, 3)
        sums = lse.new_empty((2, *lse.shape[:2], sums_capacity(lse.shape[2], 0 if cu_q is None else len(cu_q))))
        in_order = deterministic or torch.are_deterministic_algorithms_enabled()
        dq_sum = None if in_order else lse.new_empty(tensors[0].shape)
        batch = len(q) if cu_q is None else len(cu_q) - 1
        is_large = lse.new_empty((batch, lse.shape[1]), dtype=torch.int32)
        scalars = d**-0.5 if scale is None else scale, left, right, chunk, cap
        attention_backward(*tensors[:4], lse, *tensors[4:], sums, *scalars, *lengths, dlse, dq_sum, is_large)
    dq, dk, dv = (cropped(x, d) for x in results)
    return dq, dk, dv


_backward = Operator("flash_attn_backward", _run, lambda *given: tuple(x.new_empty(x.shape) for x in given[:3]))


def kept(inputs: Sequence[Any], output: Sequence[Tensor]) -> list[Any]:
    return [*inputs[:3], *output, *inputs[6:15], inputs[-1]]


def gradients(needed: Sequence[bool], given: Sequence[Tensor], *saved: Any) -> Sequence[Tensor]:
    if saved[0].dtype not in HALVES:
        return [no_backward(given[0], x, "attention in FP8") for x in saved[:3]]
    return _backward(*saved[:5], *given, *saved[5:])  # type: ignore[no-any-return]
