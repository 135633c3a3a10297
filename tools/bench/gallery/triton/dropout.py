"""Dropout. A thread takes the sixteen elements of one Philox call, in two runs, so no random byte changes threads."""

import triton
import triton.language as tl


@triton.jit
def drop_run(x, out, at, n, low, high, threshold, scale):
    lane = tl.arange(0, 8)[None, :]
    byte = (tl.where(lane < 4, low[:, None], high[:, None]) >> (lane % 4 * 8)) & 255
    at = at[:, None] + lane
    scaled = tl.load(x + at, mask=at < n).to(tl.float32) * scale
    tl.store(out + at, tl.where(byte >= threshold, scaled, 0.0), mask=at < n)


@triton.jit
def dropout_kernel(x, out, n, threshold, scale, seed, TILE: tl.constexpr):
    call = tl.program_id(0) * (TILE // 16) + tl.arange(0, TILE // 16)
    a, b, c, d = tl.randint4x(seed, call)
    drop_run(x, out, 16 * call, n, a, b, threshold, scale)
    drop_run(x, out, 16 * call + 8, n, c, d, threshold, scale)


def dropout(launch, x, out, p, seed, tile):
    threshold = round(256 * p)
    scale = 256 / max(256 - threshold, 1)
    launch(dropout_kernel, (triton.cdiv(len(x), tile),), x, out, len(x), threshold, scale, seed, tile)
