"""The public functions. Each takes its own packing apart, and `calls.py` does the rest."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from turnout.ops.attention.operators import attend_over_cache
from turnout.ops.attention.options import read_options, whole_number
from turnout.ops.attention.tensors import IN_A_CACHE, Tensors
from turnout.ops.fa2.calls import Request, check_halves, in_pages, packed, run, unpacked
from turnout.ops.library.replay import replayed


@replayed
def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q (batch, seq_q, heads, d) over k and v (batch, seq_k, kv_heads, d).

    Masks set the last query level with the last key. `alibi_slopes` is (heads,) or (batch, heads), in float32. With
    `return_attn_probs` it returns the output, the log-sum-exp (batch, heads, seq_q), and for tests of dropout, the
    weights (batch, heads, seq_q, seq_k), negated where they were dropped. Without dropout those are all zero.
    """
    request = Request(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    return run("fa2.flash_attn_func", Tensors(q=q, k=k, v=v), request)


@replayed
def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` of q, k and v in one tensor of (batch, seq, 3, heads, d)."""
    name = "fa2.flash_attn_qkvpacked_func"
    request = Request(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    q, k, v = unpacked(name, "qkv", qkv, leading=("batch", "seq"))
    return run(name, Tensors(q=q, k=k, v=v), request)


@replayed
def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with k and v in one tensor of (batch, seq_k, 2, kv_heads, d)."""
    name = "fa2.flash_attn_kvpacked_func"
    request = Request(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    k, v = unpacked(name, "kv", kv, leading=("batch", "seq_k"))
    return run(name, Tensors(q=q, k=k, v=v), request)


@replayed
def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
) -> Any:
    """Attention within sequences that lie end to end: q is (total_q, heads, d), and the log-sum-exp (heads, total_q).

    With `block_table` (batch, pages), k and v are (all pages, page size, kv_heads, d), and there is no backward pass.
    `max_seqlen_q` and `max_seqlen_k` only give the shape of the weights, for `return_attn_probs`.
    """
    name = "fa2.flash_attn_varlen_func"
    request = Request(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    tensors = packed(name, q, k, v, cu_seqlens_q, cu_seqlens_k)
    if block_table is not None:
        tensors = in_pages(name, tensors, block_table)
    return run(name, tensors, request, longest=(max_seqlen_q, max_seqlen_k))


@replayed
def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Tensor,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` of q, k and v in one tensor of (total, 3, heads, d)."""
    name = "fa2.flash_attn_varlen_qkvpacked_func"
    request = Request(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    q, k, v = unpacked(name, "qkv", qkv, leading=("total",))
    tensors = packed(name, q, k, v, cu_seqlens, cu_seqlens, names=("cu_seqlens", "cu_seqlens"))
    return run(name, tensors, request, longest=(max_seqlen, max_seqlen))


@replayed
def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with k and v in one tensor of (total_k, 2, kv_heads, d)."""
    name = "fa2.flash_attn_varlen_kvpacked_func"
    request = Request(
        dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs
    )
    k, v = unpacked(name, "kv", kv, leading=("total_k",))
    tensors = packed(name, q, k, v, cu_seqlens_q, cu_seqlens_k)
    return run(name, tensors, request, longest=(max_seqlen_q, max_seqlen_k))


@replayed
def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Attention over a cache, after `k` and `v` are written into it from `cache_seqlens` on. It has no backward pass.

    With `return_softmax_lse` it returns the output and the log-sum-exp (batch, heads, seq_q).
    """
    name = "fa2.flash_attn_with_kvcache"
    check_halves(name, q)
    options = read_options(
        name,
        softmax_scale=softmax_scale,
        causal=causal,
        window_size=window_size,
        softcap=softcap,
        num_splits=num_splits,
    )
    if cache_seqlens is not None and not isinstance(cache_seqlens, Tensor):
        cache_seqlens = whole_number(name, "cache_seqlens", cache_seqlens)
    tensors = Tensors(
        q=q,
        k=k_cache,
        v=v_cache,
        alibi_slopes=alibi_slopes,
        seqused_k=cache_seqlens,
        cache_batch_idx=cache_batch_idx,
        cache_leftpad=cache_leftpad,
        page_table=block_table,
        new_k=k,
        new_v=v,
        rotary_cos=rotary_cos,
        rotary_sin=rotary_sin,
        is_cache=True,
        names={**IN_A_CACHE, "page_table": "block_table"},
    )
    out, lse, _, _ = attend_over_cache(name, tensors, options, interleaved=bool(rotary_interleaved), shows_parts=False)
    return (out, lse) if return_softmax_lse else out
