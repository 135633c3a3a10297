"""Merges attention over several parts of the keys into attention over all of them.

Each part has an output and a log-sum-exp. The merged output is the mean of the parts', weighted by the softmax of their
log-sum-exps, so this is an online softmax too. A part whose log-sum-exp is -inf is empty, whatever it holds.
"""

from math import inf
from typing import Annotated

import turnout as tn
from turnout.kernels.attention.arguments import ANY_STRIDES, F32_MAX
from turnout.kernels.common.sequences import Sequences

PARTS, COLUMNS = 16, 128  # what one warp merges at a time


@tn.kernel
def attention_combine(
    parts: Annotated[tn.In, tn.f32, "splits", "batch", "seq", "heads", "d"],
    part_lse: Annotated[tn.In, tn.f32, "splits", "batch", "seq", "heads", ANY_STRIDES],
    out: Annotated[tn.Out, tn.Switch("dtype", tn.f16, tn.bf16, tn.f32), "batch", "seq", "heads", "d"],
    lse: Annotated[tn.Out, tn.f32, "batch", "seq", "heads", ANY_STRIDES],
) -> None:
    """Merges outputs over parts of the keys, by their log-sum-exps."""
    batch, seq, _, _ = out.shape
    combine(Sequences(batch, seq), parts, part_lse, out, lse)


def combine(queries: Sequences, parts: tn.View, part_lse: tn.View, out: tn.View, lse: tn.View) -> None:
    """One launch, with a warp for each head of each query. `lse` is (rows, tokens, heads)."""
    _, _, heads, head_size = out.shape
    extents = tn.cdiv(head_size, COLUMNS), heads, queries.slots(), queries.rows
    for column, head, slot, row in tn.tiles(*extents, schedule=tn.Schedule(warps=(1, 1))):
        query = queries.locate(row, slot)
        with tn.when(query.exists):
            place = query.span.row, query.span.first + query.number, head
            row_max = tn.var(tn.full(1, -F32_MAX))
            row_sum = tn.var(tn.zeros(1))
            acc = tn.var(tn.zeros((1, COLUMNS)))
            for n in tn.loop(tn.cdiv(parts.shape[0], PARTS)):
                lses = tn.load(part_lse[:, *place].tiled(PARTS)[n], fill=-inf)
                outputs = tn.load(parts[:, *place].tiled(PARTS, COLUMNS)[n, column])
                new_max = tn.maximum(row_max, lses.max(axis=0))
                weights = tn.exp(lses - new_max)
                correction = tn.exp(row_max - new_max)
                weighted = tn.where(lses[:, None] == -inf, 0.0, outputs * weights[:, None])
                acc.set(acc * correction + weighted.sum(axis=0))
                row_sum.set(row_sum * correction + weights.sum(axis=0))
                row_max.set(new_max)

            normaliser = tn.where(row_sum == 0, 0.0, 1 / row_sum)
            tn.store(out[place].tiled(COLUMNS)[column], (acc * normaliser).to(out.dtype)[0])
            with tn.when(column == 0):
                tn.store(lse[place], tn.where(row_sum == 0, -inf, row_max + tn.log(row_sum))[0])
