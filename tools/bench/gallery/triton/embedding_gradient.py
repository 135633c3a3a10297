"""An embedding's gradient, of contiguous tensors."""

import triton
import triton.language as tl


@triton.jit
def embedding_gradient_kernel(
    dy, ids, gradient, padding, tokens, vocabulary, width, BM: tl.constexpr, BN: tl.constexpr
):
    token = tl.program_id(0) * BM + tl.arange(0, BM)[:, None]
    # The atomics take four neighbours. A load of eight would have another layout, and need an exchange.
    column = tl.max_contiguous(tl.program_id(1) * BN + tl.arange(0, BN), 4)[None, :]
    row = tl.load(ids + token, mask=token < tokens, other=-1)
    counts = (row.to(tl.uint64) < vocabulary.to(tl.uint64)) & (row != padding) & (column < width)
    values = tl.load(dy + token.to(tl.int64) * width + column, mask=(token < tokens) & (column < width))
    tl.atomic_add(gradient + row * width + column, values.to(tl.float32), mask=counts, sem="relaxed")


def embedding_gradient(launch, dy, ids, gradient, padding, tile):
    grid = tuple(map(triton.cdiv, dy.shape, tile))
    launch(embedding_gradient_kernel, grid, dy, ids, gradient, padding, len(ids), *gradient.shape, *tile)
