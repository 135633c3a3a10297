"""Rotary embedding, of contiguous tensors."""

import triton
import triton.language as tl


@triton.jit
def rotary_kernel(
    x, positions, table, out, heads, longest, D: tl.constexpr, INTERLEAVED: tl.constexpr, TILE: tl.constexpr
):
    token = tl.program_id(0)
    head = tl.program_id(1) * TILE + tl.arange(0, TILE)[:, None]
    rows, in_range = (token.to(tl.int64) * heads + head) * D, head < heads
    position, pair = tl.load(positions + token), tl.arange(0, D // 2)[None, :]
    in_table = (position >= 0) & (position < longest)
    cos = tl.load(table + position * D + pair, mask=in_table, other=0.0)
    sin = tl.load(table + position * D + D // 2 + pair, mask=in_table, other=0.0)
    if INTERLEAVED:
        at = rows + tl.arange(0, D)[None, :]
        a, b = tl.load(x + at, mask=in_range).reshape(TILE, D // 2, 2).split()
        tl.store(out + at, tl.interleave(a * cos - b * sin, a * sin + b * cos), mask=in_range)
    else:
        at = rows + pair
        a, b = tl.load(x + at, mask=in_range), tl.load(x + at + D // 2, mask=in_range)
        tl.store(out + at, a * cos - b * sin, mask=in_range)
        tl.store(out + at + D // 2, a * sin + b * cos, mask=in_range)


def rotary(launch, x, positions, table, out, interleaved, tile):
    tokens, heads, d = x.shape
    grid = (tokens, triton.cdiv(heads, tile))
    launch(rotary_kernel, grid, x, positions, table, out, heads, len(table), d, interleaved, tile)
