"""Attention's backward pass with the functions of hooked.py."""

import turnout as tn
from turnout.kernels.attention.backward import attention_backward
from turnout.tools.bench.hooked import PREFIX, alibi, prefix


def in_prefix(batch: tn.Index, head: tn.Tile, query: tn.Tile, key: tn.Tile) -> tn.Tile:
    """What `prefix` says, for the partial blocks of a block mask."""
    return (key <= query) | (key < PREFIX)


backward_with_alibi = attention_backward.bind(score=alibi)
backward_with_prefix = attention_backward.bind(span=prefix)
backward_in_prefix = attention_backward.bind(visible=in_prefix)
