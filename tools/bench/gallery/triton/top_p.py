"""Top-p sampling by rejection, from contiguous rows."""

import triton
import triton.language as tl


@triton.jit
def likelier(row, start, vocabulary, floor, TILE: tl.constexpr):
    offsets = tl.arange(0, TILE)
    probabilities = tl.load(row + start + offsets, mask=offsets < vocabulary - start, other=0.0)
    return tl.where(probabilities > floor, probabilities, 0.0)


@triton.jit
def find(row, vocabulary, floor, left, TILE: tl.constexpr):
    j, piece, within = 0, 0, 0.0
    while (j * TILE < vocabulary) & (left >= 0):
        mass = tl.sum(likelier(row, j * TILE, vocabulary, floor, TILE))
        if mass > 0:
            piece, within = j, left
        left -= mass
        j += 1
    weights = likelier(row, piece * TILE, vocabulary, floor, TILE)
    is_reached = (weights > 0) & (tl.cumsum(weights) - weights <= within)
    return tl.max(tl.where(is_reached, piece * TILE + tl.arange(0, TILE), -1))


@triton.jit
def rand(seed, counter):
    """The same stream as `tn.rand`."""
    a, b, c, d = tl.randint4x(seed, counter // 4)
    bits = tl.where(counter % 4 < 2, tl.where(counter % 2 == 0, a, b), tl.where(counter % 2 == 0, c, d))
    return (bits >> 8).to(tl.float32) / (1 << 24)


@triton.jit
def top_p_kernel(probabilities, tokens, vocabulary, p, seed, TILE: tl.constexpr):
    counter = tl.program_id(0)
    row = probabilities + counter.to(tl.int64) * vocabulary
    token, floor, mass = -1, 0.0, 1.0
    while mass >= p:
        token = find(row, vocabulary, floor, mass * rand(seed, counter), TILE)
        floor = tl.load(row + token, mask=token >= 0, other=0.0)
        above = tl.zeros((TILE,), tl.float32)
        for start in range(0, vocabulary, TILE):
            above += likelier(row, start, vocabulary, floor, TILE)
        mass = tl.sum(above)
        counter += tl.num_programs(0)
    tl.store(tokens + tl.program_id(0), token)


def top_p(launch, probabilities, tokens, p, seed, tile):
    launch(top_p_kernel, (len(tokens),), probabilities, tokens, probabilities.shape[1], p, seed, tile)
