"""The tensors of one attention call, and checks that speak of them as the caller does."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout.dsl.errors import ArgumentError, UnsupportedError
from turnout.kernels.attention.axes import SIZES
from turnout.ops.library.tensors import HALVES, check_alike, check_devices, check_tensor, is_readable

FP8 = torch.float8_e4m3fn
DTYPES = (*HALVES, FP8)
_DESCALES = ("q_descale", "k_descale", "v_descale")
_IN_A_CACHE = {"k": "k_cache", "v": "v_cache", "new_k": "k", "new_v": "v", "seqused_k": "cache_seqlens"}


class Tensors(NamedTuple):
    q: Tensor
    k: Tensor
    v: Tensor
    q_descale: Tensor | None
    k_descale: Tensor | None
    v_descale: Tensor | None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | int | None = None
    cache_batch_idx: Tensor | None = None
    cache_leftpad: Tensor | None = None
    page_table: Tensor | None = None
    new_k: Tensor | None = None
    new_v: Tensor | None = None
    cu_seqlens_k_new: Tensor | None = None
    rotary_cos: Tensor | None = None
    rotary_sin: Tensor | None = None
    rotary_seqlens: Tensor | None = None
    is_cache: bool = False

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def room(self) -> int:
        """The most keys that a sequence can have."""
        return self.k.shape[-3] * (1 if self.page_table is None else self.page_table.shape[1])

    def called(self, field: str) -> str:
        return _IN_A_CACHE.get(field, field) if self.is_cache else field


def checked(function: str, t: Tensors) -> Tensors:
    """The tensors, with one length for all spelled out."""
    _check_heads(function, t)
    if t.cu_seqlens_q is not None:
        _check(function, t, "cu_seqlens_q", torch.int32, ("batch + 1", None))
        if not t.cu_seqlens_q.numel():
            raise ArgumentError(f"{function}: cu_seqlens_q is empty, but must start with 0")
    batch = t.batch
    if t.is_cache:
        t = _checked_cache(function, t)
    if t.cu_seqlens_k is not None:
        _check(function, t, "cu_seqlens_k", torch.int32, ("batch + 1", batch + 1))
    elif t.page_table is None and t.cache_batch_idx is None and t.k.shape[0] != batch:
        raise ArgumentError(
            f"{function}: q and {t.called('k')} must agree in batch, but have {batch} and {t.k.shape[0]}"
        )
    _check(function, t, "seqused_q", torch.int32, ("batch", batch))
    _check(function, t, "seqused_k", torch.int32, ("batch", batch))
    for field in _DESCALES:
        if t.q.dtype is not FP8 and getattr(t, field) is not None:
            raise ArgumentError(
                f"{function}: {field} is for float8_e4m3fn, and q is {t.q.dtype}; pass None, and if it is not 1, "
                "multiply the tensor by it yourself"
            )
        _check(function, t, field, torch.float32, ("batch", batch), ("kv_heads", t.k.shape[-2]))
    return t


def check_cache_rows(function: str, t: Tensors) -> None:
    """This reads addresses, so it is for real tensors only."""
    if t.k.numel() and not (is_readable(t.k, -1) and is_readable(t.v, -1)):
        raise ArgumentError(
            f"{function}: a cache is never copied, so its last dimension must be contiguous, and start and end on 16 "
            f"bytes (the strides are {t.k.stride()} and {t.v.stride()}), but k_cache is {tuple(t.k.shape)}"
        )


def _checked_cache(function: str, t: Tensors) -> Tensors:
    each = ("batch", t.batch)
    rows = each if t.cache_batch_idx is None else ("rows", None)
    _check(function, t, "page_table", torch.int32, rows, ("pages", None))
    for field in ("cache_batch_idx", "cache_leftpad", "rotary_seqlens"):
        _check(function, t, field, torch.int32, each)
    _check_new(function, t)
    if isinstance(t.seqused_k, int):
        _check_room(function, t, t.seqused_k)
        return t._replace(seqused_k=torch.full((t.batch,), t.seqused_k, dtype=torch.int32, device=t.q.device))
    if t.new_k is not None and t.new_k.numel() and not (t.room and t.k.numel()):
        raise ArgumentError(f"{function}: the cache has no room for k, as k_cache or page_table is empty")
    return t._replace(seqused_k=t.seqused_k.expand(t.batch)) if t.seqused_k is not None and not t.seqused_k.dim() else t


def _check(function: str, t: Tensors, field: str, dtype: torch.dtype, *dimensions: tuple[str, int | None]) -> None:
    """Each dimension has a name, and a size unless any will do."""
    tensor: Any = getattr(t, field)
    if tensor is None:
        return
    name = t.called(field)
    check_tensor(function, name, tensor, (dtype,))
    if tensor.device != t.q.device:
        check_devices(function, q=t.q, **{name: tensor})
    if tensor.dim() != len(dimensions) or any(
        want not in (None, got) for (_, want), got in zip(dimensions, tensor.shape)
    ):
        wanted = ", ".join(label + f" = {size}" * (size is not None) for label, size in dimensions)
        raise ArgumentError(f"{function}: {name} has shape {tuple(tensor.shape)}, but must be ({wanted})")


def _check_heads(function: str, t: Tensors) -> None:
    q, k, v, keys, values = t.q, t.k, t.v, t.called("k"), t.called("v")
    check_alike(function, DTYPES, **{"q": q, keys: k, values: v})
    q_shape, k_shape, v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    kind: type[Exception] = ArgumentError
    if len(q_shape) != 3 + (t.cu_seqlens_q is None) or not len(k_shape) == len(v_shape) == 3 + (t.cu_seqlens_k is None):
        fault = "each must have the shape (batch, sequence, heads, head size)"
        if function != "flash_attn_func":
            fault += f", or (tokens, heads, head size) {'for a q that' if t.is_cache else 'where it'} has cu_seqlens"
    elif k_shape[:-1] != v_shape[:-1]:
        fault = f"{keys} and {values} must agree in batch, sequence and heads"
    elif q_shape[-1] != k_shape[-1]:
        fault = f"q and {keys} must agree in head size"
    elif v_shape[-1] != q_shape[-1]:
        kind, fault = UnsupportedError, f"a head size for {values} that differs from q's is not supported"
    elif q_shape[-2] % k_shape[-2] if k_shape[-2] else q_shape[-2]:
        fault = f"q's heads must be a multiple of {keys}'s and {values}'s"
    elif not 0 < q_shape[-1] <= max(SIZES):
        fault = f"the head size (axis head_dim) must be from 1 to {max(SIZES)}"
    else:
        return
    shapes = f"q is {q_shape}, {keys} {k_shape} and {values} {v_shape}"
    raise kind(f"{function}: {fault}, but {shapes}")


def _check_new(function: str, t: Tensors) -> None:
    """What is appended, and how it is rotated."""
    needs = (
        ("new_k", "new_v"),
        ("new_v", "new_k"),
        ("new_k", "seqused_k"),
        ("cu_seqlens_k_new", "new_k"),
        ("rotary_cos", "rotary_sin"),
        ("rotary_sin", "rotary_cos"),
        ("rotary_cos", "new_k"),
        ("rotary_seqlens", "rotary_cos"),
    )
    for field, other in needs:
        if getattr(t, field) is not None and getattr(t, other) is None:
            raise ArgumentError(f"{function}: {t.called(field)} needs {t.called(other)} too")
    if t.new_k is None:
        return
    heads, d = t.k.shape[-2:]
    _check(function, t, "cu_seqlens_k_new", torch.int32, ("batch + 1", t.batch + 1))
    rows = [("batch", t.batch)] * (t.cu_seqlens_k_new is None)
    _check(function, t, "new_k", t.q.dtype, *rows, ("new tokens", None), ("kv_heads", heads), ("d", d))
    _check(function, t, "new_v", t.q.dtype, *rows, ("new tokens", t.new_k.shape[-3]), ("kv_heads", heads), ("d", d))
    if t.rotary_cos is not None:
        _check(function, t, "rotary_cos", t.q.dtype, ("positions", None), ("rotary_dim / 2", None))
        positions, half = t.rotary_cos.shape
        _check(function, t, "rotary_sin", t.q.dtype, ("positions", positions), ("rotary_dim / 2", half))
        if 2 * half > d:
            raise ArgumentError(f"{function}: rotary_cos has {half} columns, so it turns {2 * half} elements of {d}")


def _check_room(function: str, t: Tensors, filled: int) -> None:
    """Lengths in a tensor cannot be checked without waiting for the card. One that the host holds can."""
    added = t.new_k.shape[1] if t.new_k is not None and t.cu_seqlens_k_new is None else 0
    if filled + added > t.room:
        raise ArgumentError(
            f"{function}: the cache has room for {t.room} tokens, but cache_seqlens is {filled}"
            + f" and k adds {added}" * bool(added)
        )
