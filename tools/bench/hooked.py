"""Attention with a score function and a mask that a user might write."""

import turnout as tn
from turnout.kernels.attention import attention

SLOPE, PREFIX = 2.0**-6, 512


def alibi(score: tn.Tile, batch: tn.Index, head: tn.Tile, query: tn.Tile, key: tn.Tile) -> tn.Tile:
    return score + (key - query).to(tn.f32) * (SLOPE * (head + 1))


def prefix(batch: tn.Index, query: tn.Tile) -> tuple[int, tn.Tile]:
    """Causal, but all see the first keys."""
    return 0, tn.maximum(query + 1, PREFIX)


def in_prefix(batch: tn.Index, head: tn.Tile, query: tn.Tile, key: tn.Tile) -> tn.Tile:
    """What `prefix` says, for the partial blocks of a block mask."""
    return (key <= query) | (key < PREFIX)


def earlier(batch: tn.Index, head: tn.Tile, query: tn.Tile, key: tn.Tile) -> tn.Tile:
    """The causal mask, as `flex_attention` has it: for the partial blocks of a block mask."""
    return key <= query


with_alibi, with_prefix = attention.bind(score=alibi), attention.bind(span=prefix)
with_blocks, with_alibi_and_blocks = attention.bind(visible=in_prefix), attention.bind(score=alibi, visible=earlier)
