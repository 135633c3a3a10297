"""Merges attention over several parts of the keys into attention over all of them.

Each part has an output and a log-sum-exp. The merged output is the mean of the parts', weighted by the softmax of their
log-sum-exps, so this is an online softmax too. A part whose log-sum-exp is -inf is empty, whatever it holds.
"""

from collections.abc import Callable
from math import inf
from typing import Annotated

import turnout as tn
from turnout.kernels.attention.arguments import ANY_STRIDES, F32_MAX
from turnout.kernels.common.sequences import Sequences

HEADS, PARTS, COLUMNS = 8, 8, 128  # what a block merges at a time, with a warp for each head
ENOUGH_BLOCKS = 1024  # to fill any card
MOST_TOKENS = 16

# A lane holds 4 columns of every part, so a warp reads a part's row in one go, and sums the parts with no shuffle.
_BY_COLUMNS = tn.Layout(((32, HEADS), (4, PARTS)), ((4 * HEADS * PARTS, 1), (HEADS * PARTS, HEADS)))
SCHEDULE = tn.Schedule(warps=(HEADS, 1), register_layouts={"outputs": _BY_COLUMNS})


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


def combine(
    queries: Sequences,
    parts: tn.View,
    part_lse: tn.View,
    out: tn.View,
    lse: tn.View,
    parts_to_merge: Callable[[tn.Index], tn.Tile] | None = None,
) -> None:
    """One launch, with a block for some heads of some queries. `lse` is (rows, tokens, heads).

    `parts_to_merge` says how many of a sequence's parts were written. One that has none is left as it is.
    """
    _, _, heads, head_size = out.shape
    columns, groups = tn.cdiv(head_size, COLUMNS), tn.cdiv(heads, HEADS)
    # With many queries a block takes several, so that a long sequence with nothing to merge costs few blocks.
    tokens = tn.clamp(queries.capacity // tn.cdiv(ENOUGH_BLOCKS, tn.maximum(groups, 1)), 1, MOST_TOKENS)
    extents = columns, groups, queries.slots(tokens), queries.rows
    for column, group, slot, row in tn.tiles(*extents, schedule=SCHEDULE):
        found = queries.locate(row, slot, tokens)
        count = parts_to_merge(found.batch) if parts_to_merge else parts.shape[0]
        with tn.when(found.exists & (count > 0) if parts_to_merge else found.exists):
            first = found.number * tokens
            for token in tn.loop(first, tn.minimum(first + tokens, found.span.length)):
                place = found.span.row, found.span.first + token
                own_parts = parts[:count, *place].permute(1, 0, 2)
                own_lses = part_lse[:count, *place].permute(1, 0)
                merged, merged_lse = _merge(own_parts, own_lses, group, column)
                tn.store(out[place].tiled(HEADS, COLUMNS)[group, column], merged.to(out.dtype))
                with tn.when(column == 0):
                    tn.store(lse[place].tiled(HEADS)[group], merged_lse[:, 0])


def _merge(parts: tn.View, part_lse: tn.View, group: tn.Index, column: tn.Index) -> tuple[tn.Tile, tn.Tile]:
    """One tile of a query's output, and its log-sum-exps, from parts of (heads, parts, d) and (heads, parts)."""
    row_max = tn.var(tn.full((HEADS, 1), -F32_MAX))
    row_sum = tn.var(tn.zeros((HEADS, 1)))
    acc = tn.var(tn.zeros((HEADS, COLUMNS)))
    for n in tn.loop(tn.cdiv(parts.shape[1], PARTS)):
        outputs = tn.load(parts.tiled(HEADS, PARTS, COLUMNS)[group, n, column])
        lses = tn.shared(tn.load(part_lse.tiled(HEADS, PARTS)[group, n], fill=-inf))  # Every lane needs them.
        new_max = tn.maximum(row_max, lses.max(axis=1))
        weights = tn.exp(lses - new_max)
        correction = tn.exp(row_max - new_max)
        weighted = tn.where(lses[:, :, None] == -inf, 0.0, outputs * weights[:, :, None])
        acc.set(acc * correction + weighted.sum(axis=1)[:, 0])
        row_sum.set(row_sum * correction + weights.sum(axis=1))
        row_max.set(new_max)

    normaliser = tn.where(row_sum == 0, 0.0, 1 / row_sum)
    return acc * normaliser, tn.where(row_sum == 0, -inf, row_max + tn.log(row_sum))
