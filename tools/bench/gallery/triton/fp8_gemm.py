"""An FP8 GEMM with block scales. It takes k in whole steps only, which saves it the masks of its loads.

TMA makes its loop longer.
"""

import triton
import triton.language as tl


@triton.jit
def fp8_gemm_kernel(x, x_scales, w, w_scales, y, m, n, k, BM: tl.constexpr):
    i, j = tl.swizzle2d(tl.program_id(1), tl.program_id(0), tl.num_programs(1), tl.num_programs(0), 16)
    rows, columns, depth = i * BM + tl.arange(0, BM), j * 128 + tl.arange(0, 128), tl.arange(0, 128)
    x += (rows % m)[:, None] * k + depth
    w += (columns % n)[:, None] * k + depth
    acc = tl.zeros((BM, 128), tl.float32)
    for step in range(k // 128):
        scales = tl.load(x_scales + step * m + rows % m) * tl.load(w_scales + j * (k // 128) + step)
        acc += tl.dot(tl.load(x + step * 128), tl.load(w + step * 128).T) * scales[:, None]
    tl.store(y + rows[:, None] * n + columns, acc.to(tl.bfloat16), (rows[:, None] < m) & (columns < n))


def fp8_gemm(launch, x, x_scales, w, w_scales, y, bm):
    (m, k), n = x.shape, len(w)
    launch(fp8_gemm_kernel, (triton.cdiv(n, 128), triton.cdiv(m, bm)), x, x_scales, w, w_scales, y, m, n, k, bm)
