"""The backward pass of `flash_attn_func` and its kin, over the attention_backward kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout.kernels.attention.backward import attention_backward
from turnout.kernels.attention.backward_rows import sums_capacity
from turnout.kernels.attention.backward_turns import QUERIES
from turnout.ops.attention.shares import L2_BYTES, Work, best_sharing, longest_of
from turnout.ops.library.operators import Operator, by_name, no_backward
from turnout.ops.library.tensors import HALVES, capacity, cropped, in_rows, readable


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
    head_size = q.shape[-1]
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
        **working_memory(in_rows(q), in_rows(k), cu_q, cu_k, left, right, chunk, is_deterministic),
    )
    return cropped(dq, head_size), cropped(dk, head_size), cropped(dv, head_size)


def working_memory(
    q: Tensor,
    k: Tensor,
    cu_q: Tensor | None = None,
    cu_k: Tensor | None = None,
    left: int = -1,
    right: int = -1,
    chunk: int = 0,
    deterministic: bool = False,
) -> dict[str, Any]:
    """The kernel's keywords for that, and for a grid that fills the card."""
    rows, seq_q, heads, head_size = q.shape
    k_rows, seq_k, kv_heads, _ = k.shape
    starts = 0 if cu_q is None else len(cu_q)
    batch = rows if cu_q is None else starts - 1
    longest_q = seq_q if cu_q is None else longest_of(seq_q, batch)
    longest_k = seq_k if cu_k is None else longest_of(seq_k, batch)
    work = Work(
        groups=k_rows * kv_heads,
        group=heads // kv_heads,
        head_size=head_size,
        tokens=seq_k,
        seq_q=longest_q,
        seq_k=longest_k,
        reach=_reach(left, right, chunk, longest_k),
        is_causal=left < 0 and right == 0 and not chunk,
        takes_turns=deterministic,
    )
    sharing = best_sharing(work, capacity(q.device)[0], L2_BYTES)

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return q.new_empty(shape, dtype=dtype)

    room = sums_capacity(seq_q, starts)
    return {
        "sums": empty(2, rows, heads, room),
        "dq_sum": empty(*q.shape),
        "is_large": empty(batch, heads, dtype=torch.int32),
        "turns": empty(rows, heads, room // QUERIES, dtype=torch.int32) if deterministic else None,
        "dk_parts": empty(sharing.shares, *k.shape) if sharing.shares > 1 else None,
        "dv_parts": empty(sharing.shares, *k.shape) if sharing.shares > 1 else None,
        "query_shares": sharing.query_shares,
        "interleave": sharing.interleave,
    }


def _reach(left: int, right: int, chunk: int, seq_k: int) -> int | None:
    """The most queries that see one key, or None if all do."""
    if left < 0 and right < 0 and not chunk:
        return None
    window = left + right + 1 if left >= 0 and right >= 0 else seq_k + max(right, 0)
    return min(window, chunk) if chunk else window


def gradients_for(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Allocates the three gradients."""
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


_backward = Operator("flash_attn_backward", _run_backward, by_name(gradients_for, _run_backward))
