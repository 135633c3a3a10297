"""Writes out the mask that attention's dropout draws, so that its results can be checked against a plain formula."""

from typing import Annotated

import turnout as tn
from turnout.kernels.attention.dropout import Dropout

BLOCK = 64, 128  # queries and keys


@tn.kernel(schedule=tn.Schedule(warps=(4, 1)))
def attention_dropout_mask(
    kept: Annotated[tn.Out, tn.boolean, "batch", "heads", "seq_q", "seq_k", tn.Strides(align=1)], drops: Dropout
) -> None:
    """Sets `kept` where `attention` keeps a weight, given the same `dropout_p` and `rng`.

    Queries and keys count from the start of their own sequence, however the sequences are packed.
    """
    drops.check()
    odds = drops.odds()
    batches, heads, seq_q, seq_k = kept.shape
    block_m, block_n = BLOCK
    for j, i, head, batch in tn.tiles(tn.cdiv(seq_k, block_n), tn.cdiv(seq_q, block_m), heads, batches):
        is_kept = tn.full(BLOCK, True, tn.boolean)
        if odds:
            is_kept = odds.draws(batch).kept(BLOCK, head=head, first_query=i * block_m, first_key=j * block_n)
        tn.store(kept[batch, head].tiled(*BLOCK)[i, j], is_kept)
