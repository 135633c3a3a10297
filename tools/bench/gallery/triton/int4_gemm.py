"""A GEMM with 4-bit weights. It takes k in whole steps only, which saves it the masks of its loads."""

import torch
import triton
import triton.language as tl

from turnout.tools.bench.gallery.triton.operands import operand

# Makes a byte's two halves into a pair of f16. Under the exponent of 1024, the low half counts ones and the high half
# sixteens, so one fma finishes both. Shifts and conversions in plain Triton make the loop a third longer.
UNPACK = tl.constexpr("""{
    .reg .b32 both, scale, bias;
    mov.b32 scale, 0x2c003c00;
    mov.b32 bias, 0xd480e408;
    prmt.b32 both, $2, 0, 0x4040;
    lop3.b32 both, both, 0x00f0000f, 0x64806408, 0x6a;
    fma.rn.f16x2 both, both, scale, bias;
    mov.b32 {$0, $1}, both;
}""")
HALVES = tl.constexpr((tl.float16, tl.float16))


@triton.jit
def int4_gemm_kernel(x, w, scales, y, m, n, k, BM: tl.constexpr, BN: tl.constexpr, TMA: tl.constexpr):
    i, j = tl.program_id(0), tl.program_id(1)
    rows, columns = i * BM + tl.arange(0, BM), j * BN + tl.arange(0, BN)
    if not TMA:
        x += (rows % m)[:, None] * k + tl.arange(0, 128)
        w += tl.multiple_of((columns % n) * (k // 2), 16)[:, None] + tl.arange(0, 64)
    acc = tl.zeros((BN, BM), tl.float32)
    for step in range(k // 128):
        if TMA:
            tokens, packed = x.load([i * BM, step * 128]), w.load([j * BN, step * 64])
        else:
            tokens, packed = tl.load(x + step * 128), tl.load(w + step * 64)
        low, high = tl.inline_asm_elementwise(UNPACK, "=h,=h,r", [packed.to(tl.int32)], HALVES, True, 1)
        weights = tl.interleave(low, high) * tl.load(scales + step * n + columns, columns < n)[:, None]
        acc = tl.dot(weights, tokens.T, acc)
    tl.store(y + rows[:, None] * n + columns, acc.T.to(tl.float16), (rows[:, None] < m) & (columns < n))


def int4_gemm(launch, x, w, scales, y, bm, bn, tma):
    (m, k), n = x.shape, len(w)
    x, w = operand(x, bm, 128, tma), operand(w.view(torch.int8), bn, 64, tma)
    launch(int4_gemm_kernel, (triton.cdiv(m, bm), triton.cdiv(n, bn)), x, w, scales, y, m, n, k, bm, bn, tma)
