"""The tables of lengths that both passes take, and the checks of arguments that they share. These run on the host.

A keyword can set an axis against the arguments, as in `left=2, mask="causal"`. The variant would then ignore them, so
each axis that is off refuses its own. The groups in the other files check their own fields likewise.
"""

from typing import Annotated

import turnout as tn
from turnout.kernels.attention.axes import UNEQUAL_SIZES, Condition
from turnout.kernels.common.sequences import Sequences

F32_MAX = 3.4028234e38
NEEDS_VARLEN = "it needs varlen=True"

ANY_STRIDES = tn.Strides(unit=None)
Starts = Annotated[tn.In, tn.i32, "batch + 1", ANY_STRIDES]
PerSequence = Annotated[tn.In, tn.i32, "batch", ANY_STRIDES]


class Lengths(tn.ArgumentGroup):
    """FlashAttention's `cu_seqlens` and `seqused`, for the queries and for the keys. `Sequences` has a picture."""

    cu_q: Starts = tn.absent
    cu_k: Starts = tn.absent
    used_q: PerSequence = tn.absent
    used_k: PerSequence = tn.absent

    def of_queries(self, rows: tn.Index, capacity: tn.Index, varlen: bool) -> Sequences:
        return Sequences(rows, capacity, self.cu_q, self.used_q) if varlen else Sequences(rows, capacity)

    def of_keys(self, rows: tn.Index, capacity: tn.Index, varlen: bool) -> Sequences:
        return Sequences(rows, capacity, self.cu_k, self.used_k) if varlen else Sequences(rows, capacity)

    def check(self, queries: Sequences, keys: Sequences, varlen: bool) -> None:
        refuse_unless(varlen, NEEDS_VARLEN, cu_q=self.cu_q, cu_k=self.cu_k, used_q=self.used_q, used_k=self.used_k)
        check_entries(queries.number, used_q=self.used_q, used_k=self.used_k)
        check_starts(queries.number, cu_q=queries, cu_k=keys)


def refuse_unless(is_read: Condition, way_out: str, **tensors: tn.View) -> None:
    """Each of these optional tensors may be given only if the variant reads it."""
    for name, tensor in tensors.items():
        tn.require(~tn.given(tensor) | is_read, f"{name} would be ignored: {way_out}, or leave it out")


def check_heads(q: tn.View, k: tn.View, head_dim: int) -> None:
    heads, kv_heads = q.shape[2], k.shape[2]
    tn.require(q.shape[3] <= head_dim, f"the head size must be at most head_dim, {head_dim}")
    tn.require((kv_heads > 0) & (heads % kv_heads == 0), "q's heads must be a multiple of k's and v's")


def check_value_size(v: tn.View, head_dim: int, v_head_dim: int) -> None:
    if v_head_dim:
        tn.require(v.shape[3] <= v_head_dim, f"v's head size must be at most v_head_dim, {v_head_dim}")
    else:
        tn.require(v.shape[3] <= head_dim, f"v's head size must be at most head_dim, {head_dim}")


def check_pair_of_sizes(head_dim: int, v_head_dim: int) -> None:
    """For a schedule: it rules out the pairs that no call picks."""
    is_compiled = not v_head_dim or (head_dim, v_head_dim) in UNEQUAL_SIZES
    tn.require(is_compiled, "v_head_dim=128 needs head_dim=192, and 256 or 512 needs head_dim=64")


def check_cap(cap: tn.Tile, softcap: bool) -> None:
    if softcap:
        tn.require((cap > 0) & (cap < F32_MAX / 2), "softcap needs a cap that is finite and positive")
    else:
        tn.require(cap <= 0, "softcap=False would ignore cap: give a number above 0 and leave softcap out, or give 0")


def check_entries(batch: tn.Index, **tables: tn.View) -> None:
    """A table that is given has an entry for each sequence. Reading past a short one would give a default."""
    for name, table in tables.items():
        tn.require(~tn.given(table) | (table.shape[0] == batch), f"{name} must have an entry for each of q's sequences")


def check_starts(batch: tn.Index, **sides: Sequences) -> None:
    """Each table of starts cuts a single row into as many sequences as q has. The keywords name the tables."""
    for name, side in sides.items():
        if side.starts is not None:
            is_packed = tn.given(side.starts)
            tn.require(~is_packed | (side.rows == 1), f"with {name}, sequences lie end to end in a batch of one row")
            tn.require(~is_packed | (side.number == batch), f"{name} must have one more entry than q has sequences")
