"""What attention's two passes ask of their arguments, on the host.

A keyword can set an axis against the arguments, as in `left=2, mask="causal"`. The variant would then ignore them, so
each axis that is off refuses its own.
"""

from typing import Any

import turnout as tn
from turnout.kernels.attention.combine import F32_MAX
from turnout.kernels.common.sequences import Cache, Sequences

NEEDS_VARLEN = "it needs varlen=True"


def refuse_unless(is_read: Any, way_out: str, **tensors: tn.View) -> None:
    """Each of these optional tensors may be given only if `is_read`, which is a Python or a run-time condition."""
    for name, tensor in tensors.items():
        tn.require(~tn.given(tensor) | is_read, f"{name} would be ignored: {way_out}, or leave it out")


def check_heads(q: tn.View, k: tn.View, head_dim: int) -> None:
    heads, kv_heads = q.shape[2], k.shape[2]
    tn.require(q.shape[3] <= head_dim, f"the head size must be at most head_dim, {head_dim}")
    tn.require((kv_heads > 0) & (heads % kv_heads == 0), "q's heads must be a multiple of k's and v's")


def check_mask(mask: str, left: tn.Tile, right: tn.Tile, chunk: tn.Tile) -> None:
    """Only a local mask reads the window and the chunk."""
    tn.require(chunk >= 0, "chunk must not be negative: 0 means no chunks")
    if mask != "local":
        highest_right = 0 if mask == "causal" else -1
        tn.require(
            (left < 0) & (right <= highest_right) & (chunk == 0),
            f'mask="{mask}" would ignore left, right or chunk: leave mask out, and it follows from them',
        )


def check_softmax(scale: tn.Tile, slack: float, dtype: Any) -> None:
    """Refuses a scale or a slack whose weights would overflow. They reach 2 ** slack, in the inputs' dtype.

    f16 ends at 2 ** 16, and the rounding of a huge score takes two more powers. In bf16 the limit is the f32 sum of
    weighted values. FP8's weights are 256 times as large already.
    """
    tn.require((scale >= 0) & (scale < F32_MAX / 2), "scale must be finite and not negative")
    most = 0 if dtype is tn.e4m3 else 13 if dtype is tn.f16 else 32
    tn.require(0 <= slack <= most, f"the schedule's slack must be from 0 to {most} for {dtype}, not {slack}")


def check_cap(softcap: bool, cap: tn.Tile) -> None:
    if softcap:
        tn.require((cap > 0) & (cap < F32_MAX / 2), "softcap needs a cap that is finite and positive")
    else:
        tn.require(cap <= 0, "softcap=False would ignore cap: give a number above 0 and leave softcap out, or give 0")


def check_entries(batch: tn.Index, **tables: tn.View) -> None:
    """A table that is given has an entry for each sequence. Reading past a short one would give a default."""
    for name, table in tables.items():
        tn.require(~tn.given(table) | (table.shape[0] == batch), f"{name} must have an entry for each of q's sequences")


def check_starts(batch: tn.Index, **sides: Sequences) -> None:
    """Each table of starts cuts a single row into as many sequences as q has."""
    for name, side in sides.items():
        if side.starts is not None:
            is_packed = tn.given(side.starts)
            tn.require(~is_packed | (side.rows == 1), f"with {name}, sequences lie end to end in a batch of one row")
            tn.require(~is_packed | (side.number == batch), f"{name} must have one more entry than q has sequences")


def check_lengths(
    queries: Sequences, keys: Sequences, cu_q: tn.View, cu_k: tn.View, used_q: tn.View, used_k: tn.View
) -> None:
    """Only the varlen variants' sequences hold these tables."""
    refuse_unless(queries.starts is not None, NEEDS_VARLEN, cu_q=cu_q, cu_k=cu_k, used_q=used_q, used_k=used_k)
    check_entries(queries.number, used_q=used_q, used_k=used_k)
    check_starts(queries.number, cu_q=queries, cu_k=keys)


def check_cache(cache: Cache, batch: tn.Index, page_size: tn.Index, tile: int) -> None:
    """Each sequence finds its keys in one way: by cu_k, by cache_rows, or in the row of its own number."""
    varlen, has_pages = cache.keys.starts is not None, tn.given(cache.pages)
    refuse_unless(varlen, NEEDS_VARLEN, cache_rows=cache.rows, leftpad=cache.leftpad)
    refuse_unless(bool(cache.paged), "it needs paged_kv", pages=cache.pages)
    check_entries(batch, cache_rows=cache.rows, leftpad=cache.leftpad)
    if cache.paged:
        tn.require((page_size > 0) & has_pages, "paged_kv needs pages that hold a token, and their table")
    elif not varlen:
        tn.require(cache.homes == batch, "q, k and v must agree in batch")
    if cache.paged == "boxes":
        tn.require((page_size % tile == 0) & ~tn.given(cache.leftpad), "boxes need whole tiles, and no leftpad")

    is_packed: Any = varlen and tn.given(cache.keys.starts)
    tn.require(
        tn.given(cache.rows) | (cache.homes >= batch) | is_packed,
        f"q and {'pages' if cache.paged else 'k'} must agree in batch, unless cu_k or cache_rows places the keys",
    )
    if varlen:
        has_rows = tn.given(cache.rows) | has_pages
        tn.require(~(is_packed & has_rows), "cu_k cannot go with cache_rows or pages: give the lengths as used_k")


def check_descales(fp8: bool, batch: tn.Index, **descales: tn.View) -> None:
    refuse_unless(fp8, "it is for FP8, so multiply a 16-bit tensor by it yourself", **descales)
    check_entries(batch, **descales)


def check_new(fresh: Sequences | None, batch: tn.Index, rotary_at: tn.View, **tensors: tn.View) -> None:
    """What is appended and how it is turned, which only the append_kv variants read."""
    refuse_unless(fresh is not None, "it needs append_kv=True", **tensors, rotary_at=rotary_at)
    if fresh is not None:
        check_entries(batch, rotary_at=rotary_at)
        check_starts(batch, cu_new=fresh)
        tn.require(~tn.given(tensors["new_k"]) | (fresh.number == batch), "q and new_k must agree in batch")
