"""Allocates the working memory of attention's backward pass."""

from typing import Any

import torch
from torch import Tensor

from turnout.kernels.attention.backward_arguments import WIDEST_IN_ONE_WALK
from turnout.kernels.attention.backward_rows import PLANES, sums_capacity
from turnout.kernels.attention.backward_spans import LEAST_KEYS
from turnout.kernels.attention.backward_turns import QUERIES
from turnout.ops.attention.shares import L2_BYTES, Work, best_sharing, longest_of
from turnout.ops.library.tensors import capacity


def working_memory(
    q: Tensor,
    k: Tensor,
    cu_q: Tensor | None = None,
    cu_k: Tensor | None = None,
    left: int = -1,
    right: int = -1,
    chunk: int = 0,
    deterministic: bool = False,
    value_size: int | None = None,
    *,
    has_span: bool = False,
    is_sparse: bool = False,
) -> dict[str, Any]:
    """The kernel's keywords for that, and for a grid that fills the card.

    `value_size` is v's head size, if that is not q's. `has_span` says that the kernel is bound to a `span`, and
    `is_sparse` that the call has a block mask.
    """
    rows, seq_q, heads, head_size = q.shape
    k_rows, seq_k, kv_heads, _ = k.shape
    value_size = value_size or head_size
    can_add_in_order = not (has_span or is_sparse)  # Turns pass between neighbouring tiles, of which those skip some.
    adds_to_dq = max(head_size, value_size) <= WIDEST_IN_ONE_WALK and (can_add_in_order or not deterministic)
    takes_turns = deterministic and adds_to_dq
    starts = 0 if cu_q is None else len(cu_q)
    batch = rows if cu_q is None else starts - 1
    longest_q = seq_q if cu_q is None else longest_of(seq_q, batch)
    longest_k = seq_k if cu_k is None else longest_of(seq_k, batch)
    reach = _reach(left, right, chunk, longest_k)
    if reach is None and (has_span or is_sparse):  # The host cannot read these masks, so it expects uneven work.
        reach = longest_k
    work = Work(
        groups=k_rows * kv_heads,
        group=heads // kv_heads,
        head_size=head_size,
        value_size=value_size,
        tokens=seq_k,
        seq_q=longest_q,
        seq_k=longest_k,
        reach=reach,
        is_causal=left < 0 and right == 0 and not chunk and not is_sparse,
        takes_turns=takes_turns,
    )
    sharing = best_sharing(work, capacity(q.device)[0], L2_BYTES)

    def empty(*shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        return q.new_empty(shape, dtype=dtype)

    room = sums_capacity(seq_q, starts, is_sparse)
    return {
        "sums": empty(PLANES, rows, heads, room),
        "dq_sum": empty(*q.shape) if adds_to_dq else None,
        "is_large": empty(batch, heads, dtype=torch.int32),
        "turns": empty(rows, heads, room // QUERIES, dtype=torch.int32) if takes_turns else None,
        "seers": empty(k_rows, seq_k // LEAST_KEYS + 1 + batch, 4, dtype=torch.int32) if has_span else None,
        "dk_parts": empty(sharing.shares, *k.shape) if sharing.shares > 1 else None,
        "dv_parts": empty(sharing.shares, *k.shape[:3], value_size) if sharing.shares > 1 else None,
        "query_shares": sharing.query_shares,
        "interleave": sharing.interleave,
    }


def _reach(left: int, right: int, chunk: int, seq_k: int) -> int | None:
    """The most queries that see one key, or None if all do."""
    if left < 0 and right < 0 and not chunk:
        return None
    window = left + right + 1 if left >= 0 and right >= 0 else seq_k + max(right, 0)
    return min(window, chunk) if chunk else window
