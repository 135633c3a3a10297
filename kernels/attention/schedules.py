"""How attention runs on each card. docs/performance.md says where the numbers come from.

There are three plans, by what the card has: wgmma; TMA beside mma.sync; or mma.sync alone. Values of 512 channels have
a fourth, on every card.
"""

from dataclasses import dataclass, replace
from types import EllipsisType
from typing import NamedTuple

import turnout as tn
from turnout.kernels.attention.arguments import check_pair_of_sizes
from turnout.kernels.attention.axes import DECODING_ROWS

L2_SHARE = 32 << 20
SHARED_FOR_TILES = 96 << 10  # of the 99 KB that a block has on the cards with TMA but no wgmma


@dataclass(frozen=True, kw_only=True)
class Plan(tn.Schedule):
    """Its tile is (queries, keys)."""

    slack: float = 8.0
    """The powers of two by which the running maximum may lag behind the true one. Most blocks then need no rescale."""
    l2_share: int = 0
    """The bytes of keys and values that may stay in L2. As many heads as fit there are worked on together."""
    skips_empty: bool = False
    """Whether a tile that sees no key branches past the loop. With wgmma, the join would wait for it too early."""


@dataclass(frozen=True, kw_only=True)
class Variant:
    """The axes that a plan depends on."""

    is_fp8: bool
    head_dim: int
    value_dim: int
    has_qv: bool
    mask: str
    softcap: bool
    varlen: bool
    paged_kv: str | bool
    pack_gqa: bool
    is_decoding: bool
    has_dropout: bool

    @property
    def widest(self) -> int:
        return max(self.head_dim, self.value_dim)

    def shared_bytes(self, queries: int, keys: int, slots: int) -> int:
        """What a tile of queries takes, with this many slots for a block of keys and values."""
        query_channels = self.head_dim + (self.value_dim if self.has_qv else 0)
        elements = queries * query_channels + slots * keys * (self.head_dim + self.value_dim)
        return elements * (1 if self.is_fp8 else 2)


class Tiling(NamedTuple):
    queries: int
    keys: int
    warps: int


def schedule(
    arch: tn.Arch,
    dtype: tn.DType,
    head_dim: int,
    v_head_dim: int,
    has_qv: bool,
    mask: str,
    softcap: bool,
    varlen: bool,
    paged_kv: str | bool,
    append_kv: bool,
    sparse: bool,
    pack_gqa: bool,
    split: str | bool,
    short: bool,
    cluster: bool,
    v_colmajor: bool,
    dropout: bool | int,
) -> Plan:
    is_fp8 = dtype is tn.e4m3
    tn.require(arch.has("fp8") or not is_fp8, "dtype e4m3 (FP8) needs sm89, sm90 or sm120")
    tn.require(varlen or not append_kv, "append_kv needs varlen, for the cache's lengths")
    if has_qv:
        tn.require(v_head_dim >= 256 and not is_fp8, "qv needs 16 bits, and a head size of at most 64 for q and k")
    if dropout:
        tn.require(not (is_fp8 or has_qv or append_kv), "dropout is for training, so it takes no FP8, qv or new tokens")
    check_pair_of_sizes(head_dim, v_head_dim)
    value_dim = v_head_dim or head_dim
    if v_colmajor:
        tn.require(is_fp8 and not varlen and not paged_kv, "v_colmajor needs e4m3, and no varlen or pages")
    if short:
        tn.require(arch.has("wgmma") and head_dim == value_dim == 64, "short needs sm90 and head size 64")
    if split == "tall":
        tn.require(arch.has("wgmma") and varlen and pack_gqa, "split=tall needs sm90, varlen and pack_gqa")
        tn.require(value_dim <= 256, "split=tall needs head sizes of at most 256")
    if cluster:
        all_see_the_same_keys = mask == "none" and not varlen and paged_kv != "rows"
        message = "cluster needs sm90, and no mask, varlen or gathered pages"
        tn.require(arch.has("clusters") and all_see_the_same_keys, message)
    if sparse:
        is_plain = not (varlen or paged_kv or pack_gqa or cluster)
        tn.require(is_plain, "sparse needs a plain batch, with no varlen, pages, pack_gqa or cluster")

    variant = Variant(
        is_fp8=is_fp8,
        head_dim=head_dim,
        value_dim=value_dim,
        has_qv=has_qv,
        mask=mask,
        softcap=softcap,
        varlen=varlen,
        paged_kv=paged_kv,
        pack_gqa=pack_gqa,
        is_decoding=split is True and pack_gqa,
        has_dropout=bool(dropout),
    )
    if not sparse:
        return _for_card(arch, variant, short, cluster)
    # A tile must lie within one of the mask's blocks of 128, so it cannot have 192 queries or 96 keys.
    plan = _for_card(arch, variant, short=True, cluster=False)
    queries, keys = plan.tile
    # Its tiles differ in work, as they do under a causal mask.
    return replace(plan, tile=(queries, 64 if keys == 96 else keys), l2_share=L2_SHARE if plan.balance else 0)


def _for_card(arch: tn.Arch, variant: Variant, short: bool, cluster: bool) -> Plan:
    if variant.value_dim == 512:
        return _with_shared_columns(arch, variant, cluster)
    if arch.has("wgmma"):
        return _with_wgmma(variant, short, cluster)
    if arch.has("tma"):
        return _with_tma(arch, variant)
    return _with_mma_sync(variant, _tiling(arch, variant))


def _with_wgmma(variant: Variant, short: bool, cluster: bool) -> Plan:
    """FlashAttention-3's schedule: a producer, ping-pong between warpgroups, and the output under the softmax."""
    head_dim, is_fp8 = variant.widest, variant.is_fp8
    gathers = variant.pack_gqa or variant.paged_kv == "rows"  # The producer then takes more of the registers.
    fits_160_registers = head_dim == 64 and not (gathers or variant.softcap or variant.has_dropout or is_fp8)
    queries = 128
    if variant.is_decoding:
        queries = DECODING_ROWS
    elif fits_160_registers and not short:
        queries = 192
    # FP8's output needs registers for a partial sum as well.
    is_crowded = is_fp8 and (head_dim > 128 or (head_dim == 128 and gathers and not variant.is_decoding))
    turns: tuple[str, ...] = ()
    if not variant.is_decoding:
        turns = ("scores",) if is_crowded else ("scores", "output")
    lags = head_dim > 64 and not is_fp8  # FP8's weights have no room above 256.
    plan = Plan(
        tile=(queries, _keys_with_wgmma(variant)),
        warps=(queries // 16, 1),
        depth=_depths(variant, 3 if variant.is_decoding and head_dim <= 128 else 2),
        turns=turns,
        slack=8.0 if lags else 0.0,
        skip_if_one=("rescale",) if lags else (),
        persistent=True,
        balance=not cluster,
        cluster=(2 if cluster else 1, 1),
        last_first=True,  # Under a causal mask, late blocks of queries see the most keys.
        l2_share=L2_SHARE if variant.mask != "none" else 0,
    )
    # The output's partial sum takes the registers of the scores, or the values serve both: so nothing can overlap.
    if is_crowded or variant.has_qv:
        return replace(plan, order=("scores", "peak", "weights", "narrow", "rescale", "output"))
    # A late rescale runs under the next block's scores. In FP8 it joins the addition of the partial sum, for free.
    if is_fp8 or (head_dim == 256 and variant.mask != "none"):
        return replace(plan, order=("scores", tn.lag("rescale"), tn.lag("output"), "peak", "weights", "narrow"))
    return replace(plan, order=("scores", tn.lag("output"), "peak", "weights", "narrow", "rescale"))


def _keys_with_wgmma(variant: Variant) -> int:
    """The most that fit beside the output in the registers, and twice over in shared memory."""
    if variant.widest <= 128:
        return 128
    if variant.paged_kv or variant.has_qv:  # Pages of 64 are usual for wide heads, and a box must lie in one.
        return 64
    if variant.is_fp8 or variant.value_dim == 128:
        return 128
    return 64 if variant.head_dim == 256 else 96


def _with_shared_columns(arch: tn.Arch, variant: Variant, cluster: bool) -> Plan:
    """An output of 512 columns does not fit one warp's registers, so two warps share each row.

    Each works out half of a block's scores, and they swap their weights through shared memory.
    """
    if arch.has("wgmma"):
        queries, keys, room = 64, 64, 216 << 10
    elif arch == tn.sm80:
        queries, keys, room = 32 if variant.is_decoding else 64, 32, 160 << 10
    else:  # A latent cache has few query heads to a card, and only 16 rows leave room for a second slot.
        queries, keys, room = 16 if variant.is_decoding and variant.has_qv else 32, 32, SHARED_FOR_TILES
    has_producer = arch.has("tma") and queries >= 32  # It serves whole warpgroups.
    two_slots_fit = variant.shared_bytes(queries, keys, slots=2) <= room and variant.head_dim < 512
    can_overlap = arch.has("wgmma") and not (variant.has_qv or variant.is_fp8)
    overlapped = ("scores", tn.lag("output"), "peak", "weights", "narrow", "rescale")
    in_sequence = ("scores", "peak", "rescale", "weights", "narrow", "output")
    return Plan(
        tile=(queries, keys),
        warps=(queries // 16, 2),
        depth=_depths(variant, 2 if two_slots_fit else 1),
        order=overlapped if can_overlap else in_sequence,
        slack=0.0 if variant.is_fp8 else 8.0,
        skip_if_one=() if variant.is_fp8 else ("rescale",),
        skips_empty=not arch.has("wgmma"),
        persistent=has_producer,
        balance=has_producer and not cluster,
        cluster=(2 if cluster else 1, 1),
        last_first=True,
        l2_share=L2_SHARE if variant.mask != "none" and has_producer else 0,
    )


def _depths(variant: Variant, slots: int) -> dict[str | EllipsisType, int]:
    """The queries are loaded once for a work item, so only the keys and the values have several slots."""
    return {"q": 1, "qv": 1, ...: slots} if variant.has_qv else {"q": 1, ...: slots}


def _with_tma(arch: tn.Arch, variant: Variant) -> Plan:
    """A producer loads the next item's tiles during this one's epilogue, since no second block fits beside it."""
    queries, keys, _ = _tiling(arch, variant)
    two_slots_fit = variant.shared_bytes(queries, keys, slots=2) <= SHARED_FOR_TILES
    return replace(
        _with_mma_sync(variant, Tiling(queries, keys, warps=queries // 16)),
        depth={...: 2 if two_slots_fit else 1},
        # On these cards, a branch around the rescale makes ptxas copy the accumulator, which costs as much.
        slack=0.0,
        skip_if_one=(),
        persistent=True,
        balance=True,
        l2_share=L2_SHARE if variant.mask != "none" else 0,
    )


def _with_mma_sync(variant: Variant, tiling: Tiling) -> Plan:
    """FlashAttention-2's schedule: values arrive during the scores, and the next keys during the output."""
    rows_of_a_warp = tiling.queries // tiling.warps
    # After the rescale's branch, the exponentials interleave with the output's matmul, unless that would spill.
    is_crowded = (variant.widest, rows_of_a_warp) == (128, 32)
    middle = ("weights", "narrow", "rescale") if is_crowded else ("rescale", "weights", "narrow")
    return Plan(
        tile=(tiling.queries, tiling.keys),
        warps=(tiling.warps, 1),
        depth=_depths(variant, 2) if variant.has_qv else 1,  # Values that serve both products are never free to refill.
        in_registers=("q",) if rows_of_a_warp == 16 and variant.widest <= 128 else (),
        order=("scores", "peak", *middle, "output"),
        # FP8's weights have no room above 256, so its maximum cannot lag, and few rescales could be skipped.
        slack=0.0 if variant.is_fp8 else 8.0,
        skip_if_one=() if variant.is_fp8 else ("rescale",),
        skips_empty=True,
        last_first=True,
    )


def _tiling(arch: tn.Arch, variant: Variant) -> Tiling:
    head_dim = variant.widest
    if variant.is_decoding or variant.has_qv:
        tiling = Tiling(DECODING_ROWS, 64 if head_dim < 256 else 32, warps=4)
    elif variant.is_fp8:
        keys = 128 if head_dim <= 128 else 64
        # The cards with no TMA add each product into f32 apart from the tensor cores, and that takes registers.
        tiling = Tiling(128, keys if arch.has("tma") else keys // 2, warps=8)
    elif head_dim == 64:
        tiling = Tiling(128, 128, warps=4)
    elif arch == tn.sm80 and head_dim == 192 and variant.mask == "none" and not variant.varlen:
        tiling = Tiling(128, 96, warps=8)  # Along a diagonal, or in short sequences, it would waste more than it saves.
    elif arch == tn.sm80:  # Two blocks of 4 warps share a multiprocessor.
        tiling = Tiling(128, 64, warps=4 if head_dim <= 128 else 8)
    else:  # In 99 KB only one block fits.
        tiling = Tiling(128, {64: 64, 96: 128, 128: 128, 192: 64, 256: 32}[variant.head_dim], warps=8)
    if variant.paged_kv or (head_dim == 96 and (variant.varlen or variant.mask == "local")):
        # Addresses and masks need the registers.
        return Tiling(tiling.queries, min(tiling.keys, 64), warps=tiling.queries // 16)
    return tiling
