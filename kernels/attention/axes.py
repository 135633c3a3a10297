"""Attention's axes, how a call picks each, and which variants a build makes by default.

A pick is traced like a kernel's host code, and takes any of the kernel's arguments by name. `fallback` says which value
may stand in for another that a bundle lacks. docs/attention.md has all this as a table.
"""

from typing import Annotated

import turnout as tn

Condition = tn.Tile | bool
"""One that Python knows, or one that is known only at run time."""

SIZES = (64, 96, 128, 192, 256, 512)
"""The head sizes that are compiled. A call runs in the least that holds its own."""

UNEQUAL_SIZES = ((192, 128), (64, 256), (64, 512))
"""The pairs of `head_dim` and `v_head_dim` that are compiled. Any other runs in one size that holds both."""

DECODING_ROWS = 64


def _pick_head_dim(q: tn.In, v: tn.In, qv: tn.In | None = None) -> tn.Index:
    """It holds the values too, unless they are so wide that they have a size of their own beside 64."""
    d, dv = q.shape[-1], v.shape[-1]
    values_stand_apart = (dv > 128) | _is_given(qv)
    return tn.where((d <= 64) & values_stand_apart, d, tn.maximum(d, dv))


def _pick_v_head_dim(v: tn.In, head_dim: int, qv: tn.In | None = None) -> dict[int, Condition]:
    """The first value whose condition holds is taken."""
    dv = v.shape[-1]
    if head_dim == 64:
        return {512: dv > 256, 256: (dv > 64) | _is_given(qv), False: True}
    return {128: head_dim == 192 and dv <= 128, False: True}


def _is_given(qv: tn.In | None) -> Condition:
    """The backward pass shares the picks of the head sizes, and has no such argument."""
    return False if qv is None else tn.given(qv)


def _pick_mask(left: tn.Tile, right: tn.Tile, chunk: tn.Tile) -> dict[str, Condition]:
    return {"local": (left >= 0) | (right > 0) | (chunk > 0), "causal": right == 0, "none": True}


def _pick_short(q: tn.In, arch: tn.Arch, head_dim: int, v_head_dim: int, mask: str, dropout_p: tn.Tile) -> Condition:
    """At head size 64, sm90's tiles have 192 queries. A short sequence wastes less in tiles of 128."""
    if not arch.has("wgmma") or head_dim != 64 or v_head_dim:
        return False
    return (q.shape[1] <= (128 if mask == "none" else 1536)) & (dropout_p == 0)  # Dropout has such tiles anyway.


def _pick_varlen(cu_q: tn.In, cu_k: tn.In, used_q: tn.In, used_k: tn.In, leftpad: tn.In, cache_rows: tn.In) -> tn.Index:
    """On if any of these tables is given."""
    return sum(tn.given(table) for table in (cu_q, cu_k, used_q, used_k, leftpad, cache_rows))


def _pick_paged_kv(
    k: tn.In, pages: tn.In, leftpad: tn.In, head_dim: int, v_head_dim: int
) -> dict[bool | str, Condition]:
    """With "boxes" each block of keys is loaded from one page, so none may straddle two. "rows" gathers any."""
    has_whole_blocks = k.shape[1] % (128 if max(head_dim, v_head_dim) <= 128 else 64) == 0
    return {False: ~tn.given(pages), "boxes": has_whole_blocks & ~tn.given(leftpad), "rows": True}


def _pick_pack_gqa(q: tn.In, k: tn.In, cu_q: tn.In, sparse: bool) -> Condition:
    """On if packing saves a tenth of the tiles of 128 rows, for a sequence of the mean length."""
    if sparse:  # Each head may have a block mask of its own.
        return False
    group = q.shape[2] // tn.maximum(k.shape[2], 1)
    length = tn.cdiv(q.shape[1], tn.maximum(cu_q.shape[0] - 1, 1))
    packed_rows = tn.full((), length, tn.i32).to(tn.f32) * group  # As an integer, it could overflow.
    packed_tiles = tn.floor((packed_rows + 127) / 128)
    return packed_tiles < 0.9 * group * tn.cdiv(length, 128)


def _pick_split(
    q: tn.In, k: tn.In, v: tn.In, cu_q: tn.In, parts: tn.In, arch: tn.Arch, varlen: bool, pack_gqa: bool
) -> dict[bool | str, Condition]:
    """Split and packed tiles have 64 rows, for decoding. A chunk of prefill among them would read its keys twice."""
    may_be_tall: Condition = False
    if arch.has("wgmma") and varlen and pack_gqa:
        longest = q.shape[1] - tn.maximum(cu_q.shape[0] - 2, 0)  # if every other sequence has one query
        group = q.shape[2] // tn.maximum(k.shape[2], 1)
        has_room = tn.maximum(q.shape[-1], v.shape[-1]) <= 256  # Wider heads never have more than 64 rows.
        may_be_tall = has_room & (longest > DECODING_ROWS // tn.maximum(group, 1))
    return {False: ~tn.given(parts), "tall": may_be_tall, True: True}


# These follow from the tensors' types.
DTYPE = tn.Switch("dtype", tn.f16, tn.bf16, tn.e4m3)
OUT_DTYPE = DTYPE.map(lambda dtype: tn.bf16 if dtype is tn.e4m3 else dtype)
V_COLMAJOR = tn.Flag("v_colmajor", opt_in=True)
V_STRIDES = tn.Strides(unit=V_COLMAJOR.map(lambda is_on: "seq_k" if is_on else "dv"))

HEAD_DIM = tn.Switch("head_dim", *SIZES, pick=_pick_head_dim, fallback={64: 96, 96: 128, 128: 192, 192: 256})
V_HEAD_DIM = tn.Switch(
    "v_head_dim",
    False,
    128,
    256,
    512,
    pick=_pick_v_head_dim,
    fallback={128: False, 256: 512},
    aliases={"hdimdiff64": (256, 512), "hdimdiff192": (128,)},  # FlashAttention-3's build flags
)
HAS_QV = tn.Flag("has_qv", pick=lambda qv: tn.given(qv))
MASK = tn.Switch("mask", "none", "causal", "local", pick=_pick_mask, fallback={"none": "local", "causal": "local"})
SHORT = tn.Flag("short", pick=_pick_short, fallback={True: False})
SOFTCAP = tn.Flag("softcap", pick=lambda cap: cap > 0)
VARLEN = tn.Flag("varlen", pick=_pick_varlen, fallback={False: True})
PAGED_KV = tn.Switch("paged_kv", False, "boxes", "rows", pick=_pick_paged_kv, fallback={"boxes": "rows"})
APPEND_KV = tn.Flag("append_kv", pick=lambda new_k, rotated_q: tn.given(new_k) | tn.given(rotated_q))
SPARSE = tn.Flag("sparse", pick=lambda kv_indices: tn.given(kv_indices))
PACK_GQA = tn.Flag("pack_gqa", pick=_pick_pack_gqa, fallback={False: True, True: False})
SPLIT = tn.Switch("split", False, True, "tall", pick=_pick_split, fallback={"tall": True, True: False})
CLUSTER = tn.Flag("cluster")


class Variant(tn.ArgumentGroup):
    """The axes' values for the variant that is being traced. They are plain Python, so `if` can test them."""

    head_dim: Annotated[int, HEAD_DIM]
    v_head_dim: Annotated[int, V_HEAD_DIM]  # False where the values are as wide as the keys
    has_qv: Annotated[bool, HAS_QV]
    mask: Annotated[str, MASK]
    short: Annotated[bool, SHORT]  # Only the schedule reads it.
    softcap: Annotated[bool, SOFTCAP]
    varlen: Annotated[bool, VARLEN]  # whether tables may give the sequences' lengths and places
    paged_kv: Annotated[bool | str, PAGED_KV]
    append_kv: Annotated[bool, APPEND_KV]
    sparse: Annotated[bool, SPARSE]  # whether a block mask lists the blocks to walk
    pack_gqa: Annotated[bool, PACK_GQA]  # whether the query heads that share keys also share tiles
    split: Annotated[bool | str, SPLIT]  # Only the schedule tells "tall" from True.
    cluster: Annotated[bool, CLUSTER]  # Only the schedule reads it.

    @property
    def value_dim(self) -> int:
        """The columns of a tile of values, and so of the output."""
        return self.v_head_dim or self.head_dim


Variants = dict[str, object]
"""A set of variants: for each axis a value, or a tuple of them. A flag that is left out is off."""

_USUAL_SIZES: Variants = {"head_dim": (64, 96, 128, 192, 256)}
_PACKED: Variants = _USUAL_SIZES | {"varlen": True, "mask": ("none", "causal")}
_CACHED: Variants = _PACKED | {"head_dim": 128, "paged_kv": (False, "rows"), "pack_gqa": True, "split": (False, True)}
_GENERAL: Variants = {"head_dim": (128, 256), "mask": "local", "varlen": True}  # Other sizes and masks fall back to it.
_SIXTEEN_BITS: Variants = {"dtype": (tn.f16, tn.bf16)}
_WIDE_VALUES: Variants = _GENERAL | _SIXTEEN_BITS | {"head_dim": 64, "v_head_dim": 512}
_LATENT: Variants = _CACHED | _WIDE_VALUES | {"has_qv": True}

DEFAULT_VARIANTS: list[Variants] = [
    _USUAL_SIZES | {"mask": MASK.values},  # plain batches
    _PACKED,
    _CACHED | {"paged_kv": PAGED_KV.values},
    _CACHED | {"arch": "sm90", "mask": "causal", "paged_kv": PAGED_KV.values, "split": "tall"},
    _CACHED | _GENERAL | {"head_dim": (128, 256, 512)},
    _GENERAL | {"softcap": True, "paged_kv": (False, "rows")},
    _CACHED | _SIXTEEN_BITS | {"mask": MASK.values, "append_kv": True},
    {"arch": "sm90", "head_dim": 64, "mask": ("none", "causal"), "short": True},
    _PACKED | _SIXTEEN_BITS | {"arch": "sm90", "head_dim": 192, "v_head_dim": 128, "varlen": (False, True)},
    _WIDE_VALUES,
    _PACKED | _SIXTEEN_BITS | {"head_dim": 64, "mask": "none", "dropout": 8},  # BERT and its kin
    _LATENT | {"paged_kv": "rows"},
    _LATENT | {"arch": "sm90", "paged_kv": PAGED_KV.values},
]
