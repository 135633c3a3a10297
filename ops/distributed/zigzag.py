"""Which tokens each rank holds, and what it computes over another rank's keys.

Under a causal mask, a late query costs more than an early one. So the sequence is cut into two chunks for each rank,
and each rank holds an early chunk and a late one. With four ranks:

    chunk   0 1 2 3 4 5 6 7
    rank    0 1 2 3 3 2 1 0

Both of a rank's chunks see the early chunk of a lower rank, and neither sees its late one. Only the rank's late chunk
sees a higher rank's chunks, and it sees both. Either way that is half of the scores, so all ranks do equal work in
every step.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

ALL = slice(None)


class Block(NamedTuple):
    """One call of attention: some of a rank's queries, over some of the keys that it holds in that step."""

    queries: slice
    keys: slice
    causal: bool


def shard_of(whole: Tensor, dim: int, *, rank: int, ranks: int) -> Tensor:
    """A rank's two chunks, one after the other."""
    chunks = whole.tensor_split(2 * ranks, dim)
    return torch.cat([chunks[rank], chunks[-1 - rank]], dim)


def whole_of(shards: Sequence[Tensor], dim: int) -> Tensor:
    """The sequence in its own order, from every rank's shard."""
    early, late = zip(*(shard.tensor_split(2, dim) for shard in shards))
    return torch.cat([*early, *reversed(late)], dim)


def block_over(owner: int, *, rank: int, queries: int, causal: bool) -> Block:
    """What `rank`, which has so many queries, computes over the keys of the rank `owner`."""
    if owner == rank or not causal:
        return Block(queries=ALL, keys=ALL, causal=causal)
    half = queries // 2
    if owner < rank:
        return Block(queries=ALL, keys=slice(half), causal=False)
    return Block(queries=slice(half, None), keys=ALL, causal=False)


def own_block_in_two(queries: int, causal: bool) -> tuple[Block, Block]:
    """A rank's block over its own keys, as that of its early queries and that of its late ones."""
    half = queries // 2
    early = Block(queries=slice(half), keys=slice(half) if causal else ALL, causal=causal)
    late = Block(queries=slice(half, None), keys=ALL, causal=causal)
    return early, late
