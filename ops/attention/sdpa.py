"""`scaled_dot_product_attention`, with torch's signature and its causal rule."""

import math
from typing import Any

import torch
from torch import Tensor

from turnout.dsl.errors import ArgumentError, ArgumentTypeError, UnsupportedError
from turnout.ops.attention.operators import attend
from turnout.ops.attention.options import read_options
from turnout.ops.attention.tensors import Tensors
from turnout.ops.library.operators import autocast
from turnout.ops.library.replay import replayed
from turnout.ops.library.tensors import FLOATS, HALVES, check_alike, check_devices, check_tensor

NAME = "scaled_dot_product_attention"


@replayed
def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Attention over (..., heads, sequence, head size). Under `is_causal`, query i sees keys 0 to i.

    `attn_mask` is true where a query sees a key, or is added to the scores. One that is added has a gradient.
    As in torch, `dropout_p` drops weights in training and in evaluation alike.
    """
    query, key, value = autocast(query, key, value)
    if getattr(query, "dtype", None) is torch.float32:
        raise UnsupportedError(f"{NAME}: query is float32, and tensor cores need float16 or bfloat16; convert it")
    if is_causal not in (True, False):
        raise ArgumentTypeError(f"{NAME}: is_causal must be True or False, not {is_causal!r}")
    if getattr(scale, "requires_grad", False):
        raise ArgumentTypeError(f"{NAME}: scale has no gradient; multiply query by it, and pass scale=1.0")
    if is_causal and attn_mask is not None:
        raise ArgumentError(f"{NAME}: give is_causal or attn_mask, not both")
    check_alike(NAME, HALVES, query=query, key=key, value=value)
    batch, heads, kv_heads = _leading(query, key, value, enable_gqa)
    q = _by_tokens(query, batch, heads)
    k = _by_tokens(key, batch, kv_heads)
    v = _by_tokens(value, batch, kv_heads)
    queries, keys = q.shape[1], k.shape[1]
    window = (-1, -1)
    if hasattr(attn_mask, "seq_len_kv"):  # torch's CausalBias is a tensor whose elements mean nothing.
        is_causal = _is_upper_left(attn_mask, queries, keys)
        attn_mask = None
        window = (-1, 0)  # The kernel's own causal mask, which is torch's lower right.
    if is_causal:
        window = (-1, max(queries - keys, 0))
        if keys > queries:  # The kernel's diagonal ends at the last key, so drop those that no query sees.
            k, v = k[:, :queries], v[:, :queries]
    options = read_options(NAME, softmax_scale=scale, window_size=window, dropout_p=dropout_p)
    bias = None if attn_mask is None else _bias(attn_mask, q, (*batch, heads, queries, keys))
    out, _ = attend(NAME, Tensors(q=q, k=k, v=v, bias=bias), options)
    shape = (*batch, heads, queries, out.shape[-1])
    rank = max(query.dim(), key.dim(), value.dim())  # Matrices have no dimension of heads, and nor does their result.
    return out.transpose(1, 2).reshape(shape[-rank:])


def _leading(query: Tensor, key: Tensor, value: Tensor, grouped: bool) -> tuple[tuple[int, ...], int, int]:
    """The dimensions before the heads, the heads, and those of the keys and values, once all have broadcast."""
    tensors = (query, key, value)
    heads, k_heads, v_heads = (x.shape[-3] if x.dim() > 2 else 1 for x in tensors)
    kv_heads = max(k_heads, v_heads)
    heads = kv_heads if heads == 1 else heads
    fault = None
    if min(x.dim() for x in tensors) < 2:
        fault = "each needs the dimensions (..., sequence, head size)"
    elif key.shape[-2] != value.shape[-2]:
        fault = "key and value must agree in sequence"
    elif (k_heads != v_heads and min(k_heads, v_heads) != 1) or not (grouped or kv_heads == 1 or kv_heads == heads):
        fault = "their heads must agree" if grouped else "their heads must agree, unless enable_gqa=True"
    else:
        try:
            return tuple(torch.broadcast_shapes(*(x.shape[:-3] for x in tensors))), heads, kv_heads  # type: ignore[no-untyped-call]
        except RuntimeError:
            fault = "their leading dimensions must broadcast"
    shapes = f"query is {tuple(query.shape)}, key {tuple(key.shape)} and value {tuple(value.shape)}"
    raise ArgumentError(f"{NAME}: {fault}, but {shapes}")


def _is_upper_left(bias: Any, queries: int, keys: int) -> bool:
    """Whether a `CausalBias` starts its diagonal at the first key. Otherwise it ends it at the last."""
    if (bias.seq_len_q, bias.seq_len_kv) != (queries, keys):
        raise ArgumentError(
            f"{NAME}: attn_mask is a causal bias for {bias.seq_len_q} queries and {bias.seq_len_kv} keys, "
            f"but there are {queries} and {keys}"
        )
    return bool(bias.variant.name == "UPPER_LEFT")


def _by_tokens(x: Tensor, batch: tuple[int, ...], heads: int) -> Tensor:
    """From torch's (..., heads, sequence, head size) to the kernel's (batch, sequence, heads, head size)."""
    shape = (heads, *x.shape[-2:])
    return x.expand(*batch, *shape).reshape(math.prod(batch), *shape).transpose(1, 2)


def _bias(mask: Tensor, q: Tensor, shape: tuple[int, ...]) -> Tensor:
    """The mask as a term to add to the scores, of (batch, heads, queries, keys). `shape` is that of torch's scores.

    Where the mask broadcasts, so does the term. Its gradient is then no larger than the mask.
    """
    check_tensor(NAME, "attn_mask", mask, (torch.bool, *FLOATS))
    check_devices(NAME, query=q, attn_mask=mask)
    if mask.dim() > len(shape) or any(n != 1 and n != want for n, want in zip(mask.shape[::-1], shape[::-1])):
        raise ArgumentError(f"{NAME}: attn_mask has shape {tuple(mask.shape)}, which does not broadcast to {shape}")
    bias = as_bias(mask, q.dtype)[(None,) * (len(shape) - mask.dim())]
    last_three = bias.shape[-3:]
    if all(size == 1 for size in bias.shape[:-3]):
        return bias.reshape(1, *last_three)
    return bias.expand(*shape[:-3], *last_three).reshape(q.shape[0], *last_three)


def as_bias(mask: Tensor, dtype: torch.dtype) -> Tensor:
    """A boolean mask becomes 0 where it is true and -inf elsewhere. Any other is a bias already."""
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -math.inf) if mask.dtype is torch.bool else mask
