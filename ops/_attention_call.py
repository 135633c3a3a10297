"""From checked arguments to one call of the attention kernel: copies, outputs and working memory."""

import math

import torch
from torch import Tensor

from turnout.kernels.attention import attention
from turnout.ops._attention_options import Options
from turnout.ops._attention_splits import choose_splits
from turnout.ops._attention_tensors import FP8, Tensors, checked
from turnout.ops._tensors import forward_only, is_readable, readable


def attend(
    function: str, tensors: Tensors, options: Options, interleaved: bool = True, shows_parts: bool = False
) -> tuple[Tensor, ...]:
    """The output and the log-sum-exp. With `shows_parts` each split's own follow, and are empty if there is one."""
    t = checked(function, tensors)
    inputs = [x for x in (t.q, t.k, t.v, t.new_k, t.new_v) if x is not None]
    return forward_only(function, lambda: _attend(t, options, interleaved, shows_parts), *inputs)  # type: ignore[no-any-return]


def _attend(t: Tensors, options: Options, interleaved: bool, shows_parts: bool) -> tuple[Tensor, ...]:
    d, packed = t.q.shape[-1], t.cu_seqlens_q is not None
    scale = d**-0.5 if options.scale is None else options.scale
    q = _in_rows(readable(t.q if scale >= 0 else _negated(t.q)))  # The kernel takes each maximum before it scales.
    rows, seq_q, heads, width = q.shape
    out = q.new_empty(q.shape, dtype=torch.bfloat16 if q.dtype is FP8 else q.dtype)
    lse = q.new_empty((rows, heads, seq_q), dtype=torch.float32)
    parts = part_lse = None
    if not (t.batch and t.room and t.k.numel() and (q.numel() or t.new_k is not None)):
        out.zero_(), lse.fill_(-math.inf)
    else:
        axes = {} if options.pack_gqa is None else {"pack_gqa": options.pack_gqa}
        splits = (options.splits or choose_splits(t, options)) if q.numel() else 1
        if splits > 1:
            axes |= {"split": True} if options.splits else {}
            parts = lse.new_empty((splits, rows, heads, seq_q, width))
            part_lse = lse.new_empty((splits, rows, heads, seq_q))
            if shows_parts:  # Rows that nothing writes must read as empty parts.
                parts.zero_(), part_lse.fill_(-math.inf)
        by_columns = (
            q.dtype is FP8 and d == width and not _has_lengths(t) and is_readable(t.v, 1) and t.v.stride(3) != 1
        )
        k, v = (t.k, t.v) if t.is_cache else (readable(t.k), t.v if by_columns else readable(t.v))
        new_k, new_v = (None if x is None else _in_rows(readable(x)) for x in (t.new_k, t.new_v))
        attention(
            *(q, _in_rows(k), _in_rows(v), out, lse),
            *(abs(scale), options.left, options.right, options.chunk, options.cap, options.sm_margin),
            *(t.cu_seqlens_q, t.cu_seqlens_k, t.seqused_q, t.seqused_k, t.cache_batch_idx, t.cache_leftpad),
            *(
                t.page_table,
                new_k,
                new_v,
                t.cu_seqlens_k_new,
                t.rotary_cos,
                t.rotary_sin,
                t.rotary_seqlens,
                interleaved,
            ),
            *(t.q_descale, t.k_descale, t.v_descale, None if new_k is None else q.new_empty(q.shape)),
            *(None if x is None else x.transpose(2, 3) for x in (parts, part_lse)),
            **axes,
        )
    if d != width:
        out = out[..., :d].contiguous()
    results = (out[0], lse[0]) if packed else (out, lse)
    if not shows_parts:
        return results
    if parts is None or part_lse is None:
        return *results, lse.new_empty(0), lse.new_empty(0)
    return *results, *((parts[:, 0], part_lse[:, 0]) if packed else (parts, part_lse))


def _has_lengths(t: Tensors) -> bool:
    return any(x is not None for x in (t.cu_seqlens_q, t.cu_seqlens_k, t.seqused_q, t.seqused_k))


def _in_rows(x: Tensor) -> Tensor:
    """Sequences that lie end to end are one row of a batch."""
    return x if x.dim() == 4 else x.unsqueeze(0)


def _negated(x: Tensor) -> Tensor:
    return (x.view(torch.uint8) ^ 0x80).view(FP8) if x.dtype is FP8 else -x
