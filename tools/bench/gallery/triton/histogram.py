"""A histogram. `tl.histogram` keeps every bin in registers, which does not suit a vocabulary."""

import triton
import triton.language as tl


# Wide loads would have another layout than the atomics, and be exchanged through shared memory.
@triton.jit(do_not_specialize_on_alignment=["tokens"])
def histogram_kernel(tokens, counts, n, bins, TILE: tl.constexpr):
    at = tl.program_id(0) * TILE + tl.arange(0, TILE)
    token = tl.load(tokens + at, mask=at < n, other=-1)
    tl.atomic_add(counts + token, 1, mask=token.to(tl.uint64) < bins.to(tl.uint64), sem="relaxed")


def histogram(launch, tokens, counts, tile):
    launch(histogram_kernel, (triton.cdiv(len(tokens), tile),), tokens, counts, len(tokens), len(counts), tile)
