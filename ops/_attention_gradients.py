"""The backward pass of `flash_attn_func` and its kin, over the attention_backward kernel."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turnout.kernels.attention_backward import attention_backward
from turnout.ops._library import Operator, no_backward
from turnout.ops._tensors import HALVES, readable


def _run(
    q: Tensor, k: Tensor, v: Tensor, out: Tensor, lse: Tensor, dout: Tensor, dlse: Tensor,
    cu_q: Tensor | None, cu_k: Tensor | None, used_q: Tensor | None, used_k: Tensor | None,
    scale: float | None, left: int, right: int, chunk: int, cap: float,
) -> tuple[Tensor, Tensor, Tensor]:  # fmt: skip
    d, lengths = q.shape[-1], (cu_q, cu_k, used_q, used_k)
    inputs = [readable(x) for x in (q, k, v)]
    is_empty = not (q.numel() and k.numel()) or any(x is not None and len(x) < 2 for x in (cu_q, cu_k))
    has_gaps = is_empty or any(x is not None for x in lengths)  # A token that is in no sequence has no gradient.
    results = [x.new_zeros(x.shape) if has_gaps else x.new_empty(x.shape) for x in inputs]
    if not is_empty:
        tensors = [x if x.dim() == 4 else x[None] for x in (*inputs, readable(out), readable(dout), *results)]
        lse, dlse = (x if x.dim() == 3 else x[None] for x in (lse, dlse))
        scalars = d**-0.5 if scale is None else scale, left, right, chunk, cap
        attention_backward(*tensors[:4], lse, *tensors[4:], lse.new_empty((2, *lse.shape)), *scalars, *lengths, dlse)
    dq, dk, dv = (x if x.shape[-1] == d else x[..., :d].contiguous() for x in results)
    return dq, dk, dv


_backward = Operator("flash_attn_backward", _run, lambda *given: tuple(x.new_empty(x.shape) for x in given[:3]))


def kept(inputs: Sequence[Any], output: Sequence[Tensor]) -> list[Any]:
    return [*inputs[:3], *output, *inputs[6:15]]


def gradients(needed: Sequence[bool], given: Sequence[Tensor], *saved: Any) -> Sequence[Tensor]:
    if saved[0].dtype not in HALVES:
        return [no_backward(given[0], x, "attention in FP8") for x in saved[:3]]
    # For a result that nothing used, autograd makes plain zeros, even beside DTensors.
    given = [
        torch.zeros_like(x) if hasattr(x, "placements") > hasattr(g, "placements") else g
        for g, x in zip(given, saved[3:])
    ]
    return _backward(*saved[:5], *given, *saved[5:])  # type: ignore[no-any-return]
