"""The tensors of one attention call, and checks that speak of them as the caller does."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout.dsl.errors import ArgumentError, UnsupportedError
from turnout.kernels.attention.axes import SIZES
from turnout.ops.library.tensors import HALVES, check_alike, check_devices, check_tensor, is_readable

FP8 = torch.float8_e4m3fn
DTYPES = (*HALVES, FP8)
MOST_CHANNELS = max(SIZES)
MOST_CHANNELS_BESIDE_QV = min(SIZES)
_DESCALES = ("q_descale", "k_descale", "v_descale")
IN_A_CACHE = {"k": "k_cache", "v": "v_cache", "new_k": "k", "new_v": "v", "seqused_k": "cache_seqlens"}
# Of each pair, the first may be given only with the second.
_NEEDS = (
    ("new_k", "new_v"),
    ("new_v", "new_k"),
    ("new_k", "seqused_k"),
    ("cu_seqlens_k_new", "new_k"),
    ("rotary_cos", "rotary_sin"),
    ("rotary_sin", "rotary_cos"),
    ("rotary_cos", "new_k"),
    ("rotary_seqlens", "rotary_cos"),
)


class Tensors(NamedTuple):
    """A call's tensors, under the names that the functions have for them. `called` gives any other."""

    q: Tensor
    k: Tensor
    v: Tensor
    qv: Tensor | None = None
    alibi_slopes: Tensor | None = None
    bias: Tensor | None = None  # (batch, heads, seq_q, seq_k), of which any may be 1
    rng: Tensor | None = None  # dropout's seed and offset, which `attend` draws if they are not given
    q_descale: Tensor | None = None
    k_descale: Tensor | None = None
    v_descale: Tensor | None = None
    cu_seqlens_q: Tensor | None = None
    cu_seqlens_k: Tensor | None = None
    seqused_q: Tensor | None = None
    seqused_k: Tensor | int | None = None  # `checked` turns an integer into a tensor.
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
    names: Mapping[str, str] | None = None  # the caller's, for the fields that it calls otherwise

    @property
    def batch(self) -> int:
        return self.q.shape[0] if self.cu_seqlens_q is None else self.cu_seqlens_q.shape[0] - 1

    @property
    def capacity(self) -> int:
        """The most keys that a sequence can have."""
        return self.k.shape[-3] * (1 if self.page_table is None else self.page_table.shape[1])

    @property
    def has_keys(self) -> bool:
        """Whether there is any sequence, and memory for any key."""
        return bool(self.batch and self.capacity and self.k.numel())

    @property
    def has_lengths(self) -> bool:
        tables = self.cu_seqlens_q, self.cu_seqlens_k, self.seqused_q, self.seqused_k
        return any(table is not None for table in tables)

    def called(self, field: str) -> str:
        """The caller's name for a field."""
        return self.names.get(field, field) if self.names else field


def checked(function: str, tensors: Tensors) -> Tensors:
    """Checks their dtypes, devices and shapes. Gives them back, with one length for all spelled out as a tensor."""
    _check_heads(function, tensors)
    if tensors.cu_seqlens_q is not None:
        _check(function, tensors, "cu_seqlens_q", torch.int32, ("batch + 1", None))
        if not tensors.cu_seqlens_q.numel():
            raise ArgumentError(f"{function}: cu_seqlens_q is empty, but must start with 0")
    batch = tensors.batch
    if tensors.is_cache:
        tensors = _checked_cache(function, tensors)
    if tensors.cu_seqlens_k is not None:
        _check(function, tensors, "cu_seqlens_k", torch.int32, ("batch + 1", batch + 1))
    elif tensors.page_table is None and tensors.cache_batch_idx is None and tensors.k.shape[0] != batch:
        raise ArgumentError(
            f"{function}: q and {tensors.called('k')} must agree in batch, but have {batch} and {tensors.k.shape[0]}"
        )
    if tensors.seqused_q is not None or tensors.seqused_k is not None:
        _check(function, tensors, "seqused_q", torch.int32, ("batch", batch))
        _check(function, tensors, "seqused_k", torch.int32, ("batch", batch))
    for field in _DESCALES:
        if getattr(tensors, field) is None:
            continue
        if tensors.q.dtype is not FP8:
            raise ArgumentError(
                f"{function}: {field} is for float8_e4m3fn, and q is {tensors.q.dtype}; pass None, and if it is not 1, "
                "multiply the tensor by it yourself"
            )
        _check(function, tensors, field, torch.float32, ("batch", batch), ("kv_heads", tensors.k.shape[-2]))
    if tensors.qv is not None:
        _check_qv(function, tensors)
    if tensors.alibi_slopes is not None:
        tensors = _checked_slopes(function, tensors)
    return tensors


def _check_qv(function: str, tensors: Tensors) -> None:
    q = tensors.q
    if q.dtype is FP8 or q.shape[-1] > MOST_CHANNELS_BESIDE_QV:
        raise UnsupportedError(
            f"{function}: qv needs float16 or bfloat16, and a head size of at most {MOST_CHANNELS_BESIDE_QV} for q, "
            f"but q is {q.dtype} and has {q.shape[-1]}"
        )
    labels = ("batch", "seq_q", "heads") if q.dim() == 4 else ("tokens", "heads")
    _check(function, tensors, "qv", q.dtype, *zip(labels, q.shape), ("dv", tensors.v.shape[-1]))


def _checked_slopes(function: str, tensors: Tensors) -> Tensors:
    """Gives each sequence a row of them."""
    slopes: Any = tensors.alibi_slopes
    batch, heads = tensors.batch, tensors.q.shape[-2]
    rows = [] if getattr(slopes, "ndim", None) == 1 else [("batch", batch)]
    _check(function, tensors, "alibi_slopes", torch.float32, *rows, ("heads", heads))
    return tensors._replace(alibi_slopes=slopes.expand(batch, heads))


def check_cache_rows(function: str, tensors: Tensors) -> None:
    """This reads addresses, so it is for real tensors only."""
    k, v = tensors.k, tensors.v
    if k.numel() and not (is_readable(k, -1) and is_readable(v, -1)):
        raise ArgumentError(
            f"{function}: a cache is never copied, so its last dimension must be contiguous, and start and end on 16 "
            f"bytes (the strides are {k.stride()} and {v.stride()}), but k_cache is {tuple(k.shape)} and v_cache "
            f"{tuple(v.shape)}"
        )


def _checked_cache(function: str, tensors: Tensors) -> Tensors:
    each = ("batch", tensors.batch)
    rows = each if tensors.cache_batch_idx is None else ("rows", None)
    _check(function, tensors, "page_table", torch.int32, rows, ("pages", None))
    for field in ("cache_batch_idx", "cache_leftpad", "rotary_seqlens"):
        if getattr(tensors, field) is not None:
            _check(function, tensors, field, torch.int32, each)
    _check_new(function, tensors)
    lengths = tensors.seqused_k
    if isinstance(lengths, int):
        _check_capacity(function, tensors, lengths)
        for_each = torch.full((tensors.batch,), lengths, dtype=torch.int32, device=tensors.q.device)
        return tensors._replace(seqused_k=for_each)
    if tensors.new_k is not None and tensors.new_k.numel() and not (tensors.capacity and tensors.k.numel()):
        raise ArgumentError(f"{function}: the cache has no room for k, as k_cache or page_table is empty")
    if lengths is not None and not lengths.dim():
        return tensors._replace(seqused_k=lengths.expand(tensors.batch))
    return tensors


def _check(
    function: str, tensors: Tensors, field: str, dtype: torch.dtype, *dimensions: tuple[str, int | None]
) -> None:
    """Each dimension has a name, and a size unless any will do."""
    tensor: Any = getattr(tensors, field)
    if tensor is None:
        return
    name = tensors.called(field)
    check_tensor(function, name, tensor, (dtype,))
    if tensor.device != tensors.q.device:
        check_devices(function, q=tensors.q, **{name: tensor})
    has_its_rank = tensor.dim() == len(dimensions)
    if not has_its_rank or any(want not in (None, got) for (_, want), got in zip(dimensions, tensor.shape)):
        wanted = ", ".join(label if size is None else f"{label} = {size}" for label, size in dimensions)
        raise ArgumentError(f"{function}: {name} has shape {tuple(tensor.shape)}, but must be ({wanted})")


def _check_heads(function: str, tensors: Tensors) -> None:
    """Checks q, k and v against each other."""
    q, k, v = tensors.q, tensors.k, tensors.v
    keys, values = tensors.called("k"), tensors.called("v")
    check_alike(function, DTYPES, **{"q": q, keys: k, values: v})
    q_shape, k_shape, v_shape = tuple(q.shape), tuple(k.shape), tuple(v.shape)
    q_rank = 4 if tensors.cu_seqlens_q is None else 3
    k_rank = 4 if tensors.cu_seqlens_k is None else 3
    if len(q_shape) != q_rank or len(k_shape) != k_rank or len(v_shape) != k_rank:
        fault = "each must have the shape (batch, sequence, heads, head size)"
        if function != "flash_attn_func":
            which = "for a q that" if tensors.is_cache else "where it"
            fault += f", or (tokens, heads, head size) {which} has cu_seqlens"
    elif k_shape[:-1] != v_shape[:-1]:
        fault = f"{keys} and {values} must agree in batch, sequence and heads"
    elif q_shape[-1] != k_shape[-1]:
        fault = f"q and {keys} must agree in head size"
    elif not _is_multiple(q_shape[-2], of=k_shape[-2]):
        fault = f"q's heads must be a multiple of {keys}'s and {values}'s"
    elif not 0 < q_shape[-1] <= MOST_CHANNELS:
        fault = f"the head size (axis head_dim) must be from 1 to {MOST_CHANNELS}"
    elif not 0 < v_shape[-1] <= MOST_CHANNELS:
        fault = f"the head size of {values} must be from 1 to {MOST_CHANNELS}"
    else:
        return
    shapes = f"q is {q_shape}, {keys} {k_shape} and {values} {v_shape}"
    raise ArgumentError(f"{function}: {fault}, but {shapes}")


def _is_multiple(number: int, of: int) -> bool:
    return number % of == 0 if of else number == 0


def _check_new(function: str, tensors: Tensors) -> None:
    """What is appended, and how it is rotated."""
    for field, other in _NEEDS:
        if getattr(tensors, field) is not None and getattr(tensors, other) is None:
            raise ArgumentError(f"{function}: {tensors.called(field)} needs {tensors.called(other)} too")
    if tensors.new_k is None:
        return
    heads, d = tensors.k.shape[-2:]
    _check(function, tensors, "cu_seqlens_k_new", torch.int32, ("batch + 1", tensors.batch + 1))
    dtype = tensors.q.dtype
    rows = [("batch", tensors.batch)] if tensors.cu_seqlens_k_new is None else []
    key, value = [("kv_heads", heads), ("d", d)], [("kv_heads", heads), ("dv", tensors.v.shape[-1])]
    _check(function, tensors, "new_k", dtype, *rows, ("new tokens", None), *key)
    _check(function, tensors, "new_v", dtype, *rows, ("new tokens", tensors.new_k.shape[-3]), *value)
    if tensors.rotary_cos is not None:
        _check(function, tensors, "rotary_cos", dtype, ("positions", None), ("rotary_dim / 2", None))
        positions, half = tensors.rotary_cos.shape
        _check(function, tensors, "rotary_sin", dtype, ("positions", positions), ("rotary_dim / 2", half))
        if 2 * half > d:
            raise ArgumentError(f"{function}: rotary_cos has {half} columns, so it turns {2 * half} elements of {d}")


def _check_capacity(function: str, tensors: Tensors, filled: int) -> None:
    """Lengths in a tensor cannot be checked without waiting for the card. One that the host holds can."""
    added = tensors.new_k.shape[1] if tensors.new_k is not None and tensors.cu_seqlens_k_new is None else 0
    if filled + added > tensors.capacity:
        message = f"{function}: the cache has room for {tensors.capacity} tokens, but cache_seqlens is {filled}"
        raise ArgumentError(f"{message} and k adds {added}" if added else message)
