"""From FlashAttention-2's arguments to the operators of `turnout.ops.attention`."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout.dsl.errors import ArgumentError
from turnout.ops.attention.operators import attend, attend_over_cache, draw_rng
from turnout.ops.attention.options import Options, read_options, whole_number
from turnout.ops.attention.tensors import Tensors
from turnout.ops.fa2.weights import signed_weights
from turnout.ops.library.operators import autocast
from turnout.ops.library.tensors import HALVES, check_tensor


class Request(NamedTuple):
    """The options that every function but the cache's takes, in their order."""

    dropout_p: float
    softmax_scale: float | None
    causal: bool
    window_size: Sequence[int]
    softcap: float
    alibi_slopes: Tensor | None
    deterministic: bool
    return_attn_probs: bool


def run(function: str, tensors: Tensors, request: Request, longest: tuple[object, object] | None = None) -> Any:
    """What the function returns. For packed sequences, `longest` is the caller's `max_seqlen` of each side."""
    options = read_options(
        function,
        dropout_p=request.dropout_p,
        softmax_scale=request.softmax_scale,
        causal=request.causal,
        window_size=request.window_size,
        softcap=request.softcap,
    )
    q, k, v = autocast(tensors.q, tensors.k, tensors.v)
    check_halves(function, q)
    rng = draw_rng(q.device) if options.dropout_p else None
    tensors = tensors._replace(q=q, k=k, v=v, alibi_slopes=request.alibi_slopes, rng=rng)
    out, lse = _attend(function, tensors, options, request.deterministic)
    if not request.return_attn_probs:
        return out

    if longest is None:
        seq_q, seq_k = q.shape[1], k.shape[1]
    else:
        seq_q, seq_k = (whole_number(function, "max_seqlen", each) for each in longest)
    if not options.dropout_p:  # Many callers ask only for the log-sum-exp, at lengths where weights would not fit.
        return out, lse, out.new_zeros(()).expand(tensors.batch, q.shape[-2], seq_q, seq_k)
    return out, lse, signed_weights(partial(_attend, function), tensors, options, seq_q, seq_k)


def _attend(function: str, tensors: Tensors, options: Options, deterministic: bool = False) -> tuple[Tensor, Tensor]:
    if not tensors.is_cache:
        return attend(function, tensors, options, deterministic)
    # Pages are for serving, where the kernel should split the keys if it has too few queries to fill the card.
    out, lse, _, _ = attend_over_cache(
        function, tensors, options._replace(splits=0), interleaved=True, shows_parts=False
    )
    return out, lse


def check_halves(function: str, q: Tensor) -> None:
    """FlashAttention-2 has no FP8. The other tensors are later held to q's dtype."""
    check_tensor(function, "q", q, HALVES)


def unpacked(function: str, name: str, tensor: Tensor, leading: tuple[str, ...]) -> tuple[Tensor, ...]:
    """A view for each letter of `name`, which is "qkv" or "kv". `leading` names the dimensions that come before."""
    (tensor,) = autocast(tensor)
    check_tensor(function, name, tensor, HALVES)
    if tensor.dim() != len(leading) + 3 or tensor.shape[-3] != len(name):
        wanted = ", ".join([*leading, str(len(name)), "heads", "d"])
        raise ArgumentError(f"{function}: {name} has shape {tuple(tensor.shape)}, but must be ({wanted})")
    return tuple(tensor.unbind(-3))


def packed(
    function: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_q: Tensor,
    cu_k: Tensor,
    names: tuple[str, str] = ("cu_seqlens_q", "cu_seqlens_k"),
) -> Tensors:
    """Sequences that lie end to end. FlashAttention-2 needs both tables, which the caller knows by `names`."""
    for name, starts in zip(names, (cu_q, cu_k)):
        check_tensor(function, name, starts, (torch.int32,))
    called = {"cu_seqlens_q": names[0], "cu_seqlens_k": names[1]}
    return Tensors(q=q, k=k, v=v, cu_seqlens_q=cu_q, cu_seqlens_k=cu_k, names=called)


def in_pages(function: str, tensors: Tensors, block_table: Tensor) -> Tensors:
    """The table says where each sequence's keys lie, so `cu_seqlens_k` gives only their number."""
    cu_q, cu_k = tensors.cu_seqlens_q, tensors.cu_seqlens_k
    assert cu_q is not None and cu_k is not None
    if cu_k.dim() != 1 or cu_k.shape != cu_q.shape:
        raise ArgumentError(
            f"{function}: cu_seqlens_q and cu_seqlens_k must each be (batch + 1), but they are {tuple(cu_q.shape)} and "
            f"{tuple(cu_k.shape)}"
        )
    names = {"page_table": "block_table", "seqused_k": "cu_seqlens_k"}
    lengths = cu_k[1:] - cu_k[:-1]
    return tensors._replace(cu_seqlens_k=None, seqused_k=lengths, page_table=block_table, is_cache=True, names=names)
