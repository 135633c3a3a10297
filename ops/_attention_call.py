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
    d = t.q.shape[-1]
    scale = d**-0.5 if options.scale is None else options.scale
    q = readable(t.q if scale >= 0 else _negated(t.q))  # The kernel takes each row's maximum before it scales.
    *rows, seq_q, heads, width = q.shape
    out = q.new_empty(q.shape, dtype=torch.bfloat16 if q.dtype is FP8 else q.dtype)
    lse = q.new_empty((*rows, heads, seq_q), dtype=torch.float32)
    parts: list[Tensor] = []
    if not (t.batch and t.room and t.k.numel() and (q.numel() or t.new_k is not None)):
        out.zero_(), lse.fill_(-math.inf)
    else:
        if q.numel() and (splits := options.splits or choose_splits(t, options)) > 1:
            parts = [lse.new_empty((splits, *lse.shape, width)), lse.new_empty((splits, *lse.shape))]
            if shows_parts:  # Rows that nothing writes must read as empty parts.
                parts[0].zero_(), parts[1].fill_(-math.inf)
        if rows:
            _launch(t, options, q, out, lse, abs(scale), interleaved, parts)
        else:
            _launch(t, options, q[None], out[None], lse[None], abs(scale), interleaved, [x[:, None] for x in parts])
    results = out if d == width else out[..., :d].contiguous(), lse
    return (*results, *(parts or (lse.new_empty(0), lse.new_empty(0)))) if shows_parts else results


def _launch(
    t: Tensors,
    options: Options,
    q: Tensor,
    out: Tensor,
    lse: Tensor,
    scale: float,
    interleaved: bool,
    parts: list[Tensor],
) -> None:
    k, v = t.k, t.v
    if not t.is_cache:
        by_columns = q.dtype is FP8 and v.stride(-1) != 1 and q.shape[3] == v.shape[-1] and not _has_lengths(t)
        k, v = _in_rows(readable(k)), v if by_columns and is_readable(v, 1) else _in_rows(readable(v))
    new_k = new_v = rotated_q = None
    if t.new_k is not None and t.new_v is not None:
        new_k, new_v, rotated_q = _in_rows(readable(t.new_k)), _in_rows(readable(t.new_v)), q.new_empty(q.shape)
        torch.autograd.graph.increment_version((k, v))  # A backward pass that saved a cache must know that it changed.
    # What the caller asked for is set by keyword, so that no bundle serves another value in its place.
    axes = {} if options.pack_gqa is None else {"pack_gqa": options.pack_gqa}
    if parts and options.splits:
        axes["split"] = True
    scalars = scale, options.left, options.right, options.chunk, options.cap, options.sm_margin
    places = t.cu_seqlens_q, t.cu_seqlens_k, t.seqused_q, t.seqused_k, t.cache_batch_idx, t.cache_leftpad, t.page_table
    appended = new_k, new_v, t.cu_seqlens_k_new, t.rotary_cos, t.rotary_sin, t.rotary_seqlens, interleaved
    memory = rotated_q, *([part.transpose(2, 3) for part in parts] or (None, None))
    attention(q, k, v, out, lse, *scalars, *places, *appended, t.q_descale, t.k_descale, t.v_descale, *memory, **axes)


def _has_lengths(t: Tensors) -> bool:
    return any(x is not None for x in (t.cu_seqlens_q, t.cu_seqlens_k, t.seqused_q, t.seqused_k))


def _in_rows(x: Tensor) -> Tensor:
    """Sequences that lie end to end are one row of a batch."""
    return x if x.dim() == 4 else x.unsqueeze(0)


def _negated(x: Tensor) -> Tensor:
    return (x.view(torch.uint8) ^ 0x80).view(FP8) if x.dtype is FP8 else -x
