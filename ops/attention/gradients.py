"""The backward pass of `flash_attn_func` and its kin, over the attention_backward kernel."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from turnout.kernels.attention.backward import attention_backward
from turnout.ops.attention.working_memory import working_memory
from turnout.ops.library.operators import Operator, by_name, no_backward
from turnout.ops.library.tensors import HALVES, cropped, in_rows, readable


class Saved(NamedTuple):
    """What the backward pass needs of the forward pass, under the names that both operators have for it."""

    q: Tensor
    k: Tensor
    v: Tensor
    out: Tensor
    lse: Tensor
    cu_q: Tensor | None
    cu_k: Tensor | None
    used_q: Tensor | None
    used_k: Tensor | None
    scale: float | None
    left: int
    right: int
    chunk: int
    cap: float
    deterministic: bool


def gradients_of(saved: Saved, dout: Tensor, dlse: Tensor) -> Sequence[Tensor]:
    """Those of q, k and v, from those of the output and the log-sum-exp."""
    if saved.q.dtype not in HALVES:
        return [no_backward(dout, x, "attention in FP8") for x in (saved.q, saved.k, saved.v)]
    gradients: Sequence[Tensor] = _backward(dout=dout, dlse=dlse, **saved._asdict())
    return gradients


def _run_backward(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    out: Tensor,
    lse: Tensor,
    dout: Tensor,
    dlse: Tensor,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    used_q: Tensor | None,
    used_k: Tensor | None,
    scale: float | None,
    left: int,
    right: int,
    chunk: int,
    cap: float,
    deterministic: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    head_size, value_size = q.shape[-1], v.shape[-1]
    has_no_sequence = any(starts is not None and len(starts) < 2 for starts in (cu_q, cu_k))
    if has_no_sequence or not (q.numel() and k.numel()):
        return q.new_zeros(q.shape), k.new_zeros(k.shape), v.new_zeros(v.shape)

    q, k, v = readable(q), readable(k), readable(v)
    dq, dk, dv = gradients_for(q, k, v)
    lse = in_rows(lse, 3)
    is_deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    attention_backward(
        q=in_rows(q),
        k=in_rows(k),
        v=in_rows(v),
        out=in_rows(readable(out)),
        lse=lse,
        dout=in_rows(readable(dout)),
        dlse=in_rows(dlse, 3),
        dq=in_rows(dq),
        dk=in_rows(dk),
        dv=in_rows(dv),
        scale=head_size**-0.5 if scale is None else scale,
        left=left,
        right=right,
        chunk=chunk,
        cap=cap,
        cu_q=cu_q,
        cu_k=cu_k,
        used_q=used_q,
        used_k=used_k,
        **working_memory(in_rows(q), in_rows(k), cu_q, cu_k, left, right, chunk, is_deterministic, v.shape[-1]),
    )
    return cropped(dq, head_size), cropped(dk, head_size), cropped(dv, value_size)


def gradients_for(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Allocates the three gradients."""
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


_backward = Operator("flash_attn_backward", _run_backward, by_name(gradients_for, _run_backward))
