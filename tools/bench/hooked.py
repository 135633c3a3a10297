"""Attention with a score function and a mask that a user might write."""

import turnout as tn
from turnout.kernels.attention import attention

SLOPE, PREFIX = 2.0**-6, 512


def alibi(score: tn.Tile, batch: tn.Index, head: tn.Tile, query: tn.Tile, key: tn.Tile) -> tn.Tile:
    return score + (key - query).to(tn.f32) * (SLOPE * (head + 1))


def prefix(batch: tn.Index, query: tn.Tile) -> tuple[int, tn.Tile]:
    """Causal, but all see the first keys."""
    return 0, tn.maximum(query + 1, PREFIX)


with_alibi, with_prefix = attention.bind(score=alibi), attention.bind(span=prefix)
