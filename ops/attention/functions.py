"""FlashAttention-3's functions, with its signatures. docs/attention.md gives each argument's meaning."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turnout.dsl.errors import ArgumentError
from turnout.ops.attention.operators import attend, attend_over_cache
from turnout.ops.attention.options import read_options, whole_number
from turnout.ops.attention.tensors import DTYPES, IN_A_CACHE, Tensors
from turnout.ops.library.replay import replayed
from turnout.ops.library.tensors import check_tensor


@replayed
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q (batch, seq_q, heads, d) over k (batch, seq_k, kv_heads, d) and v (batch, seq_k, kv_heads, dv).

    Returns the output, or with `return_attn_probs` the output and the log-sum-exp (batch, heads, seq_q). Masks set the
    last query level with the last key. A row that sees no key gives zeros, and a log-sum-exp of -inf. `deterministic`
    gives the gradient of q the same bits in every run, as all else has anyway.

    With `qv` (batch, seq_q, heads, dv), the scores are q . k + qv . v, and there is no backward pass.
    """
    name = "flash_attn_func"
    options = read_options(
        name,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=num_splits,
        pack_gqa=pack_gqa,
        sm_margin=sm_margin,
    )
    tensors = Tensors(q=q, k=k, v=v, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale, qv=qv)
    out, lse = attend(name, tensors, options, deterministic=deterministic)
    return (out, lse) if return_attn_probs else out


@replayed
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor | None,
    cu_seqlens_k: Tensor | None,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    seqused_q: Tensor | None = None,
    seqused_k: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention within sequences that lie end to end: q is (total_q, heads, d), and the log-sum-exp (heads, total_q).

    The kernel finds its work from `cu_seqlens`, so `max_seqlen_q` and `max_seqlen_k` are never read.
    """
    name = "flash_attn_varlen_func"
    options = read_options(
        name,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=num_splits,
        pack_gqa=pack_gqa,
        sm_margin=sm_margin,
    )
    tensors = Tensors(
        q=q,
        k=k,
        v=v,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        cu_seqlens_q=cu_seqlens_q,
        cu_seqlens_k=cu_seqlens_k,
        seqused_q=seqused_q,
        seqused_k=seqused_k,
    )
    out, lse = attend(name, tensors, options, deterministic=deterministic)
    return (out, lse) if return_attn_probs else out


@replayed
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | Tensor | None = None,
    rotary_seqlens: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a cache, after `k` and `v` are written into it from `cache_seqlens` on.

    With `return_softmax_lse` it returns four values: the output, the log-sum-exp, and each split's own of both.
    """
    name = "flash_attn_with_kvcache"
    options = read_options(
        name,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        num_splits=num_splits,
        pack_gqa=pack_gqa,
        sm_margin=sm_margin,
    )
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        cache_seqlens = whole_number(name, "cache_seqlens", cache_seqlens)
    tensors = Tensors(
        q=q,
        k=k_cache,
        v=v_cache,
        qv=qv,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        cu_seqlens_q=cu_seqlens_q,
        seqused_k=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        page_table=page_table,
        new_k=k,
        new_v=v,
        cu_seqlens_k_new=cu_seqlens_k_new,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        rotary_seqlens=rotary_seqlens,
        is_cache=True,
        names=IN_A_CACHE,
    )
    out, lse, out_parts, lse_parts = attend_over_cache(
        name, tensors, options, interleaved=bool(rotary_interleaved), shows_parts=return_softmax_lse
    )
    return (out, lse, out_parts, lse_parts) if return_softmax_lse else out


@replayed
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` of (batch, seq, 3, heads, d), or of (batch, seq, num_heads_q + 2 * kv_heads, d)."""
    name = "flash_attn_qkvpacked_func"
    check_tensor(name, "qkv", qkv, DTYPES)
    heads = None if num_heads_q is None else whole_number(name, "num_heads_q", num_heads_q)
    if qkv.dim() == 5 and qkv.shape[2] == 3 and heads in (None, qkv.shape[3]):
        q, k, v = qkv.unbind(2)
    elif qkv.dim() == 4 and heads is not None and heads < qkv.shape[2] and (qkv.shape[2] - heads) % 2 == 0:
        q = qkv[:, :, :heads]
        k, v = qkv[:, :, heads:].chunk(2, dim=2)
    else:
        raise ArgumentError(
            f"{name}: qkv must be (batch, seq, 3, heads, d), or (batch, seq, num_heads_q + 2 * kv_heads, d), "
            f"but it is {tuple(qkv.shape)} and num_heads_q is {num_heads_q}"
        )
    options = read_options(
        name,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        attention_chunk=attention_chunk,
        softcap=softcap,
        sm_margin=sm_margin,
    )
    tensors = Tensors(q=q, k=k, v=v, q_descale=q_descale, k_descale=k_descale, v_descale=v_descale)
    out, lse = attend(name, tensors, options, deterministic=deterministic)
    return (out, lse) if return_attn_probs else out


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor. The kernel schedules itself, and `flash_attn_with_kvcache` ignores this."""
    return torch.empty(0, dtype=torch.int32, device=getattr(cache_seqlens, "device", None))
