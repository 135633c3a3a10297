"""`flash_attn_func`, with FlashAttention-3's signature, over the attention kernel."""

import math
import numbers
from collections.abc import Sequence
from typing import Any

import torch

from turnout.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from turnout.kernels.attention import HEAD_DIM, attention
from turnout.ops._tensors import check_halves, copied, forward_only, is_readable, padded

MAX_HEAD_SIZE = max(map(int, HEAD_DIM.values))  # type: ignore[arg-type]


def flash_attn_func(
    q: torch.Tensor,
    k: torch.Tensor,
    v: torch.Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: torch.Tensor | None = None,
    q_descale: torch.Tensor | None = None,
    k_descale: torch.Tensor | None = None,
    v_descale: torch.Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """Attention of q (batch, seq_q, heads, d) over k and v (batch, seq_k, kv_heads, d).

    Returns the output, or with `return_attn_probs` the output and the log-sum-exp (batch, heads, seq_q). A causal
    mask's diagonal ends at the last key. A row that sees no key gives zeros, and a log-sum-exp of -inf. The result is
    always deterministic, and the descales apply only to FP8, so they are ignored.
    """
    check_halves("flash_attn_func", q=q, k=k, v=v)
    _check_shapes(q, k, v)
    if len(window_size) != 2:
        raise ArgumentError(f"flash_attn_func: window_size must be (left, right), not {window_size!r}")
    left, right = map(int, window_size)
    unbuilt = {
        "qv": qv is not None,
        "window_size": left >= 0 or (right > 0 and not causal),
        "attention_chunk": attention_chunk != 0,
        "softcap": softcap > 0,
        "num_splits": num_splits not in (0, 1),
        "pack_gqa": bool(pack_gqa),
        "sm_margin": sm_margin != 0,
    }
    for option, asked in unbuilt.items():
        if asked:
            raise UnsupportedError(f"flash_attn_func: {option} is not supported; leave it at its default")
    scale = _scale(softmax_scale, q.shape[-1])
    mask = "causal" if causal or right == 0 else "none"
    out, lse = forward_only("flash_attn_func", lambda: _attend(q, k, v, scale, mask), q, k, v)
    return (out, lse) if return_attn_probs else out


def _check_shapes(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> None:
    kind: type[Exception] = ArgumentError
    if not q.dim() == k.dim() == v.dim() == 4:
        fault = "each must have the shape (batch, sequence, heads, head size)"
    elif k.shape[:3] != v.shape[:3]:
        fault = "k and v must agree in batch, sequence and heads"
    elif (q.shape[0], q.shape[3]) != (k.shape[0], k.shape[3]):
        fault = "q and k must agree in batch and head size"
    elif v.shape[3] != q.shape[3]:
        kind, fault = UnsupportedError, "a head size for v that differs from q's is not supported"
    elif q.shape[2] % k.shape[2] if k.shape[2] else q.shape[2]:
        fault = "q's heads must be a multiple of k's and v's"
    elif not 0 < q.shape[3] <= MAX_HEAD_SIZE:
        fault = f"the head size (axis head_dim) must be from 1 to {MAX_HEAD_SIZE}"
    else:
        return
    raise kind(f"flash_attn_func: {fault}, but q is {tuple(q.shape)}, k {tuple(k.shape)} and v {tuple(v.shape)}")


def _scale(given: Any, head_size: int) -> float:
    if given is None:
        return float(head_size**-0.5)
    if not (isinstance(given, numbers.Real) or getattr(given, "ndim", None) == 0):
        raise ArgumentTypeError(f"flash_attn_func: softmax_scale must be a number, not {given!r}")
    if not math.isfinite(given):
        raise ArgumentError(f"flash_attn_func: softmax_scale must be finite, not {given}")
    return float(given)


def _attend(
    q: torch.Tensor, k: torch.Tensor, v: torch.Tensor, scale: float, mask: str
) -> tuple[torch.Tensor, torch.Tensor]:
    batch, seq_q, heads, d = q.shape
    if not (q.numel() and k.numel()):
        return q.new_zeros(q.shape), q.new_full((batch, heads, seq_q), -math.inf, dtype=torch.float32)
    if scale < 0:  # The kernel takes each row's maximum before it scales.
        q, scale = -q, -scale
    q, k, v = (x if is_readable(x, 3) else copied(x, (*x.shape[:3], padded(d))) for x in (q, k, v))
    out, lse = q.new_empty(q.shape), q.new_empty((batch, heads, seq_q), dtype=torch.float32)
    attention(q, k, v, out, lse, scale, mask=mask)
    return out if d == padded(d) else out[..., :d].contiguous(), lse
