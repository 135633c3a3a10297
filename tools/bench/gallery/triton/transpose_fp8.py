"""Transposing and quantising to FP8, of contiguous tensors."""

import triton
import triton.language as tl


@triton.jit
def transpose_fp8_kernel(x, out, scales, m, n, BLOCK: tl.constexpr):
    i, j = tl.program_id(0), tl.program_id(1)
    x += i.to(tl.int64) * BLOCK * n + j * BLOCK
    out += j.to(tl.int64) * BLOCK * m + i * BLOCK
    row, column = tl.arange(0, BLOCK)[:, None], tl.arange(0, BLOCK)[None, :]
    inside = (row < m - i * BLOCK) & (column < n - j * BLOCK)
    block = tl.load(x + row * n + column, mask=inside, other=0.0).to(tl.float32)
    peak = tl.maximum(tl.max(tl.abs(block)), 1e-12)
    tl.store(scales + j * tl.num_programs(0) + i, peak / 448.0)
    tl.store(out + column * m + row, (block * (448.0 / peak)).to(tl.float8e4nv), mask=inside)


def transpose_fp8(launch, x, out, scales):
    launch(transpose_fp8_kernel, scales.T.shape, x, out, scales, *x.shape, 128)
