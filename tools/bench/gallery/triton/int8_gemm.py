"""An int8 GEMM. It takes k in whole steps only, which saves it the masks of its loads.

It does without `warp_specialize`, under which Triton 3.6 copies a descriptor's whole box into a slot of half the size.
"""

import triton
import triton.language as tl

from turnout.tools.bench.gallery.triton.operands import operand


@triton.jit
def int8_gemm_kernel(
    x, x_scales, w, w_scales, y, m, n, k, BM: tl.constexpr, BN: tl.constexpr, BK: tl.constexpr, TMA: tl.constexpr
):
    i, j = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 16)
    rows, columns, depth = i * BM + tl.arange(0, BM), j * BN + tl.arange(0, BN), tl.arange(0, BK)
    if not TMA:
        x += (rows % m)[:, None] * k + depth
        w += (columns % n)[:, None] * k + depth
    acc = tl.zeros((BM, BN), tl.int32)
    for at in range(0, k, BK):
        if TMA:
            left, right = x.load([i * BM, at]), w.load([j * BN, at])
        else:
            left, right = tl.load(x + at), tl.load(w + at)
        acc = tl.dot(left, right.T, acc, out_dtype=tl.int32)
    scaled = acc * tl.load(x_scales + rows, rows < m)[:, None] * tl.load(w_scales + columns, columns < n)
    tl.store(y + rows[:, None] * n + columns, scaled.to(tl.bfloat16), (rows[:, None] < m) & (columns < n))


def int8_gemm(launch, x, x_scales, w, w_scales, y, bm, bn, bk, tma):
    (m, k), n = x.shape, len(w)
    x, w = operand(x, bm, bk, tma), operand(w, bn, bk, tma)
    grid = (triton.cdiv(n, bn), triton.cdiv(m, bm))
    launch(int8_gemm_kernel, grid, x, x_scales, w, w_scales, y, m, n, k, bm, bn, bk, tma)
