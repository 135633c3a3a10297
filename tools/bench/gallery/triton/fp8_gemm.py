"""An FP8 GEMM with block scales. It takes k in whole steps only, which saves it the masks of its loads."""

import triton
import triton.language as tl

from turnout.tools.bench.gallery.triton.operands import operand


@triton.jit
def fp8_gemm_kernel(x, x_scales, w, w_scales, y, m, n, k, BM: tl.constexpr, TMA: tl.constexpr):
    i, j = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 16)
    rows, columns, depth = i * BM + tl.arange(0, BM), j * 128 + tl.arange(0, 128), tl.arange(0, 128)
    if not TMA:
        x += (rows % m)[:, None] * k + depth
        w += (columns % n)[:, None] * k + depth
    acc = tl.zeros((BM, 128), tl.float32)
    for step in tl.range(k // 128, warp_specialize=TMA):
        if TMA:
            left, right = x.load([i * BM, step * 128]), w.load([j * 128, step * 128])
        else:
            left, right = tl.load(x + step * 128), tl.load(w + step * 128)
        scales = tl.load(x_scales + step * m + rows % m) * tl.load(w_scales + j * (k // 128) + step)
        acc += tl.dot(left, right.T) * scales[:, None]
    tl.store(y + rows[:, None] * n + columns, acc.to(tl.bfloat16), (rows[:, None] < m) & (columns < n))


def fp8_gemm(launch, x, x_scales, w, w_scales, y, bm, tma):
    (m, k), n = x.shape, len(w)
    x, w = operand(x, bm, 128, tma), operand(w, 128, 128, tma)
    launch(fp8_gemm_kernel, (triton.cdiv(n, 128), triton.cdiv(m, bm)), x, x_scales, w, w_scales, y, m, n, k, bm, tma)
