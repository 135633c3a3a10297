"""Cross-entropy and its gradient.

Triton widens an access only if it can prove the address aligned and the mask uniform. So the loops walk the part of a
row that lies in whole runs of 16 bytes, and the few elements at either end go apart. Both matrices must be contiguous.
"""

import triton
import triton.language as tl

LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def cross_entropy_kernel(logits, labels, losses, gradient, scale, ignore_index, vocabulary, TILE: tl.constexpr):
    row = tl.program_id(0)
    start = row.to(tl.int64) * vocabulary
    first = (start + 7) // 8 * 8
    length = tl.maximum(start + vocabulary - first, 0).to(tl.int32) // 8 * 8
    xs, outputs, offsets = logits + first, gradient + first, tl.arange(0, TILE)

    around = tl.arange(0, 16) - 8
    ends = first + tl.where(around < 0, around, around + length)
    in_row = (ends >= start) & (ends < start + vocabulary)
    at_ends = tl.load(logits + ends, mask=in_row, other=-float("inf")).to(tl.float32) * LOG2_E

    peak = tl.maximum(tl.max(at_ends), -1e8)
    totals = tl.zeros((TILE,), tl.float32)
    for j in range(0, length, TILE):
        x = tl.load(xs + j + offsets, mask=offsets < length - j, other=-float("inf")).to(tl.float32)
        new_peak = tl.maximum(peak, tl.max(x) * LOG2_E)
        totals = totals * tl.exp2(peak - new_peak) + tl.exp2(x * LOG2_E - new_peak)
        peak = new_peak
    log_total = peak + tl.log2(tl.sum(totals) + tl.sum(tl.exp2(at_ends - peak)))

    label = tl.load(labels + row)
    weight = tl.where(label == ignore_index, 0.0, scale)
    for back in range(0, length, TILE):
        j = (length - 1) // TILE * TILE - back
        x = tl.load(xs + j + offsets, mask=offsets < length - j).to(tl.float32)
        tl.store(outputs + j + offsets, weight * tl.exp2(x * LOG2_E - log_total), mask=offsets < length - j)
    tl.store(gradient + ends, weight * tl.exp2(at_ends - log_total), mask=in_row)

    in_range = (label >= 0) & (label < vocabulary)
    loss = log_total / LOG2_E - tl.load(logits + start + label, mask=in_range, other=float("nan"))
    tl.store(losses + row, tl.where(label == ignore_index, 0.0, loss))
    tl.debug_barrier()  # Another thread has stored the label's element too.
    tl.store(gradient + start + label, weight * (tl.exp(-loss) - 1), mask=in_range)


def cross_entropy(launch, logits, labels, losses, gradient, scale, ignore_index, tile):
    rows, vocabulary = logits.shape
    launch(cross_entropy_kernel, (rows,), logits, labels, losses, gradient, scale, ignore_index, vocabulary, tile)
