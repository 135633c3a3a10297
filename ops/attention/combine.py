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
    tensors = {"out_partial": out_partial, "lse_partial": lse_partial}
    if out is not None:
        tensors["out"] = out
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


# Two operators, since a schema must say whether an argument is written. In both, `levels` is the parts' log-sum-exps.


def _run(parts: Tensor, levels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return _combine(parts, levels, None, dtype)


def _run_into(parts: Tensor, levels: Tensor, out: Tensor) -> Tensor:
    _, lse = _combine(parts, levels, out, out.dtype)
    return lse


def _lse(parts: Tensor, levels: Tensor, *_: object) -> Tensor:
    return levels.new_empty(levels.shape[1:], dtype=torch.float32)


def _results(parts: Tensor, levels: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    return parts.new_empty(parts.shape[1:], dtype=dtype), _lse(parts, levels)


_merged = Operator("flash_attn_combine", _run, _results)
_merged_into = Operator("flash_attn_combine_into", _run_into, _lse, mutates=("out",))


def _combine(parts: Tensor, part_lse: Tensor, out: Tensor | None, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """Calls the kernel, which takes float32 parts, and rows that start and end on 16 bytes. Others are copied."""
    splits, *tokens, head_size = parts.shape
    padded_shape = (*tokens, padded(max(head_size, 1), dtype))
    parts, part_lse = parts.float(), part_lse.float()
    if padded_shape[-1] != head_size or not is_readable(parts, -1):
        parts = copied(parts, (splits, *padded_shape))
    if out is not None and head_size and is_readable(out, -1):
        result = out
    else:
        result = parts.new_empty(padded_shape, dtype=dtype)
    lse = part_lse.new_empty(tokens)
    attention_combine(parts=parts, part_lse=part_lse, out=result, lse=lse)
    if out is None:
        return result[..., :head_size].contiguous(), lse
    if result is not out:
        out.copy_(result[..., :head_size])
    return out, lse
