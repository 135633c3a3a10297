"""From checked arguments, through two operators, to the attention kernel: copies, outputs and working memory."""

import math
from typing import Any

import torch
from torch import Tensor

from turnout.dsl.errors import UnsupportedError
from turnout.kernels.attention import attention
from turnout.ops.attention import gradients
from turnout.ops.attention.options import Options
from turnout.ops.attention.splits import choose_splits
from turnout.ops.attention.tensors import FP8, Tensors, check_cache_rows, checked
from turnout.ops.library.operators import Operator, autocast, differentiate
from turnout.ops.library.tensors import cropped, in_rows, is_readable, padded, readable


def attend(
    function: str,
    tensors: Tensors,
    options: Options,
    interleaved: bool = True,
    shows_parts: bool = False,
    deterministic: bool = False,
) -> tuple[Tensor, ...]:
    """The output and the log-sum-exp. Over a cache each split's own follow, empty unless `shows_parts` and split."""
    if not tensors.is_cache:
        q, k, v = autocast(*tensors[:3])
        tensors = tensors if q is tensors.q and k is tensors.k and v is tensors.v else Tensors(q, k, v, *tensors[3:])
    t = checked(function, tensors)
    if t.is_cache:
        return _over_cache(*t[:-1], *options, interleaved, shows_parts)  # type: ignore[no-any-return]
    if hasattr(t.q, "placements"):  # A DTensor. Its package is slow to import, so the rules wait until now.
        import turnout.ops.attention.sharding  # noqa: F401
    return _plain(*t[:10], *options, bool(deterministic))  # type: ignore[no-any-return]


def _run_plain(
    q: Tensor, k: Tensor, v: Tensor, q_descale: Tensor | None, k_descale: Tensor | None, v_descale: Tensor | None,
    cu_q: Tensor | None, cu_k: Tensor | None, used_q: Tensor | None, used_k: Tensor | None,
    scale: float | None, left: int, right: int, chunk: int, cap: float, splits: int, pack_gqa: bool | None, margin: int,
    deterministic: bool,  # for the backward pass
) -> tuple[Tensor, Tensor]:  # fmt: skip
    tensors = Tensors(q, k, v, q_descale, k_descale, v_descale, cu_q, cu_k, used_q, used_k)
    return _attend(tensors, Options(scale, left, right, chunk, cap, splits, pack_gqa, margin), True, False)[:2]


def _run_over_cache(
    q: Tensor, k: Tensor, v: Tensor, q_descale: Tensor | None, k_descale: Tensor | None, v_descale: Tensor | None,
    cu_q: Tensor | None, cu_k: Tensor | None, used_q: Tensor | None, used_k: Tensor | None,
    rows: Tensor | None, leftpad: Tensor | None, pages: Tensor | None, new_k: Tensor | None, new_v: Tensor | None,
    cu_new: Tensor | None, cos: Tensor | None, sin: Tensor | None, rotary_at: Tensor | None,
    scale: float | None, left: int, right: int, chunk: int, cap: float, splits: int, pack_gqa: bool | None, margin: int,
    interleaved: bool, shows_parts: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:  # fmt: skip
    places = cu_q, cu_k, used_q, used_k, rows, leftpad, pages
    t = Tensors(q, k, v, q_descale, k_descale, v_descale, *places, new_k, new_v, cu_new, cos, sin, rotary_at, True)
    check_cache_rows("flash_attn_with_kvcache", t)
    options = Options(scale, left, right, chunk, cap, splits, pack_gqa, margin)
    out, lse, parts = _attend(t, options, interleaved, shows_parts)
    out_parts, lse_parts = parts if shows_parts and parts else (lse.new_empty(0), lse.new_empty(0))
    return out, lse, out_parts, lse_parts


def results_for(q: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    *rows, seq_q, heads, _width = q.shape
    out = q.new_empty(q.shape, dtype=torch.bfloat16 if q.dtype is FP8 else q.dtype)
    return out, q.new_empty((*rows, heads, seq_q), dtype=torch.float32)


def _results_over_cache(*arguments: Any) -> tuple[Tensor, ...]:
    t, options, shows_parts = Tensors(*arguments[:19]), Options(*arguments[19:-2]), arguments[-1]
    if shows_parts and not options.splits:
        raise UnsupportedError("flash_attn_with_kvcache: to be compiled, return_softmax_lse needs num_splits above 0")
    out, lse = results_for(t.q)
    splits = options.splits if shows_parts and t.q.numel() and t.batch and t.room and t.k.numel() else 1
    shapes = [(splits, *lse.shape, padded(t.q.shape[-1], t.q.dtype)), (splits, *lse.shape)]
    return out, lse, *(lse.new_empty(shape if splits > 1 else 0) for shape in shapes)


_plain = Operator("flash_attn", _run_plain, results_for)
differentiate(_plain.op, gradients.gradients, gradients.kept)
_over_cache = Operator("flash_attn_with_kvcache", _run_over_cache, _results_over_cache, mutates=("k", "v"))


def _attend(t: Tensors, options: Options, interleaved: bool, shows_parts: bool) -> tuple[Tensor, Tensor, list[Tensor]]:
    d = t.q.shape[-1]
    scale = d**-0.5 if options.scale is None else options.scale
    q = readable(t.q if scale >= 0 else _negated(t.q))  # The kernel takes each row's maximum before it scales.
    (out, lse), (*rows, _, _, width) = results_for(q), q.shape
    parts: list[Tensor] = []
    appends = t.new_k is not None and t.new_k.numel()
    if not (t.batch and t.room and t.k.numel() and (q.numel() or appends)):
        _fill_with_no_keys(t, out, lse)
    else:
        if q.numel() and (splits := options.splits or choose_splits(t, options)) > 1:
            parts = [lse.new_empty((splits, *lse.shape, width)), lse.new_empty((splits, *lse.shape))]
            if shows_parts:  # Rows that nothing writes must read as empty parts.
                parts[0].zero_(), parts[1].fill_(-math.inf)
        if rows:
            _launch(t, options, q, out, lse, abs(scale), interleaved, parts)
        else:
            _launch(t, options, q[None], out[None], lse[None], abs(scale), interleaved, [x[:, None] for x in parts])
    return cropped(out, d), lse, parts


def _fill_with_no_keys(t: Tensors, out: Tensor, lse: Tensor) -> None:
    """The results when there is nothing to launch. A table that counts keys where there are none makes them NaN."""
    out.zero_()
    if not t.batch:  # No sequence covers any row.
        lse.zero_()
        return
    lse.fill_(-math.inf)
    counts = [table for table in (t.cu_seqlens_k, t.seqused_k) if isinstance(table, Tensor)]
    is_wrong = torch.cat(counts).any() if counts else lse.new_full((), t.room > 0, dtype=torch.bool)
    out.masked_fill_(is_wrong, math.nan)
    lse.masked_fill_(is_wrong, math.nan)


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
        k, v = in_rows(readable(k)), v if by_columns and is_readable(v, 1) else in_rows(readable(v))
    new_k = new_v = rotated_q = None
    if t.new_k is not None and t.new_v is not None:
        new_k, new_v, rotated_q = in_rows(readable(t.new_k)), in_rows(readable(t.new_v)), q.new_empty(q.shape)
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


def _negated(x: Tensor) -> Tensor:
    return (x.view(torch.uint8) ^ 0x80).view(FP8) if x.dtype is FP8 else -x
