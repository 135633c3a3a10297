"""How attention runs on each architecture. docs/performance.md says where the numbers come from."""

from dataclasses import dataclass
from typing import Any

import turnout as tn


@dataclass(frozen=True, kw_only=True)
class Plan(tn.Schedule):
    slack: float = 8.0  # Powers of two by which the running maximum may lag. Most blocks then need no rescale.
    l2_share: int = 0  # Bytes of keys and values that may stay in L2. That many heads are taken together.
    skips_empty: bool = False  # A tile that sees no key branches past the loop. The join would wait for wgmma early.


def schedule(arch: tn.Arch, dtype: Any, head_dim: int, mask: str, softcap: bool, varlen: bool, paged_kv: Any,
    append_kv: bool, pack_gqa: bool, split: bool, short: bool, cluster: bool, v_colmajor: bool) -> Plan:  # fmt: skip
    fp8, hopper, decoding = dtype is tn.e4m3, arch == tn.sm90, split and pack_gqa
    tn.require(hopper or not fp8, "dtype e4m3 (FP8) needs sm90")
    tn.require(varlen or not append_kv, "append_kv needs varlen, for the cache's lengths")
    tn.require(not v_colmajor or (fp8 and not varlen and not paged_kv), "v_colmajor needs e4m3, and no varlen or pages")
    tn.require(not short or (hopper and head_dim == 64), "short needs sm90 and head size 64")
    same_keys = mask == "none" and not varlen and paged_kv != "rows"
    tn.require(not cluster or (hopper and same_keys), "cluster needs sm90, and no mask, varlen or gathered pages")
    if not hopper:
        return _ampere(arch, head_dim, decoding, bool(paged_kv) or (head_dim == 96 and (varlen or mask == "local")))
    lean = head_dim == 64 and not (pack_gqa or softcap or paged_kv == "rows" or fp8)  # in 160 registers
    rows = 64 if decoding else 192 if lean and not short else 128
    keys = 128 if head_dim <= 128 else 64 if paged_kv or (head_dim == 256 and not fp8) else 96
    gathers = (pack_gqa or paged_kv == "rows") and not decoding  # The producer then takes more of the registers.
    crowded = fp8 and (head_dim > 128 or (head_dim == 128 and gathers))  # FP8's output needs a partial sum as well.
    turns = () if decoding else ("scores",) if crowded else ("scores", "output")
    return Plan(
        tile=(rows, keys),
        warps=(rows // 16, 1),
        depth={"q": 1, ...: 3 if decoding and head_dim <= 128 else 2},
        order=_order(head_dim, mask, fp8, crowded),
        turns=turns,
        slack=8.0 if head_dim > 64 and not fp8 else 0.0,  # FP8's weights have no room above 256.
        skip_if_one=("rescale",) if head_dim > 64 and not fp8 else (),
        persistent=True,
        balance=not cluster,
        cluster=(2 if cluster else 1, 1),
        last_first=True,  # Under a causal mask, late query blocks see the most keys.
        l2_share=32 << 20 if mask != "none" else 0,
    )


def _order(head_dim: int, mask: str, fp8: bool, crowded: bool) -> tuple[Any, ...]:
    """The last block's output runs under this block's softmax, if there are registers for both."""
    if crowded:  # The output's partial sum takes the registers of the scores.
        return "scores", "peak", "weights", "narrow", "rescale", "output"
    # A late rescale runs under the next block's scores. In FP8 it joins the addition of the partial sum, for free.
    if fp8 or (head_dim == 256 and mask != "none"):
        return "scores", tn.lag("rescale"), tn.lag("output"), "peak", "weights", "narrow"
    return "scores", tn.lag("output"), "peak", "weights", "narrow", "rescale"


def _ampere(arch: tn.Arch, head_dim: int, decoding: bool, busy: bool) -> Plan:
    shapes = {64: (128, 128, 4), 96: (128, 64, 4), 128: (128, 64, 4), 192: (128, 64, 8), 256: (128, 64, 8)}
    if arch == tn.sm86:  # Two blocks of 4 warps share an sm80 multiprocessor. From head size 96 on, only one fits here.
        shapes |= {96: (128, 128, 8), 128: (128, 128, 8), 256: (128, 32, 8)}
    rows, keys, warps = (64, 64 if head_dim < 256 else 32, 4) if decoding else shapes[head_dim]
    if busy:  # Addresses and masks need the registers.
        keys, warps = min(keys, 64), rows // 16
    # After the rescale's branch the exponentials interleave with the output's matmul, unless that would spill.
    crowded = (head_dim, rows // warps) == (128, 32)
    middle = ("weights", "narrow", "rescale") if crowded else ("rescale", "weights", "narrow")
    return Plan(
        tile=(rows, keys),
        warps=(warps, 1),
        in_registers=("q",) if rows // warps == 16 and head_dim <= 128 else (),
        order=("scores", "peak", *middle, "output"),
        skip_if_one=("rescale",),
        skips_empty=True,
        last_first=True,
    )
