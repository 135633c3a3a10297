"""Attention's axes, how a call picks each, and which variants a build makes by default."""

from typing import Any

import turnout as tn


def _paged(k: tn.In, pages: tn.In, leftpad: tn.In, head_dim: int) -> dict[Any, Any]:
    whole_tiles = k.shape[1] % (128 if head_dim <= 128 else 64) == 0
    return {False: ~tn.given(pages), "boxes": whole_tiles & ~tn.given(leftpad), "rows": True}


def _saves_tiles(q: tn.In, k: tn.In, cu_q: tn.In) -> Any:  # a tenth of them, at the mean length
    group, length = q.shape[2] // tn.maximum(k.shape[2], 1), tn.cdiv(q.shape[1], tn.maximum(cu_q.shape[0] - 1, 1))
    return tn.floor((tn.full((), length, tn.i32).to(tn.f32) * group + 127) / 128) < 0.9 * group * tn.cdiv(length, 128)


DTYPE = tn.Switch("dtype", tn.f16, tn.bf16, tn.e4m3)
RESULT = DTYPE.map(lambda dtype: tn.bf16 if dtype is tn.e4m3 else dtype)
V_ORDER = tn.Strides(unit=tn.Flag("v_colmajor", opt_in=True).map(lambda on: "seq_k" if on else "d"))
SIZES = (64, 96, 128, 192, 256)
HEAD_DIM = tn.Switch("head_dim", *SIZES, pick=lambda q: q.shape[-1], fallback={64: 96, 96: 128, 128: 192, 192: 256})
MASK = tn.Switch("mask", "none", "causal", "local", pick=lambda left, right, chunk: {
    "local": (left >= 0) | (right > 0) | (chunk > 0), "causal": right == 0, "none": True,
}, fallback={"none": "local", "causal": "local"})  # fmt: skip
SHORT = tn.Flag("short", fallback={True: False}, pick=lambda q, arch, head_dim, mask:  # for 192 queries a tile
    (arch, head_dim) == (tn.sm90, 64) and q.shape[1] <= (128 if mask == "none" else 1536))  # fmt: skip
SOFTCAP = tn.Flag("softcap", pick=lambda cap: cap > 0)
VARLEN = tn.Flag("varlen", fallback={False: True}, pick=lambda cu_q, cu_k, used_q, used_k, leftpad, cache_rows:
    sum(map(tn.given, (cu_q, cu_k, used_q, used_k, leftpad, cache_rows))))  # fmt: skip
PAGED_KV = tn.Switch("paged_kv", False, "boxes", "rows", pick=_paged, fallback={"boxes": "rows"})
APPEND_KV = tn.Flag("append_kv", pick=lambda new_k, rotated_q: tn.given(new_k) | tn.given(rotated_q))
PACK_GQA = tn.Flag("pack_gqa", pick=_saves_tiles, fallback={False: True, True: False})
SPLIT = tn.Flag("split", pick=lambda parts: tn.given(parts), fallback={True: False})

_RAGGED: dict[str, Any] = {"varlen": True, "mask": ("none", "causal")}
_CACHED = _RAGGED | {"head_dim": 128, "paged_kv": (False, "rows"), "pack_gqa": True, "split": (False, True)}
_GENERAL = {"head_dim": (128, 256), "mask": "local", "varlen": True}  # what other sizes and masks fall back to
DEFAULT_VARIANTS: list[Any] = [{"mask": MASK.values}, _RAGGED, _CACHED | {"paged_kv": PAGED_KV.values}]
DEFAULT_VARIANTS += [_CACHED | _GENERAL, _GENERAL | {"softcap": True, "paged_kv": (False, "rows")}]
DEFAULT_VARIANTS += [_CACHED | {"dtype": (tn.f16, tn.bf16), "mask": MASK.values, "append_kv": True}]
DEFAULT_VARIANTS += [{"arch": "sm90", "head_dim": 64, "mask": ("none", "causal"), "short": True}]
