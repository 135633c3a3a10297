"""Dropout. A thread takes the sixteen elements of one Philox call, in two runs, so no random byte changes threads."""

import triton
import triton.language as tl


@triton.jit
def philox(seed, a):
    """`tl.randint4x` gives the same words, but takes two instructions for each product's halves."""
    b, c, d = tl.zeros_like(a), tl.zeros_like(a), tl.zeros_like(a)
    low, high = seed.to(tl.uint32), (seed.to(tl.uint64) >> 32).to(tl.uint32)
    for _ in tl.static_range(10):
        first, second = a.to(tl.uint64) * 0xD2511F53, c.to(tl.uint64) * 0xCD9E8D57
        a, b = (second >> 32).to(tl.uint32) ^ b ^ low, second.to(tl.uint32)
        c, d = (first >> 32).to(tl.uint32) ^ d ^ high, first.to(tl.uint32)
        low, high = low + 0x9E3779B9, high + 0xBB67AE85
    return a, b, c, d


@triton.jit
def drop_run(x, out, at, n, low, high, threshold, scale):
    lane = tl.arange(0, 8)[None, :]
    byte = (tl.where(lane < 4, low[:, None], high[:, None]) >> (lane % 4 * 8)) & 255
    at = at[:, None] + lane
    tl.store(out + at, tl.load(x + at, mask=at < n) * tl.where(byte >= threshold, scale, 0.0), mask=at < n)


@triton.jit
def dropout_kernel(x, out, n, threshold, scale, seed, TILE: tl.constexpr):
    call = tl.program_id(0) * (TILE // 16) + tl.arange(0, TILE // 16)
    a, b, c, d = philox(seed, call.to(tl.uint32))
    first = call // 32 * 512 + call % 32 * 8
    drop_run(x, out, first, n, a, b, threshold, scale)
    drop_run(x, out, first + 256, n, c, d, threshold, scale)


def dropout(launch, x, out, p, seed, tile):
    threshold = round(256 * p)
    scale = 256 / max(256 - threshold, 1)
    launch(dropout_kernel, (triton.cdiv(len(x), tile),), x, out, len(x), threshold, scale, seed, tile)
