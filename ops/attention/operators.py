"""Attention's two `torch.library` operators: a plain one that has gradients, and one that may write a cache.

An operator takes only tensors and numbers, and its function's parameters are its schema. So `attend` spreads a call's
two records out, and each operator's function gathers them again.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from turnout.dsl.errors import UnsupportedError
from turnout.ops.attention.call import results_for, run_forward
from turnout.ops.attention.gradients import Saved, gradients_of
from turnout.ops.attention.options import Options
from turnout.ops.attention.tensors import Tensors, check_cache_rows, checked
from turnout.ops.library.operators import Operator, autocast, by_name, differentiate, no_backward
from turnout.ops.library.tensors import padded


def attend(function: str, tensors: Tensors, options: Options, deterministic: bool = False) -> tuple[Tensor, Tensor]:
    """Checks a call that has no cache, and gives its output and log-sum-exp. Errors speak of `function`."""
    q, k, v, qv = autocast(tensors.q, tensors.k, tensors.v, tensors.qv)
    if q is not tensors.q or k is not tensors.k or v is not tensors.v or qv is not tensors.qv:
        tensors = tensors._replace(q=q, k=k, v=v, qv=qv)
    tensors = checked(function, tensors)
    if hasattr(q, "placements"):  # A DTensor. Its package is slow to import, so the rules wait until now.
        import turnout.ops.attention.sharding  # noqa: F401

        if options.dropout_p or tensors.bias is not None:
            raise UnsupportedError(f"{function}: DTensors take no dropout and no mask tensor; pass their to_local()")
    out, lse = _plain(
        q=q,
        k=k,
        v=v,
        q_descale=tensors.q_descale,
        k_descale=tensors.k_descale,
        v_descale=tensors.v_descale,
        cu_q=tensors.cu_seqlens_q,
        cu_k=tensors.cu_seqlens_k,
        used_q=tensors.seqused_q,
        used_k=tensors.seqused_k,
        qv=qv,
        slopes=tensors.alibi_slopes,
        bias=tensors.bias,
        rng=_rng_for(tensors, options),
        deterministic=bool(deterministic),
        **options._asdict(),
    )
    return out, lse


def attend_over_cache(
    function: str, tensors: Tensors, options: Options, *, interleaved: bool, shows_parts: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The output, the log-sum-exp, and each split's own of both. The last two are empty unless `shows_parts`."""
    tensors = checked(function, tensors)
    results: tuple[Tensor, Tensor, Tensor, Tensor] = _over_cache(
        q=tensors.q,
        k=tensors.k,
        v=tensors.v,
        q_descale=tensors.q_descale,
        k_descale=tensors.k_descale,
        v_descale=tensors.v_descale,
        cu_q=tensors.cu_seqlens_q,
        cu_k=tensors.cu_seqlens_k,
        used_q=tensors.seqused_q,
        used_k=tensors.seqused_k,
        rows=tensors.cache_batch_idx,
        leftpad=tensors.cache_leftpad,
        pages=tensors.page_table,
        new_k=tensors.new_k,
        new_v=tensors.new_v,
        cu_new=tensors.cu_seqlens_k_new,
        cos=tensors.rotary_cos,
        sin=tensors.rotary_sin,
        rotary_at=tensors.rotary_seqlens,
        qv=tensors.qv,
        slopes=tensors.alibi_slopes,
        rng=_rng_for(tensors, options),
        interleaved=interleaved,
        shows_parts=shows_parts,
        **options._asdict(),
    )
    return results


def draw_rng(device: torch.device) -> Tensor:
    """A seed and an offset for dropout, from torch's generator for the device.

    Torch draws them on the device itself. So they follow its seed, are new in each replay of a CUDA graph, and are the
    same again when activation checkpointing repeats the call. The operators are then plain functions of their inputs.
    """
    return torch.randint(2**62, (2,), dtype=torch.int64, device=device)


def _rng_for(tensors: Tensors, options: Options) -> Tensor | None:
    if not options.dropout_p:
        return None
    return draw_rng(tensors.q.device) if tensors.rng is None else tensors.rng


def _run_plain(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    used_q: Tensor | None,
    used_k: Tensor | None,
    qv: Tensor | None,
    slopes: Tensor | None,
    bias: Tensor | None,
    rng: Tensor | None,
    scale: float | None,
    left: int,
    right: int,
    chunk: int,
    cap: float,
    splits: int,
    pack_gqa: bool | None,
    margin: int,
    dropout_p: float,
    deterministic: bool,  # Only the backward pass reads it.
) -> tuple[Tensor, Tensor]:
    tensors = Tensors(
        q=q,
        k=k,
        v=v,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        cu_seqlens_q=cu_q,
        cu_seqlens_k=cu_k,
        seqused_q=used_q,
        seqused_k=used_k,
        qv=qv,
        alibi_slopes=slopes,
        bias=bias,
        rng=rng,
    )
    options = Options(scale, left, right, chunk, cap, splits, pack_gqa, margin, dropout_p)
    out, lse, _ = run_forward(tensors, options)
    return out, lse


def _save_for_backward(inputs: Sequence[Any], output: Sequence[Tensor]) -> list[Any]:
    out, lse = output
    named = dict(zip(_plain.names, inputs), out=out, lse=lse)
    return [named["qv"], *(named[name] for name in Saved._fields)]


def _backward_of_plain(
    needed: Sequence[bool], given: Sequence[Tensor], qv: Tensor | None, *kept: Any
) -> list[Tensor | None]:
    dout, dlse = given
    saved = Saved(*kept)
    if qv is None:
        learns_bias = needed[_plain.names.index("bias")]
        found = dict(zip(("q", "k", "v", "bias"), gradients_of(saved, dout, dlse, learns_bias)))
    else:
        inputs = {"q": saved.q, "k": saved.k, "v": saved.v, "qv": qv}
        found = {name: no_backward(dout, x, "attention with qv") for name, x in inputs.items()}
    return [found.get(name) for name in _plain.names]


_plain = Operator("flash_attn", _run_plain, results_for)
differentiate(_plain.op, _backward_of_plain, _save_for_backward)


def _run_over_cache(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q_descale: Tensor | None,
    k_descale: Tensor | None,
    v_descale: Tensor | None,
    cu_q: Tensor | None,
    cu_k: Tensor | None,
    used_q: Tensor | None,
    used_k: Tensor | None,
    rows: Tensor | None,
    leftpad: Tensor | None,
    pages: Tensor | None,
    new_k: Tensor | None,
    new_v: Tensor | None,
    cu_new: Tensor | None,
    cos: Tensor | None,
    sin: Tensor | None,
    rotary_at: Tensor | None,
    qv: Tensor | None,
    slopes: Tensor | None,
    rng: Tensor | None,
    scale: float | None,
    left: int,
    right: int,
    chunk: int,
    cap: float,
    splits: int,
    pack_gqa: bool | None,
    margin: int,
    dropout_p: float,
    interleaved: bool,
    shows_parts: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    tensors = Tensors(
        q=q,
        k=k,
        v=v,
        q_descale=q_descale,
        k_descale=k_descale,
        v_descale=v_descale,
        cu_seqlens_q=cu_q,
        cu_seqlens_k=cu_k,
        seqused_q=used_q,
        seqused_k=used_k,
        cache_batch_idx=rows,
        cache_leftpad=leftpad,
        page_table=pages,
        new_k=new_k,
        new_v=new_v,
        cu_seqlens_k_new=cu_new,
        rotary_cos=cos,
        rotary_sin=sin,
        rotary_seqlens=rotary_at,
        qv=qv,
        alibi_slopes=slopes,
        rng=rng,
        is_cache=True,
    )
    options = Options(scale, left, right, chunk, cap, splits, pack_gqa, margin, dropout_p)
    check_cache_rows("flash_attn_with_kvcache", tensors)
    out, lse, parts = run_forward(tensors, options, interleaved=interleaved, shows_parts=shows_parts)
    if shows_parts and parts is not None:
        return out, lse, parts.out, parts.lse
    return out, lse, lse.new_empty(0), lse.new_empty(0)


def _results_over_cache(
    q: Tensor, k: Tensor, v: Tensor, cu_q: Tensor | None, pages: Tensor | None, splits: int, shows_parts: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Allocates what `_run_over_cache` returns, from shapes alone."""
    if shows_parts and not splits:
        raise UnsupportedError("flash_attn_with_kvcache: to be compiled, return_softmax_lse needs num_splits above 0")
    out, lse = results_for(q, k, v)
    tensors = Tensors(q=q, k=k, v=v, cu_seqlens_q=cu_q, page_table=pages)
    if not (shows_parts and q.numel() and tensors.has_keys and splits > 1):
        return out, lse, lse.new_empty(0), lse.new_empty(0)
    width = padded(v.shape[-1], v.dtype)
    return out, lse, lse.new_empty((splits, *lse.shape, width)), lse.new_empty((splits, *lse.shape))


_over_cache = Operator(
    "flash_attn_with_kvcache", _run_over_cache, by_name(_results_over_cache, _run_over_cache), mutates=("k", "v")
)
