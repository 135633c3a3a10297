"""From torch's `BlockMask` to the tables that the kernels take.

As a rule those are the mask's own tensors. But the kernels' tiles must lie within its blocks, so a mask whose blocks
are no multiple of 128 is first redrawn in blocks of 128, by torch, on the mask's device.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from turnout.dsl.errors import ArgumentError, ArgumentTypeError
from turnout.kernels.attention.sparsity import BLOCK

HIDDEN, PARTIAL, WHOLE = range(3)
ENDLESS = 2**30  # Torch stands for no mask by one block of this size, which suits any lengths.


class Scores(NamedTuple):
    """The sizes that a mask must fit."""

    batch: int
    heads: int
    seq_q: int
    seq_k: int


def check_block_mask(function: str, mask: Any, scores: Scores, device: torch.device) -> None:
    if not hasattr(mask, "kv_num_blocks"):
        raise ArgumentTypeError(f"{function}: block_mask must be torch's BlockMask, not {type(mask).__name__}")
    if tuple(mask.BLOCK_SIZE) != (ENDLESS, ENDLESS) and tuple(mask.seq_lengths) != scores[2:]:
        raise ArgumentError(
            f"{function}: block_mask was made for {mask.seq_lengths[0]} queries and {mask.seq_lengths[1]} keys, "
            f"but there are {scores.seq_q} and {scores.seq_k}"
        )
    if mask.kv_indices.device != device:
        raise ArgumentError(f"{function}: block_mask is on {mask.kv_indices.device}, but the queries are on {device}")
    *leading, blocks = _as_table(mask.kv_num_blocks, 3).shape
    if len(leading) != 2 or any(size not in (1, wanted) for size, wanted in zip(leading, scores)):
        raise ArgumentError(
            f"{function}: block_mask has the batch and heads {tuple(leading)}, which do not broadcast to {scores[:2]}"
        )
    if blocks * mask.BLOCK_SIZE[0] < scores.seq_q:
        raise ArgumentError(f"{function}: block_mask's {blocks} blocks of queries do not cover {scores.seq_q} queries")


def fits_tiles(mask: Any) -> bool:
    """Whether the kernels can walk the mask's own blocks."""
    return all(size % BLOCK == 0 for size in mask.BLOCK_SIZE)


def tables_of(mask: Any, scores: Scores) -> dict[str, Tensor | int]:
    """The kernels' keywords, for a mask that `fits_tiles`."""
    block_q, block_k = mask.BLOCK_SIZE
    lists_queries = mask.q_num_blocks is not None and mask.q_num_blocks.shape[-1] * block_k >= scores.seq_k
    if torch.is_grad_enabled() and not lists_queries:
        tables = _lists(kinds_of(mask, scores))
    else:
        tables = {}
        for side in _sides():
            for name, rank in _table_names(side).items():
                if (table := getattr(mask, name)) is not None:
                    tables[name] = _as_table(table, rank)
    return {**tables, "mask_block_q": block_q, "mask_block_k": block_k}


def kinds_of(mask: Any, scores: Scores) -> Tensor:
    """For each of the mask's blocks, whether it is hidden, partial or whole: (batch, heads, queries, keys)."""
    rows, columns = (-(-length // size) for length, size in zip(scores[2:], mask.BLOCK_SIZE))
    leading = _as_table(mask.kv_num_blocks, 3).shape[:2]
    kinds: Tensor = mask.kv_indices.new_zeros((*leading, rows, columns + 1), dtype=torch.int8)
    lists = [(mask.kv_num_blocks, mask.kv_indices, PARTIAL), (mask.full_kv_num_blocks, mask.full_kv_indices, WHOLE)]
    for counts, indices, kind in lists:
        if counts is None:
            continue
        counts, indices = _as_table(counts, 3)[:, :, :rows], _as_table(indices, 4)[:, :, :rows]
        is_listed = torch.arange(indices.shape[-1], device=indices.device) < counts[..., None]
        is_inside = (indices >= 0) & (indices < columns)
        kinds.scatter_(-1, torch.where(is_listed & is_inside, indices, columns).long(), kind)  # The rest go to a spare.
    return kinds[..., :columns]


def redrawn(kinds: Tensor, mask: Any, scores: Scores) -> dict[str, Tensor | int]:
    """The kernels' keywords, in blocks of 128. One is whole if all of the mask's blocks that it overlaps are."""
    down, across = (_overlaps(length, size, kinds.device) for length, size in zip(scores[2:], mask.BLOCK_SIZE))

    def overlaps_any(blocks: Tensor) -> Tensor:
        return down @ blocks.to(down.dtype) @ across.T > 0

    coarse = torch.where(overlaps_any(kinds != WHOLE), PARTIAL, WHOLE) * overlaps_any(kinds != HIDDEN)
    return {**_lists(coarse), "mask_block_q": BLOCK, "mask_block_k": BLOCK}


def _overlaps(length: int, size: int, device: torch.device) -> Tensor:
    """1 where a block of 128 tokens, by row, shares a token with a block of `size`, by column."""
    ours = torch.arange(0, length, BLOCK, device=device)[:, None]
    theirs = torch.arange(0, length, size, device=device)
    return ((theirs < ours + BLOCK) & (ours < theirs + size)).float()


def _lists(kinds: Tensor) -> dict[str, Tensor]:
    tables: dict[str, Tensor] = {}
    for side, by_rows in zip(_sides(), (kinds, kinds.mT)):
        made = []
        for kind in (PARTIAL, WHOLE):
            is_listed = by_rows == kind
            made += [is_listed.sum(-1).int(), (~is_listed).byte().argsort(dim=-1, stable=True).int()]
        tables |= zip(_table_names(side), made)
    return tables


def _sides() -> tuple[str, ...]:
    """The forward pass needs the lists of keys, and a backward pass those of queries too."""
    return ("kv", "q") if torch.is_grad_enabled() else ("kv",)


def _table_names(side: str) -> dict[str, int]:
    """With their ranks. They are the same in torch and in the kernels."""
    return {f"{side}_num_blocks": 3, f"{side}_indices": 4, f"full_{side}_num_blocks": 3, f"full_{side}_indices": 4}


def _as_table(table: Tensor, rank: int) -> Tensor:
    """Torch lets a mask leave out the dimensions of batch and heads."""
    if table.dim() < rank:
        table = table[(None,) * (rank - table.dim())]
    return table if table.dtype is torch.int32 else table.int()
