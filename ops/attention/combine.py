"""`flash_attn_combine`, over the attention_combine kernel."""

import torch
from torch import Tensor

from turnout.dsl.errors import ArgumentError, ArgumentTypeError
from turnout.kernels.attention.combine import attention_combine
from turnout.ops.library.operators import Operator
from turnout.ops.library.tensors import FLOATS, check_devices, check_tensor, copied, is_readable, padded


def flash_attn_combine(
    out_partial: Tensor, lse_partial: Tensor, out: Tensor | None = None, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Merges outputs (splits, batch, seq, heads, d) by their log-sum-exps (splits, batch, seq, heads).

    Returns the output, by default in the parts' dtype, and its log-sum-exp (batch, seq, heads).
    """
    name = "flash_attn_combine"
    tensors = {"out_partial": out_partial, "lse_partial": lse_partial} | ({} if out is None else {"out": out})
    for argument, tensor in tensors.items():
        check_tensor(name, argument, tensor, FLOATS)
    check_devices(name, **tensors)
    shape = out_partial.shape
    if len(shape) != 5 or lse_partial.shape != shape[:-1] or (out is not None and out.shape != shape[1:]):
        listed = ", ".join(f"{argument} is {tuple(tensor.shape)}" for argument, tensor in tensors.items())
        raise ArgumentError(
            f"{name}: out_partial must be (splits, batch, seq, heads, d), lse_partial that without d, and out that "
            f"without splits, but {listed}"
        )
    dtype = out_dtype or (out_partial if out is None else out).dtype
    if dtype not in FLOATS or (out is not None and out.dtype is not dtype):
        raise ArgumentTypeError(f"{name}: out_dtype must be float32, float16 or bfloat16, and that of out, not {dtype}")
    if out is None:
        return _merged(out_partial, lse_partial, dtype)  # type: ignore[no-any-return]
    if torch.is_grad_enabled() and (out_partial.requires_grad or lse_partial.requires_grad):
        result, lse = _merged(out_partial, lse_partial, dtype)  # Autograd must see where `out` came from.
        return out.copy_(result), lse
    return out, _merged_into(out_partial, lse_partial, out)


def _run(parts: Tensor, levels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _combine(parts, levels, None, dtype)


def _run_into(parts: Tensor, levels: Tensor, out: Tensor) -> Tensor:
    return _combine(parts, levels, out, out.dtype)[1]


def _lse(parts: Tensor, levels: Tensor, *_: object) -> Tensor:
    return levels.new_empty(levels.shape[1:], dtype=torch.float32)


def _results(parts: Tensor, levels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return parts.new_empty(parts.shape[1:], dtype=dtype), _lse(parts, levels)


_merged = Operator("flash_attn_combine", _run, _results)
_merged_into = Operator("flash_attn_combine_into", _run_into, _lse, mutates=("out",))


def _combine(parts: Tensor, levels: Tensor, out: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    parts, levels, d = parts.float(), levels.float(), parts.shape[-1]
    shape = (*parts.shape[1:-1], padded(max(d, 1), dtype))
    if shape[-1] != d or not is_readable(parts, -1):
        parts = copied(parts, (parts.shape[0], *shape))
    result = out if out is not None and d and is_readable(out, -1) else parts.new_empty(shape, dtype=dtype)
    lse = levels.new_empty(levels.shape[1:])
    attention_combine(parts, levels, result, lse)
    if out is None:
        return result[..., :d].contiguous(), lse
    return out if result is out else out.copy_(result[..., :d]), lse
