"""What attention's two passes ask of their arguments, on the host.

A keyword can set an axis against the arguments, as in `left=2, mask="causal"`. The variant would then ignore them, so
each axis that is off refuses its own.
"""

from typing import Any

import turnout as tn
from turnout.kernels.attention_combine import F32_MAX
from turnout.kernels.attention_sequences import Cache, Sequences


def refuse_unless(is_read: Any, way_out: str, **tensors: tn.View) -> None:
    """Each of these optional tensors may be given only if `is_read`, which is a Python or a run-time condition."""
    for name, tensor in tensors.items():
        tn.require(~tn.given(tensor) | is_read, f"{name} would be ignored: {way_out}, or leave it out")


def check_mask(mask: str, left: tn.Tile, right: tn.Tile, chunk: tn.Tile) -> None:
    """Only a local mask reads the window and the chunk."""
    tn.require(chunk >= 0, "chunk must not be negative: 0 means no chunks")
    if mask != "local":
        highest_right = 0 if mask == "causal" else -1
        tn.require(
            (left < 0) & (right <= highest_right) & (chunk == 0),
            f'mask="{mask}" would ignore left, right or chunk: leave mask out, and it follows from them',
        )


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


def check_cache(cache: Cache, batch: tn.Index) -> None:
    """Each sequence finds its keys in one way: by cu_k, by cache_rows, or in the row of its own number."""
    is_packed: Any = cache.keys.starts is not None and tn.given(cache.keys.starts)
    has_own_row = cache.homes >= batch
    tn.require(
        tn.given(cache.rows) | has_own_row | is_packed,
        f"q and {'pages' if cache.paged else 'k'} must agree in batch, unless cu_k or cache_rows places the keys",
    )
    if cache.keys.starts is not None:
        has_rows = tn.given(cache.rows) | tn.given(cache.pages)
        tn.require(~(is_packed & has_rows), "cu_k cannot go with cache_rows or pages: give the lengths as used_k")
