"""The backward pass of `flash_attn_func` and its kin, over the attention_backward kernel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout.kernels.attention.alibi import attention_backward_sloped
from turnout.kernels.attention.backward import attention_backward
from turnout.kernels.attention.biased_backward import attention_backward_biased_learned
from turnout.ops.attention.call import Bound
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
    slopes: Tensor | None = None
    bias: Tensor | None = None
    rng: Tensor | None = None
    dropout_p: float = 0.0


def gradients_of(saved: Saved, dout: Tensor, dlse: Tensor, learns_bias: bool = False) -> Sequence[Tensor]:
    """From those of the output and the log-sum-exp: those of q, k and v, and with `learns_bias`, of the bias."""
    if saved.q.dtype not in HALVES:
        return [no_backward(dout, x, "attention in FP8") for x in (saved.q, saved.k, saved.v)]
    dq, dk, dv, dbias = _backward(dout=dout, dlse=dlse, learns_bias=learns_bias, **saved._asdict())
    return (dq, dk, dv, dbias) if learns_bias else (dq, dk, dv)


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
    slopes: Tensor | None,
    bias: Tensor | None,
    rng: Tensor | None,
    dropout_p: float,
    learns_bias: bool,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    saved = Saved(
        q=q,
        k=k,
        v=v,
        out=out,
        lse=lse,
        cu_q=cu_q,
        cu_k=cu_k,
        used_q=used_q,
        used_k=used_k,
        scale=scale,
        left=left,
        right=right,
        chunk=chunk,
        cap=cap,
        deterministic=deterministic,
        rng=rng,
        dropout_p=dropout_p,
    )
    is_deterministic = deterministic or torch.are_deterministic_algorithms_enabled()
    sums_for_bias = _sums_for_bias(bias, q, k, is_deterministic) if bias is not None and learns_bias else None
    dq, dk, dv = run_backward(saved, dout, dlse, _kernel_for(q, k, slopes, bias, sums_for_bias))
    dbias = q.new_empty(0)
    if bias is not None and sums_for_bias is not None:
        dbias = sums_for_bias.sum_to_size(bias.shape).to(bias.dtype)
    return dq, dk, dv, dbias


def run_backward(
    saved: Saved, dout: Tensor, dlse: Tensor, bound: Bound, has_span: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    """The gradients of q, k and v, by one of the backward kernels. `has_span` says that it is bound to a `span`."""
    head_size, value_size = saved.q.shape[-1], saved.v.shape[-1]
    has_no_sequence = any(starts is not None and len(starts) < 2 for starts in (saved.cu_q, saved.cu_k))
    if has_no_sequence or not (saved.q.numel() and saved.k.numel()):
        dq, dk, dv = gradients_for(saved.q, saved.k, saved.v)
        return dq.zero_(), dk.zero_(), dv.zero_()

    q, k, v = readable(saved.q), readable(saved.k), readable(saved.v)
    dq, dk, dv = gradients_for(q, k, v)
    kernel, for_its_hooks = bound
    geometry: dict[str, Any] = {name: getattr(saved, name) for name in ("cu_q", "cu_k", "left", "right", "chunk")}
    memory = working_memory(
        in_rows(q),
        in_rows(k),
        deterministic=saved.deterministic or torch.are_deterministic_algorithms_enabled(),
        value_size=v.shape[-1],
        has_span=has_span,
        is_sparse="q_indices" in for_its_hooks,
        **geometry,
    )
    kernel(
        q=in_rows(q),
        k=in_rows(k),
        v=in_rows(v),
        out=in_rows(readable(saved.out)),
        lse=in_rows(saved.lse, 3),
        dout=in_rows(readable(dout)),
        dlse=in_rows(dlse, 3),
        dq=in_rows(dq),
        dk=in_rows(dk),
        dv=in_rows(dv),
        scale=head_size**-0.5 if saved.scale is None else saved.scale,
        cap=saved.cap,
        used_q=saved.used_q,
        used_k=saved.used_k,
        dropout_p=saved.dropout_p,
        rng=saved.rng,
        **geometry,
        **for_its_hooks,
        **memory,
    )
    return cropped(dq, head_size), cropped(dk, head_size), cropped(dv, value_size)


def _sums_for_bias(bias: Tensor, q: Tensor, k: Tensor, is_deterministic: bool) -> Tensor:
    """Zeros, to which the kernel adds the gradient of each score.

    Where the bias broadcasts, several scores meet in one element, in no fixed order. So a deterministic pass gives each
    score an element of its own.
    """
    batch, seq_q, heads, _ = q.shape
    leading = (batch, heads, seq_q) if is_deterministic else bias.shape[:3]
    return bias.new_zeros((*leading, k.shape[1]), dtype=torch.float32)


def _kernel_for(q: Tensor, k: Tensor, slopes: Tensor | None, bias: Tensor | None, dbias: Tensor | None) -> Bound:
    """The one whose score hook adds what the forward pass added, and that hook's keywords."""
    if slopes is not None:
        return attention_backward_sloped, {"slopes": slopes.resolve_neg()}
    if bias is None:
        return attention_backward, {}
    seq_q, seq_k = q.shape[1], k.shape[1]
    shape = (*bias.shape[:3], seq_k) if dbias is None else dbias.shape
    bias = bias.resolve_neg().expand(shape)
    return attention_backward_biased_learned, {"bias": bias, "dbias": dbias, "first_query": seq_k - seq_q}


def gradients_for(q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Allocates the three gradients."""
    return q.new_empty(q.shape), k.new_empty(k.shape), v.new_empty(v.shape)


def _results_for(
    q: Tensor, k: Tensor, v: Tensor, bias: Tensor | None, learns_bias: bool
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Allocates what the operator returns. The last is empty unless it is the gradient of a bias."""
    dbias = bias.new_empty(bias.shape) if bias is not None and learns_bias else q.new_empty(0)
    return *gradients_for(q, k, v), dbias


_backward = Operator("flash_attn_backward", _run_backward, by_name(_results_for, _run_backward))
