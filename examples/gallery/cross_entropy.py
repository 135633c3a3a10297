"""Cross-entropy and its gradient in one launch, which never stores the probabilities."""

from math import e, inf, log2, nan
from typing import Annotated

import turnout as tn

DTYPE = tn.Switch("dtype", tn.f16, tn.bf16, tn.f32)
ANY_LENGTH = tn.Strides(align=2)  # GPT-2 has 50,257 tokens, so its rows start anywhere.
LOG2_E = log2(e)  # In base 2, each exponential is one multiply-add and one special instruction.
LOWEST = -1e8  # Lower logits count as masked. Subtracting such a peak would leave a NaN, or a huge rounding error.


@tn.kernel(schedule=tn.Schedule(tile=(4096,)))
def cross_entropy(
    plan: tn.Schedule,
    logits: Annotated[tn.In, DTYPE, "rows", "vocabulary", ANY_LENGTH],
    labels: Annotated[tn.In, tn.i64, "rows"],
    losses: Annotated[tn.Out, tn.f32, "rows"],
    gradient: Annotated[tn.Out, DTYPE, "rows", "vocabulary", ANY_LENGTH],
    scale: tn.f32 = 1.0,
    ignore_index: tn.i64 = -100,
) -> None:
    """`gradient` is that of `scale * losses.sum()`. An ignored row gets zeros, and a label out of range a NaN loss."""
    for (row,) in tn.tiles(logits.shape[0]):
        # Any start before the row would be right. If rows have no gaps, this one aligns every piece, which is faster.
        start = -(row * logits.shape[1] % 8)
        pieces, outputs = logits[row, start:].tiled(*plan.tile), gradient[row, start:].tiled(*plan.tile)
        peak, total = tn.var(LOWEST), tn.var(tn.zeros((1,)))
        for j in tn.loop(pieces.shape[0]):
            x = tn.load(pieces[j], fill=-inf).to(tn.f32)
            new_peak = tn.maximum(peak, x.max() * LOG2_E)
            total.set(total * tn.exp2(peak - new_peak) + tn.exp2(x * LOG2_E - new_peak).partial_sum(axis=0))
            peak.set(new_peak)
        log_total = peak + tn.log2(total.total()[0])

        label = tn.load(labels[row])
        weight = tn.where(label == ignore_index, 0.0, scale)
        for j in tn.loop(pieces.shape[0], reverse=True):  # The last pieces are the likeliest to be in L2 still.
            probabilities = tn.exp2(tn.load(pieces[j]).to(tn.f32) * LOG2_E - log_total)
            tn.store(outputs[j], (weight * probabilities).to(gradient.dtype))

        loss = log_total / LOG2_E - tn.load(logits[row, label], fill=nan)
        tn.store(losses[row], tn.where(label == ignore_index, 0.0, loss))
        tn.store(gradient[row, label], (weight * (tn.exp(-loss) - 1)).to(gradient.dtype))
