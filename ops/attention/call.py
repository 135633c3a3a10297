"""From checked arguments to the attention kernel: copies that it can read, its outputs, and its working memory."""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from turnout.kernels.attention import attention
from turnout.kernels.attention.alibi import attention_sloped
from turnout.kernels.attention.biased import attention_biased
from turnout.kernels.attention.split_table import TABLE_ROWS
from turnout.ops.attention.options import Options
from turnout.ops.attention.splits import SplitChoice, choose_splits
from turnout.ops.attention.tensors import FP8, Tensors
from turnout.ops.library.tensors import cropped, in_rows, is_readable, padded, readable

Bound = tuple[Callable[..., None], dict[str, object]]
"""A kernel that is bound to hooks, and the keywords that those take."""


class Parts(NamedTuple):
    """Each split's own results, in float32. They have the shape of the log-sum-exp, with the splits in front."""

    out: Tensor  # with the head size behind
    lse: Tensor


def results_for(q: Tensor, k: Tensor, v: Tensor, *_: object) -> tuple[Tensor, Tensor]:
    """Allocates the output and the log-sum-exp. It takes an operator's other arguments too, and ignores them."""
    *rows, seq_q, heads, _width = q.shape
    out = q.new_empty((*rows, seq_q, heads, v.shape[-1]), dtype=torch.bfloat16 if q.dtype is FP8 else q.dtype)
    return out, q.new_empty((*rows, heads, seq_q), dtype=torch.float32)


def run_forward(
    tensors: Tensors,
    options: Options,
    *,
    interleaved: bool = True,
    shows_parts: bool = False,
    bound: Bound | None = None,
) -> tuple[Tensor, Tensor, Parts | None]:
    """The output, the log-sum-exp, and the parts if the keys were split. `bound` has a user's own hooks."""
    appends = tensors.new_k is not None and tensors.new_k.numel()
    if not (tensors.has_keys and (tensors.q.numel() or appends)):
        out, lse = results_for(tensors.q, tensors.k, tensors.v)
        _fill_with_no_keys(tensors, out, lse)
        return out, lse, None

    value_size = tensors.v.shape[-1]
    channels = tensors.q.shape[-1] + (0 if tensors.qv is None else value_size)  # those that a score sums
    scale = channels**-0.5 if options.scale is None else options.scale
    q = _queries(tensors.q, scale)
    k, v = _keys_and_values(tensors)
    out, lse = results_for(q, k, v)
    splits = choose_splits(tensors, options)
    parts = _new_parts(splits.most, out, lse, shows_parts) if splits.most > 1 else None
    kernel, for_its_hook = bound or _kernel_for(tensors)
    kernel(
        in_rows(q),
        k,
        v,
        in_rows(out),
        in_rows(lse, 3),
        scale=abs(scale),
        left=options.left,
        right=options.right,
        chunk=options.chunk,
        cap=options.cap,
        sm_margin=options.margin,
        qv=None if tensors.qv is None else in_rows(_queries(tensors.qv, scale)),
        **({"dropout_p": options.dropout_p} if options.dropout_p else {}),
        **for_its_hook,
        **_tables(tensors),
        **_appended(tensors, q, interleaved),
        **_split_memory(parts, splits, tensors.batch, shows_parts),
        **_axes_asked_for(options, parts),
    )
    return cropped(out, value_size), lse, parts


def _kernel_for(tensors: Tensors) -> Bound:
    """The one whose score hook adds what the call asks for, and that hook's keywords."""
    if tensors.alibi_slopes is not None:
        return attention_sloped, {"slopes": tensors.alibi_slopes.resolve_neg()}
    if tensors.bias is not None:
        batch, seq_q, heads, _ = tensors.q.shape
        seq_k = tensors.k.shape[1]
        bias = tensors.bias.resolve_neg().expand(batch, heads, seq_q, seq_k)
        return attention_biased, {"bias": bias, "first_query": seq_k - seq_q}
    return attention, {}


def _queries(q: Tensor, scale: float) -> Tensor:
    """The kernel takes each row's maximum before it scales, so a negative scale's sign goes into the queries."""
    return readable(q if scale >= 0 else _negated(q))


def _fill_with_no_keys(tensors: Tensors, out: Tensor, lse: Tensor) -> None:
    """The results when there is nothing to launch. A table that counts keys where there are none makes them NaN."""
    out.zero_()
    if not tensors.batch:  # No sequence covers any row.
        lse.zero_()
        return
    lse.fill_(-math.inf)
    counts = [table for table in (tensors.cu_seqlens_k, tensors.seqused_k) if isinstance(table, Tensor)]
    is_wrong = torch.cat(counts).any() if counts else lse.new_full((), tensors.capacity > 0, dtype=torch.bool)
    out.masked_fill_(is_wrong, math.nan)
    lse.masked_fill_(is_wrong, math.nan)


def _new_parts(splits: int, out: Tensor, lse: Tensor, is_shown: bool) -> Parts:
    if is_shown:  # What nothing writes must read as empty parts.
        return Parts(lse.new_zeros((splits, *lse.shape, out.shape[-1])), lse.new_full((splits, *lse.shape), -math.inf))
    # In memory they lie as the output does, since the launch that merges them reads a query's heads together.
    part_out, part_lse = lse.new_empty((splits, *out.shape)), lse.new_empty((splits, *out.shape[:-1]))
    return Parts(part_out.transpose(-3, -2), part_lse.transpose(-2, -1))


def _keys_and_values(tensors: Tensors) -> tuple[Tensor, Tensor]:
    """As the kernel reads them. A cache is never copied, and nor are FP8 values that suit the axis `v_colmajor`."""
    k, v = tensors.k, tensors.v
    if tensors.is_cache:
        return k, v
    needs_no_padding = v.shape[-1] == padded(v.shape[-1], v.dtype)
    may_be_by_columns = v.dtype is FP8 and v.stride(-1) != 1 and needs_no_padding and not tensors.has_lengths
    if not (may_be_by_columns and is_readable(v, 1)):
        v = in_rows(readable(v))
    return in_rows(readable(k)), v


# Each of these gives some of the kernel's keywords. Those that a call has no use for are left out.


def _tables(tensors: Tensors) -> dict[str, object]:
    """The optional tensors that the kernel takes as they are."""
    tables = {
        "cu_q": tensors.cu_seqlens_q,
        "cu_k": tensors.cu_seqlens_k,
        "used_q": tensors.seqused_q,
        "used_k": tensors.seqused_k,
        "cache_rows": tensors.cache_batch_idx,
        "leftpad": tensors.cache_leftpad,
        "pages": tensors.page_table,
        "cu_new": tensors.cu_seqlens_k_new,
        "cos": tensors.rotary_cos,
        "sin": tensors.rotary_sin,
        "rotary_at": tensors.rotary_seqlens,
        "q_descale": tensors.q_descale,
        "k_descale": tensors.k_descale,
        "v_descale": tensors.v_descale,
        "rng": tensors.rng,
    }
    return {name: table for name, table in tables.items() if table is not None}


def _appended(tensors: Tensors, q: Tensor, interleaved: bool) -> dict[str, object]:
    if tensors.new_k is None or tensors.new_v is None:
        return {}
    # A backward pass that saved a cache must know that it changed.
    torch.autograd.graph.increment_version((tensors.k, tensors.v))
    return {
        "new_k": in_rows(readable(tensors.new_k)),
        "new_v": in_rows(readable(tensors.new_v)),
        "rotated_q": q.new_empty(in_rows(q).shape),
        "interleaved": interleaved,
    }


def _split_memory(parts: Parts | None, splits: SplitChoice, batch: int, is_shown: bool) -> dict[str, object]:
    """The kernel takes the parts as (splits, rows, tokens, heads), and packed sequences as one row."""
    if parts is None:
        return {}
    out, lse = parts
    if lse.dim() == 3:
        out, lse = out[:, None], lse[:, None]
    table = lse.new_empty((TABLE_ROWS, batch + 1), dtype=torch.int32) if splits.needs_table else None
    return {
        "parts": out.transpose(2, 3),
        "part_lse": lse.transpose(2, 3),
        "split_table": table,
        "at_once": splits.at_once,
        "keep_parts": is_shown,
    }


def _axes_asked_for(options: Options, parts: Parts | None) -> dict[str, bool]:
    """What the caller asked for is set by keyword, so that no bundle serves another value in its place."""
    axes = {} if options.pack_gqa is None else {"pack_gqa": options.pack_gqa}
    if parts is not None and options.splits:
        axes["split"] = True
    return axes


def _negated(x: Tensor) -> Tensor:
    """Torch has no negation in FP8, so there the sign bit is flipped."""
    return (x.view(torch.uint8) ^ 0x80).view(FP8) if x.dtype is FP8 else -x
