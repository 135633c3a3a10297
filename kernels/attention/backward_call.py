"""What the launches of the backward pass share."""

from dataclasses import dataclass

import turnout as tn
from turnout.kernels.attention.backward_arguments import Gradients, Saved, Variant
from turnout.kernels.attention.backward_grid import Grid
from turnout.kernels.attention.backward_hooks import BackwardHooks, Learned
from turnout.kernels.attention.backward_rows import RowStatistics
from turnout.kernels.attention.backward_scores import SoftmaxGradient
from turnout.kernels.attention.backward_sums import QuerySum
from turnout.kernels.attention.dropout import Odds
from turnout.kernels.attention.masks import Mask, Window
from turnout.kernels.attention.sparsity import TwoWayBlockMask
from turnout.kernels.common.sequences import Sequences, Span


@dataclass(frozen=True, eq=False, kw_only=True)
class Call:
    """The arguments of one call, once they have been checked."""

    saved: Saved
    gradients: Gradients
    queries: Sequences
    keys: Sequences
    heads: tn.Index
    kv_heads: tn.Index
    group: tn.Index  # the query heads that share a head of keys
    scale: tn.Tile
    window: Window
    softmax: SoftmaxGradient
    statistics: RowStatistics
    dq_sum: QuerySum
    hooks: BackwardHooks
    learned: Learned
    block_mask: TwoWayBlockMask
    odds: Odds | None  # those of dropout
    seers: tn.View  # (rows, slots, 4): see backward_spans.py
    turns: tn.View  # (rows, heads, counters)
    grid: Grid
    variant: Variant

    def mask(self, kind: type[Mask], q_span: Span, k_span: Span, number: tn.Index, rows: int) -> Mask:
        """The mask, or the transposed mask, for tile `number` of a sequence."""
        return kind(
            kind=self.variant.mask,
            window=self.window,
            seq_q=q_span.length,
            seq_k=k_span.length,
            first_row=number * rows,
            rows=rows,
        )
